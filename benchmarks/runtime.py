"""Frame to boxes, beside YOLO(...).predict on the same weights at 640x640."""

import itertools
import json
import sys
from pathlib import Path

import cv2
import numpy as np
import psutil
from common import Targets, as_checkpoint, measure, parser, scratch
from host import THRESHOLDS, Replaying, host_time_rows, medians, timed

import tfexport
import tfexport.models.yolo
from tfexport.core.images import read_image, stock_photographs
from tfexport.runtime import gpus
from tfexport.runtime.compatibility import torch_fault
from tfexport.runtime.loading import open_artifact

SIZES = {"640x480": (640, 480), "720p": (1280, 720), "1080p": (1920, 1080)}
PHOTOGRAPH = stock_photographs()[0]
OURS = "import cv2, sys, tfexport; assert len(tfexport.Detector(sys.argv[1], 'cpu')(cv2.imread(sys.argv[2])))"
THEIRS = "import cv2, sys, ultralytics as u; assert len(u.YOLO(sys.argv[1])(cv2.imread(sys.argv[2]), device='cpu')[0])"


def host_rows(targets, checkpoint, artifact):
    from ultralytics import YOLO

    model, runner = YOLO(checkpoint), Replaying(open_artifact(artifact.onnx, "cpu"))
    detector, photograph = tfexport.Detector(runner), read_image(PHOTOGRAPH)
    crowd = cv2.resize(np.tile(photograph[380:920], (6, 5, 1)), (640, 640), interpolation=cv2.INTER_AREA)
    detector(crowd)
    cases = [(name, cv2.resize(photograph, size), 0.25, 5) for name, size in SIZES.items()]
    cases.append(("2,000 candidates", crowd, float(np.sort(runner.output["candidates"][0, :, 4])[-2001]), 2))
    cases.append(("720p, conf 0.001", cv2.resize(crowd, SIZES["720p"]), 0.001, 2))
    for name, frame, conf, target in cases:
        host_time_rows(targets, name, target, model, detector, runner, frame, conf)

    runner.replay, frame, resident = runner.output, cv2.resize(photograph, SIZES["720p"]), []
    for index, _ in enumerate(detector.stream(itertools.repeat(frame, 10_000))):
        if index in (500, 9_999):
            resident.append(psutil.Process().memory_info().rss / 1e6)
    growth = resident[1] - resident[0]
    targets.row("Memory growth, 10,000 frames, network replayed", "", f"{growth:.1f} MB", "", "< 5 MB", growth < 5)


def start_rows(targets, checkpoint, artifact, folder):
    commands = [[sys.executable, "-c", *it, PHOTOGRAPH] for it in ((THEIRS, checkpoint), (OURS, artifact.onnx))]
    peer, ours = np.median([[measure(command, folder) for command in commands] for _ in range(5)], axis=0)
    targets.times_less("Process start to first result", peer[0], ours[0], "s", 3)
    targets.times_less("Peak memory of that process", peer[1], ours[1], "MB", 3)


def gpu_rows(targets, given, checkpoint, options, folder):
    names = f"GPU frame to boxes, {checkpoint.stem}", f"GPU video, time per frame, {checkpoint.stem}"
    if not gpus.present():
        targets.not_measured(names[0], ">= 2x")
        targets.not_measured(names[1], ">= 3x")
        return
    if fault := torch_fault(gpus.choose(0)):  # Ultralytics does all its GPU work through PyTorch
        print(f"Ultralytics cannot use the GPU: {fault}", file=sys.stderr)
        targets.not_measured(names[0], ">= 2x", "needs PyTorch on the GPU")
        targets.not_measured(names[1], ">= 3x", "needs PyTorch on the GPU")
        return
    model, label = peer_on_gpu(checkpoint, options, folder)
    settings = {"device": 0, "rect": False, "quantize": 16, **THRESHOLDS}
    frame, video, count = cv2.resize(read_image(PHOTOGRAPH), SIZES["720p"]), str(Path(folder, "video.mp4")), 600
    writer = cv2.VideoWriter(video, cv2.VideoWriter.fourcc(*"mp4v"), 30, SIZES["720p"])
    for index in range(count):
        writer.write(np.roll(frame, 2 * index, axis=1))
    writer.release()

    def frames():
        capture = cv2.VideoCapture(video)
        while (read := capture.read())[0]:
            yield read[1]

    with tfexport.Detector(tfexport.build(given, out=folder).engine) as detector:
        single = medians(
            lambda: timed(lambda: model.predict(frame, **settings)[0].boxes.data.cpu())[0],
            lambda: timed(lambda: detector(frame))[0],
            rounds=30,
        )
        streamed = medians(
            lambda: timed(lambda: [it.boxes.data.cpu() for it in model.predict(video, stream=True, **settings)])[0],
            lambda: timed(lambda: list(detector.stream(frames())))[0],
            rounds=1,
            burst=1,
        )
    targets.times_less(f"{names[0]} (peer: {label})", *single, "ms", 2)
    targets.times_less(f"{names[1]} (peer: {label})", *streamed / count, "ms", 3)


def peer_on_gpu(checkpoint, options, folder):
    """Ultralytics on its own engine where it can load one, which takes standard TensorRT; else on PyTorch."""
    from ultralytics import YOLO

    from tfexport.core.sources import ModelSource
    from tfexport.engines.builder import build_engine
    from tfexport.engines.toolchain import choose_toolchain
    from tfexport.models.loading import load_model

    network, toolchain = load_model(ModelSource.parse(checkpoint)).network, choose_toolchain()
    if toolchain.library.flavour == "rtx" or not options.peer.exists():
        model = YOLO("yolo11n.yaml")
        model.model = network
        return model, "PyTorch FP16"
    peer_build = Path(__file__).resolve().with_name("peer_build.py")
    measure([options.peer.absolute(), peer_build, checkpoint, 640, 640, 1], folder)
    plan = build_engine(checkpoint.with_suffix(".fp16.onnx").read_bytes(), toolchain, optimize=False).plan
    metadata = {"task": "detect", "stride": 32, "batch": 1, "imgsz": [640, 640], "names": network.names}
    header = json.dumps(metadata).encode()
    checkpoint.with_suffix(".engine").write_bytes(len(header).to_bytes(4, "little") + header + plan)
    return YOLO(checkpoint.with_suffix(".engine"), task="detect"), "its TensorRT FP16 engine"


def main():
    arguments = parser(__doc__)
    arguments.add_argument("checkpoints", type=Path, nargs="+", help="the first, a stock model, gives the CPU rows")
    arguments.add_argument("--gpu-only", action="store_true", help="no CPU rows; built-in names serve then")
    options, targets = arguments.parse_args(), Targets()
    with scratch() as folder:
        checkpoints = [as_checkpoint(str(it), folder) for it in options.checkpoints]
        for given, checkpoint in zip(options.checkpoints, checkpoints, strict=True):
            gpu_rows(targets, str(given), checkpoint, options, folder)
        if not options.gpu_only:
            artifact = tfexport.export_onnx(checkpoints[0], out=folder)
            start_rows(targets, checkpoints[0], artifact, folder)
            host_rows(targets, checkpoints[0], artifact)  # last: Ultralytics' device="cpu" hides the GPUs
    targets.finish()


main()
