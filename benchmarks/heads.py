"""Each head's FP16 agreement with PyTorch, and its host time at 720p beside YOLO(...).predict.

Heads that no given checkpoint has are trained briefly on generated shapes.
"""

import shutil
import sys
from pathlib import Path

import cv2
import numpy as np
from common import ROOT, Targets, parser, scratch
from host import Replaying, host_time_rows

import tfexport
import tfexport.models.yolo
from tfexport.core.images import find_files, read_image, stock_photographs
from tfexport.runtime.loading import open_artifact

sys.path.append(str(ROOT))


def rows(targets, checkpoint, data, size, frame, folder):
    """Returns the head's task. Agreement is measured at `size`, host time at the usual one."""
    from ultralytics import YOLO

    artifact = tfexport.export_onnx(checkpoint, imgsz=size, out=folder)
    check, head = tfexport.verify(artifact.onnx, checkpoint, data=data).check, artifact.record.contract.head
    for name in sorted(it for it in check.values if "agreement" in it):
        label = f"{name.capitalize()}, {checkpoint.stem} ({check['reference boxes']:.0f} found)"
        targets.row(label, "", f"{check[name]:.2f}", "", ">= 99", check[name] >= 99)
    if head.anchors_per_cell == 1:  # Ultralytics cannot open an original YOLOv5 checkpoint
        usual = 224 if head.task == "classify" else 640
        runner = Replaying(open_artifact(tfexport.export_onnx(checkpoint, imgsz=usual, out=folder).onnx, "cpu"))
        detector = tfexport.Detector(runner)
        name = f"{checkpoint.stem} ({len(detector(frame))} found)"
        settings = {"imgsz": usual, "nms": False if head.nms_free else None}
        host_time_rows(targets, name, 3, YOLO(checkpoint), detector, runner, frame, **settings)
    return head.task


def scene(images):
    """Six pictures on a 720p frame, which brings their shapes to the size that was learned."""
    frame = np.full((720, 1280, 3), 114, np.uint8)
    for index, path in enumerate(find_files(images)[:6]):
        picture, top, left = read_image(path), 100 + 300 * (index // 3), 100 + 400 * (index % 3)
        frame[top : top + picture.shape[0], left : left + picture.shape[1]] = picture
    return frame


def main():
    from tests.support import trained

    arguments = parser(__doc__)
    arguments.add_argument("checkpoints", type=Path, nargs="*")
    arguments.add_argument("--data", type=Path, help="images for the given checkpoints")
    options, targets = arguments.parse_args(), Targets()
    with scratch() as name:
        folder, photograph = Path(name), cv2.resize(read_image(stock_photographs()[0]), (1280, 720))
        copies = [shutil.copyfile(it, folder / it.name) for it in options.checkpoints]
        done = {rows(targets, it, options.data, 640, photograph, folder) for it in copies}
        for kind in (it for it in trained.KINDS if it not in done):
            checkpoint, images = trained.trained(kind, folder), trained.validation_images(kind, folder)
            rows(targets, checkpoint, images, trained.IMGSZ, scene(images), folder)
    targets.finish()


main()
