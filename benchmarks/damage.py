"""Plants damage in sound FP16 and INT8 artifacts, and runs `verify` on 2, 20 and 128 images.

From 20 images up, all of it must be caught. From 2, FP16 must catch whatever touches every box.
"""

import argparse
import sys
from pathlib import Path

from common import ROOT, Targets, scratch

import tfexport
from tfexport.core.images import find_files

sys.path.insert(0, str(ROOT))
from tests.support import damage

PERSON, CAR, CAT, DOG, BOTTLE, CHAIR, BOOK = "person", "car", "cat", "dog", "bottle", "chair", "book"
EVERY_BOX = {
    "boxes shrunk to 0.8": damage.resized(0.8),
    "boxes grown by a tenth": damage.resized(1.1),
    "boxes shifted by 4 px": damage.shifted(4),
    "boxes snapped to 16 px": damage.snapped(16),
    "x and y swapped": damage.transposed,
    "scores times 0.8": damage.scores_times(0.8),
    "scores' square root": damage.scores_rooted,
    "classes off by one": damage.classes_off_by_one,
    "red and blue swapped": damage.colours_reversed,
}
SOME_BOXES = {
    "four classes wiped": damage.scores_times(0, CAR, BOTTLE, CHAIR, BOOK),
    "person and chair swapped": damage.classes_swapped(PERSON, CHAIR),
    "person's scores halved": damage.scores_times(0.5, PERSON),
    "the coarsest level silenced": damage.silenced(-1),
    "the middle level's scores times 0.4": damage.silenced(1, 0.6),
    "scores capped at 0.7": damage.scores_capped(0.7),
    "the finest level shifted by a cell": damage.shifted(8, level=0),
    "blind on the right": damage.blind_on_the_right,
}
FEW_BOXES = {"cat and dog swapped": damage.classes_swapped(CAT, DOG)}  # INT8 lists such rare classes as unjudged


def main():
    arguments = argparse.ArgumentParser(description=__doc__)
    arguments.add_argument("data", type=Path, help="the folder with models/ and coco/")
    arguments.add_argument("--model", default="yolo11n", help="a name in models/, or a path")
    arguments.add_argument("--imgsz", default="640")
    arguments.add_argument("--precisions", nargs="+", default=["fp16", "int8"])
    arguments.add_argument("--images", type=int, nargs="+", default=[2, 20, 128])
    options, required, caught = arguments.parse_args(), 0, 0
    checkpoint = Path(options.model) if Path(options.model).exists() else options.data / f"models/{options.model}.pt"
    images = find_files(options.data / "coco/images/val")
    print("| Damage | Precision | Images | Failed measures |\n|---|---|---|---|")
    with scratch() as name:
        for count in options.images:
            (subset := Path(name, str(count))).mkdir()
            for image in images[:count]:
                (subset / image.name).symlink_to(image.resolve())
        for precision in options.precisions:
            calib = options.data / "coco/images/train" if precision == "int8" else None
            sound = tfexport.export_onnx(checkpoint, imgsz=options.imgsz, precision=precision, calib=calib, out=name)
            for kind, plant in (EVERY_BOX | SOME_BOXES | (FEW_BOXES if precision == "fp16" else {})).items():
                if "level" in kind and not sound.record.contract.levels:
                    continue
                path = damage.planted(sound.onnx, plant, Path(name, "damaged.onnx"))
                for count in options.images:
                    failures = tfexport.verify(path, checkpoint, data=Path(name, str(count))).check.failures
                    needed = count >= 20 or (precision == "fp16" and kind in EVERY_BOX)
                    required, caught = required + needed, caught + (needed and bool(failures))
                    verdict = ", ".join(it.name for it in failures) or ("MISSED" if needed else "none; not required")
                    print(f"| {kind} | {precision} | {count} | {verdict} |", flush=True)
    targets = Targets("Required")
    targets.row("Planted damage that was caught", required, caught, "", "all", caught == required)
    targets.finish()


main()
