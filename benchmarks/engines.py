"""Engines beside Ultralytics + ModelOpt's from the same weights, through the same builder.

Kernels and traffic come from TensorRT-RTX's listing for sm89. With a GPU, both engines are timed as well.
"""

import time
from pathlib import Path

import numpy as np
import onnx_ir as ir
from common import Targets, as_checkpoint, engine_milliseconds, listing_toolchain, measure, parser, scratch

import tfexport
from tfexport.core.options import Size
from tfexport.core.sources import ModelSource
from tfexport.engines import kernels
from tfexport.engines.builder import build_engine
from tfexport.graph.arithmetic import multiply_adds
from tfexport.runtime import gpus

OTHERS = ["yolov8n.yaml", "yolov8s.yaml", "yolo11s", "yolo11m", "yolo11n@384x640", "yolo11n@640@8"]


def cpu_milliseconds(graphs):
    """Both in turns, each on an input of its own layout."""
    from tfexport.runtime.onnx_runner import open_session

    runs = []
    for graph in graphs:
        session = open_session(graph)
        (tensor,) = session.get_inputs()
        pixels = np.random.default_rng(0).integers(0, 256, tensor.shape, np.uint8)
        runs.append((session, {tensor.name: pixels if "uint8" in tensor.type else pixels / np.float32(255)}))

    def once(session, feed):
        start = time.perf_counter()
        session.run(None, feed)
        return (time.perf_counter() - start) * 1e3

    return np.median([[once(*run) for run in runs] for _ in range(60)], axis=0)


def compare(targets, case, options, folder):
    name, size, batch = [*case.split("@"), *["640", "1"][case.count("@") :]]
    size, checkpoint = Size.parse(size), as_checkpoint(name, folder)
    label = f"{checkpoint.stem}, {size}, batch {batch}"
    peer_build = Path(__file__).resolve().with_name("peer_build.py")
    measure([options.peer.absolute(), peer_build, checkpoint, size.height, size.width, batch], folder)
    settings = {"imgsz": str(size), "batch": int(batch), "out": Path(folder, "ours")}
    artifact = tfexport.export_onnx(checkpoint, **settings)
    graphs = [(checkpoint.with_suffix(".fp16.onnx").read_bytes(), False), (artifact.onnx.read_bytes(), True)]

    if (toolchain := listing_toolchain()).library.flavour == "rtx":
        peer, ours = (kernels.summarize(build_engine(it, toolchain, optimize=on).kernels) for it, on in graphs)
        targets.share(f"{label}: kernels", peer.count, ours.count, "", 0.85)
        targets.share("... traffic", peer.traffic_bytes / 1e6, ours.traffic_bytes / 1e6, "MB", 0.75)
    else:
        targets.not_measured(f"{label}: kernels", "<= 0.85x", "needs TensorRT-RTX")
    before, after = artifact.record.onnx.facts.multiply_adds * int(batch), multiply_adds(ir.load(artifact.onnx))
    targets.share("... multiply-adds", before / 1e9, after / 1e9, "G", 1.05)
    if gpus.present():
        targets.times_less("... engine alone", *engine_milliseconds(graphs), "ms", 1.3)
    if ModelSource.parse(name).is_checkpoint and not options.gpu_only:
        fp32 = checkpoint.with_suffix(".onnx"), tfexport.export_onnx(checkpoint, precision="fp32", **settings).onnx
        targets.share("... FP32 ONNX on the CPU", *cpu_milliseconds([it.read_bytes() for it in fp32]), "ms", 1)


def main():
    arguments = parser(__doc__)
    arguments.add_argument("cases", nargs="*", metavar="MODEL[@SIZE[@BATCH]]")
    arguments.add_argument("--others", action="store_true", help=f"add {', '.join(OTHERS)}")
    arguments.add_argument("--gpu-only", action="store_true", help="leave out the timing on the CPU")
    options, targets = arguments.parse_args(), Targets()
    for case in options.cases + OTHERS * options.others:
        with scratch() as folder:
            compare(targets, case, options, folder)
    if not gpus.present():
        targets.not_measured("Engine alone", ">= 1.3x less")
    targets.finish()


main()
