"""A 4K picture in tiles, beside SAHI (`pip install sahi`): mAP, and CPU time with the network replayed.

The pictures are walls of labelled photographs at three sizes. Both tools have tiles of 640 that share a fifth, and
look at the whole picture too.
"""

import contextlib
import itertools
import logging
from pathlib import Path

import cv2
import numpy as np
import replay
from common import Targets, parser, scratch
from host import THRESHOLDS
from walls import walls

import tfexport
import tfexport.models.yolo
from tfexport.data.datasets import load_dataset
from tfexport.parity.accuracy import ApMeter

WALLS = {300: 2, 540: 4, 1060: 6}  # pictures, by the size of the photographs in them


def sliced(model, picture, conf):
    from sahi.predict import get_sliced_prediction

    model.confidence_threshold = conf
    found = get_sliced_prediction(picture, model, 640, 640, verbose=0).object_prediction_list
    rows = np.array([[*it.bbox.to_xyxy(), it.score.value, it.category.id] for it in found], np.float32).reshape(-1, 6)
    return tfexport.Detections(rows[:, :4], rows[:, 4], rows[:, 5].astype(np.int64))


def main():
    arguments = parser(__doc__)
    arguments.add_argument("checkpoint", type=Path)
    arguments.add_argument("--data", type=Path, required=True)
    options, targets, watch = arguments.parse_args(), Targets("SAHI"), replay.Stopwatch()
    from sahi import AutoDetectionModel

    logging.getLogger("sahi").setLevel(logging.ERROR)
    model = AutoDetectionModel.from_pretrained("ultralytics", model_path=str(options.checkpoint), device="cpu")
    model.model.overrides.update(THRESHOLDS)
    samples = load_dataset(options.data).samples
    with scratch() as name, contextlib.ExitStack() as replayed:
        onnx = tfexport.export_onnx(options.checkpoint, precision="fp32", out=name).onnx
        replayed.enter_context(watch.replaying_peer(any_input=False))
        detector, paths = replay.detector(onnx, any_input=False), []
        for side, count in WALLS.items():
            meters = {conf: [ApMeter(np.arange(len(detector.names))) for _ in range(3)] for conf in (0.25, 0.01)}
            for picture, labels in itertools.islice(walls(samples, side), count):
                paths.append(path := Path(name, f"{len(paths)}.jpg"))
                cv2.imwrite(str(path), picture, [cv2.IMWRITE_JPEG_QUALITY, 90])
                for conf, (peer, ours, whole) in meters.items():
                    peer.add(labels, sliced(model, str(path), conf))
                    ours.add(labels, detector(path, tile=True, conf=conf))
                    whole.add(labels, detector(path, conf=conf))
            for conf, meter in meters.items():
                peer, ours, whole = (it.score for it in meter)
                title = f"mAP, photographs of {side}, conf {conf} ({whole:.1f} with no tiles)"
                targets.row(title, f"{peer:.1f}", f"{ours:.1f}", "", "no lower", ours >= peer)
        pictures = [(it := cv2.imread(str(path)), it[..., ::-1].copy()) for path in paths]
        races = {
            "A 4K JPEG file to boxes": (
                lambda: len([sliced(model, str(it), 0.25) for it in paths]),
                lambda: tfexport.predict(detector, paths, tile=True, draw=False, out=Path(name, "out")).frames,
            ),
            "A 4K picture in memory to boxes": (
                lambda: len([sliced(model, rgb, 0.25) for _, rgb in pictures]),
                lambda: len([detector(bgr, tile=True) for bgr, _ in pictures]),
            ),
        }
        for title, jobs in races.items():
            times = np.median([[watch.milliseconds(job) for job in jobs] for _ in range(5)], axis=0)
            targets.times_less(title, *times, "ms", 3)
    targets.finish()


main()
