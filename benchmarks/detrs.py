"""Transformer detectors and Ultralytics' ONNX file, beside their own libraries.

Kernels and traffic are beside a plain FP16 export through the same builder. RT-DETR-l has random weights.
"""

import argparse
import copy
import shutil
import sys
from functools import partial
from pathlib import Path

import cv2
import onnx
import torch
import transformers
from common import ROOT, Targets, as_checkpoint, engine_milliseconds, listing_toolchain, scratch
from host import Replaying, host_time_rows, medians, timed
from onnxruntime.transformers.float16 import convert_float_to_float16
from ultralytics import RTDETR, YOLO

import tfexport
from tfexport import pipeline
from tfexport.artifact.onnx_file import OnnxFile
from tfexport.core.images import find_files, read_image
from tfexport.core.options import GraphOptions, LoadOptions, Size
from tfexport.core.progress import silent
from tfexport.core.sources import ModelSource
from tfexport.data.datasets import load_dataset
from tfexport.engines import kernels
from tfexport.engines.builder import build_engine
from tfexport.graph.simulation.sessions import open_graph
from tfexport.parity import overlap
from tfexport.parity.agreement import CONFIDENT, AgreementMeter
from tfexport.runtime import gpus
from tfexport.runtime.detections import Detections
from tfexport.runtime.loading import open_onnx

sys.path.insert(0, str(ROOT))
from tests.support import hub

SIZE, FRAME = Size(480, 640), Size(720, 1280)
IN_THE_ENGINE = ", with --letterbox-in-graph"
RESIZE = {"size": {"height": SIZE.height, "width": SIZE.width}, "return_tensors": "pt"}


def exported(model, size, **options):
    """Unchecked, since random weights make much of any rounding."""
    loaded = pipeline.load(ModelSource.parse(model), LoadOptions(), silent)
    return pipeline.export(
        pipeline.Loaded(pipeline.Job(load_dataset(None)), loaded, GraphOptions(size, **options))
    ).onnx


def listed(data, ours=True):
    return build_engine(data, listing_toolchain(), optimize=ours).kernels


def kernel_rows(targets, name, plain, ours, most):
    found = listed(ours.data)
    before, after = kernels.summarize(listed(plain, ours=False)), kernels.summarize(found)
    targets.share(f"{name}: kernels", before.count, after.count, "", most[0])
    targets.share("... traffic", before.traffic_bytes / 1e6, after.traffic_bytes / 1e6, "MB", most[1])
    fused = [it.fused for it in kernels.mark_fused(ours.facts, "fp16", found)]
    targets.row("... attentions fused", "", f"{sum(fused)} of {len(fused)}", "", "all", all(fused))
    if gpus.present():
        targets.times_less("... engine alone", *engine_milliseconds([(plain, False), (ours.data, True)]), "ms", None)


def in_fp16(path):
    return convert_float_to_float16(onnx.load(path), keep_io_types=True, op_block_list=["Range"]).SerializeToString()


def rt_detr(targets, frame, folder):
    checkpoint = as_checkpoint("rtdetr-l.yaml", folder)
    ours = exported(checkpoint, Size(640, 640))
    plain = Path(RTDETR(checkpoint).export(format="onnx", imgsz=640, half=True, device="cpu")).read_bytes()
    kernel_rows(targets, "RT-DETR-l, 640x640", plain, ours, (0.8, 0.8))
    for label, graph in (("", ours), (IN_THE_ENGINE, exported(checkpoint, Size(640, 640), frame=FRAME))):
        detector = tfexport.Detector(runner := Replaying(open_onnx(graph.data, "RT-DETR-l", "cpu")))
        host_time_rows(targets, f"RT-DETR-l, 720p{label}", 5, RTDETR(checkpoint), detector, runner, frame)


class Outputs(torch.nn.Module):
    def __init__(self, network):
        super().__init__()
        self.network = copy.deepcopy(network)

    def forward(self, pixels):
        outputs = self.network(pixel_values=pixels)
        return outputs.logits, outputs.pred_boxes


