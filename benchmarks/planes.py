"""What resizing Y, U and V before converting them costs: agreement with `--exact-pixels`, and mAP.

The dataset's photographs are enlarged into video frames and JPEG files. Real ones can be given too.
"""

import itertools
import sys
from pathlib import Path

import cv2
import numpy as np
from common import ROOT, Targets, parser, scratch
from walls import twelve_megapixels, walls

import tfexport
from tfexport.data.datasets import load_dataset
from tfexport.data.labels import Labels
from tfexport.parity.accuracy import ApMeter
from tfexport.parity.agreement import CONFIDENT

sys.path.insert(0, str(ROOT))
from tests.support.videos import write_video


def as_labels(found):
    boxes = found.xyxy.astype(np.float64)
    boxes[:, 2:] -= boxes[:, :2]
    return Labels(boxes, boxes[:, 2] * boxes[:, 3], np.zeros(len(boxes), np.bool_), found.class_id)


def rows(targets, name, detector, source, labels=None, **shortcut):
    agreement, exact, fast = (ApMeter(np.arange(len(detector.names))) for _ in range(3))
    runs = (
        tfexport.stream(detector, source, conf=0.01, max_frames=128, **it) for it in ({"exact_pixels": True}, shortcut)
    )
    boxes = 0
    for index, (reference, ours) in enumerate(zip(*([it.detections for it in run] for run in runs), strict=True)):
        agreement.add(as_labels(truth := reference.above(CONFIDENT)), ours)
        boxes += len(truth)
        if labels:
            exact.add(labels[index], reference), fast.add(labels[index], ours)
    targets.row(
        f"{name}: agreement on {boxes} boxes",
        "100",
        f"{agreement.score:.1f}",
        "",
        "" if shortcut else ">= 98",
        agreement.score >= 98 or bool(shortcut),
    )
    if labels:
        before, after = exact.score, fast.score
        targets.row("... mAP", f"{before:.1f}", f"{after:.1f}", "", "within 0.5", abs(before - after) <= 0.5)


def main():
    arguments = parser(__doc__)
    arguments.add_argument("checkpoint", type=Path)
    arguments.add_argument("sources", type=Path, nargs="*", help="videos, or folders of large JPEGs")
    arguments.add_argument("--data", type=Path, required=True)
    options, targets = arguments.parse_args(), Targets("--exact-pixels")
    samples = load_dataset(options.data).samples
    with (
        scratch() as name,
        tfexport.Detector(tfexport.export_onnx(options.checkpoint, precision="fp32", out=name).onnx) as detector,
    ):
        for height in (720, 1080):
            wall = walls(samples, height * 8 // 9, height, height * 16 // 9)
            pictures, labels = zip(*itertools.islice(wall, len(samples) // 2), strict=True)
            rows(targets, f"{height}p H.264", detector, write_video(Path(name, f"{height}.mp4"), pictures), labels)
        labels = []
        for sample, picture in zip(samples, twelve_megapixels(samples), strict=True):
            cv2.imwrite(f"{name}/{len(labels):06}.jpg", picture, [cv2.IMWRITE_JPEG_QUALITY, 90])
            labels.append(sample.labels(*picture.shape[:2]))
        rows(targets, "12-megapixel JPEGs", detector, f"{name}/*.jpg", labels)
        for source in options.sources:
            rows(targets, source.name, detector, source)
            if source.is_dir():
                rows(targets, "... with --reduce-jpeg", detector, source, reduce_jpeg=True)
    targets.finish()


main()
