"""INT8 calibrated on images that lack one class: how many of that class's objects it still finds.

The models are those of the training walk-through. Each shape is left out in turn.
"""

import re
import shutil
from pathlib import Path

from common import ROOT, Targets, scratch

import tfexport
from tfexport import shapes
from tfexport.core.images import find_files, read_image
from tfexport.parity.overlap import of_boxes

TRAINING = {"imgsz": 96, "nbs": 16, "rect": True, "plots": False}


def checkpoints(folder):
    data = shapes.generate(folder / "shapes")
    template, earlier = re.search(r'MODEL = """(.*?)"""', (ROOT / "docs/training.md").read_text(), re.DOTALL)[1], None
    for name, layer, epochs in (("small", "C3k2, [32]", 8), ("small-tf", "TransformerBlock, [32, 2, 1, 0.1]", 10)):
        (model := folder / f"{name}.yaml").write_text(template.format(layer))
        run = tfexport.train(model, data=data, start_from=earlier, out=folder / name, epochs=epochs, **TRAINING)
        yield name, (earlier := run.best)


def without(class_id, root, folder):
    folder.mkdir(exist_ok=True)
    labels = {it: (root / "labels/train" / f"{it.stem}.txt").read_text() for it in find_files(root / "images/train")}
    for image in [it for it, text in labels.items() if f"\n{class_id} " not in f"\n{text}"][:60]:
        shutil.copy(image, folder)
    return folder


def detections(checkpoint, frames, class_id, **options):
    with tfexport.Detector(tfexport.export_onnx(checkpoint, **options).onnx, "cpu") as detector:
        return detector(frames, classes=class_id)


def still_found(expected, found):
    return sum((of_boxes(*pair) >= 0.5).any(axis=1).sum() for pair in zip(expected, found, strict=True))


with scratch() as name:
    folder, targets = Path(name), Targets("FP32")
    root = shapes.generate(folder / "other", train=400, val=200, seed=1).parent
    frames = [read_image(it) for it in find_files(root / "images/val")]
    for model, checkpoint in checkpoints(folder):
        for class_id, shape in enumerate(shapes.NAMES):
            calib, common = without(class_id, root, folder / shape), {"imgsz": "64x96", "out": folder}
            expected = detections(checkpoint, frames, class_id, precision="fp32", **common)
            count = sum(map(len, expected))
            kept = still_found(
                expected, detections(checkpoint, frames, class_id, precision="int8", calib=calib, **common)
            )
            targets.row(f"{model}, no {shape}", count, kept, f"{kept / count:.0%}", ">= 90%", kept >= 0.9 * count)
            if kept < 0.9 * count:  # a class whose scores lie at the threshold loses as many with any images
                calib = without(len(shapes.NAMES), root, folder / "all")
                kept = still_found(
                    expected, detections(checkpoint, frames, class_id, precision="int8", calib=calib, **common)
                )
                targets.row("... calibrated on every shape", count, kept, f"{kept / count:.0%}", "", True)
targets.finish()