@torch.no_grad()
def detr(targets, frame, images, folder):
    source = hub.detr_folder(download=True)
    network = transformers.AutoModelForObjectDetection.from_pretrained(source, attn_implementation="eager")
    processor, ours = transformers.AutoImageProcessor.from_pretrained(source), exported(source, SIZE)
    example = (torch.zeros(1, 3, SIZE.height, SIZE.width),)
    torch.onnx.export(Outputs(network).eval(), example, folder / "detr.onnx", opset_version=19, verbose=False)
    kernel_rows(targets, f"DETR-R50, {SIZE}", in_fp16(folder / "detr.onnx"), ours, (0.85, 0.92))

    def theirs(frame, forward=network):
        outputs = forward(**processor(cv2.cvtColor(frame, cv2.COLOR_BGR2RGB), **RESIZE))
        (found,) = processor.post_process_object_detection(outputs, CONFIDENT, [frame.shape[:2]])
        boxes = found["boxes"].numpy().clip(0, frame.shape[1::-1] * 2)
        return Detections(boxes, found["scores"].numpy(), found["labels"].numpy(), frame.shape[:2])

    outputs = network(**processor(frame, **RESIZE))
    for label, graph in (("", ours), (IN_THE_ENGINE, exported(source, SIZE, frame=FRAME))):
        detector = tfexport.Detector(runner := Replaying(open_onnx(graph.data, "DETR", "cpu")))
        detector(frame)
        runner.replay = runner.output
        calls = partial(theirs, frame, lambda **_: outputs), partial(detector, frame)
        times = medians(*(lambda it=it: timed(it)[0] for it in calls), rounds=20)
        targets.times_less(f"Host time, DETR, 720p{label}", *times, "ms", 5)

    detector, meter = tfexport.Detector(open_graph(ours, "DETR", "cpu")), AgreementMeter(overlap.of_boxes)
    for image in map(read_image, images):
        meter.add(theirs(image), detector(image, conf=0.01))
    agreement = 100 - meter.loss().points
    targets.row(
        f"DETR-R50: agreement, frame to boxes, {len(images)} images",
        "",
        f"{agreement:.1f}",
        "",
        ">= 98",
        agreement >= 98,
    )


def their_file(targets, checkpoint, images, folder):
    path = YOLO(shutil.copy(checkpoint, folder)).export(format="onnx", device="cpu")
    made = tfexport.export_onnx(path, data=images, out=folder / "out")
    before, after = (
        kernels.summarize(listed(it.data)) for it in (exported(checkpoint, Size(640, 640)), OnnxFile.read(made.onnx))
    )
    targets.share(f"{Path(path).name}, beside its checkpoint: kernels", before.count, after.count, "", 1.03)
    targets.share("... traffic", before.traffic_bytes / 1e6, after.traffic_bytes / 1e6, "MB", 1.03)
    agreement = made.record.onnx.check["agreement"]
    targets.row("... agreement with the file", "", f"{agreement:.1f}", "", ">= 99", agreement >= 99)


def main():
    arguments = argparse.ArgumentParser(description=__doc__)
    arguments.add_argument("checkpoint", type=Path, help="yolo11n.pt")
    arguments.add_argument("images", type=Path, help="a folder of COCO's photographs")
    arguments.add_argument("--only", choices=["rt-detr", "detr", "onnx"])
    options, targets = arguments.parse_args(), Targets("Its own library")
    images = find_files(options.images)
    frame = cv2.resize(read_image(images[0]), (FRAME.width, FRAME.height))
    parts = {
        "rt-detr": partial(rt_detr, targets, frame),
        "detr": partial(detr, targets, frame, images),
        "onnx": partial(their_file, targets, options.checkpoint, options.images),
    }
    for name in [options.only] if options.only else parts:
        with scratch() as folder:
            parts[name](Path(folder))
    targets.finish()


main()
