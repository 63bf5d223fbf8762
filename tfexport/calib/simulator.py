"""One FP16 graph, and the ways to run it and its quantized variants."""

import contextlib
from collections.abc import Mapping

import onnx_ir as ir

from tfexport.artifact.onnx_file import OnnxFile
from tfexport.artifact.quantization import LayerScales
from tfexport.calib import qdq
from tfexport.calib.formats import NumberFormat
from tfexport.core.errors import Unavailable
from tfexport.core.options import Device
from tfexport.core.progress import Progress
from tfexport.graph.simulation.sessions import open_runner
from tfexport.runtime import gpus
from tfexport.runtime.loading import open_onnx
from tfexport.runtime.runner import Runner

Scales = Mapping[str, LayerScales]


class Simulator:
    def __init__(self, onnx: OnnxFile, number_format: NumberFormat, device: Device, progress: Progress) -> None:
        self.model, self.contract, self.number_format, self.progress = (
            onnx.graph(),
            onnx.contract,
            number_format,
            progress,
        )
        self.gpu: int | None = None  # where ONNX Runtime computes
        self.card = gpus.choose(device)
        if gpu := self.card:
            with contextlib.suppress(Unavailable):  # TensorRT may have a GPU that ONNX Runtime cannot use
                open_onnx(onnx.data, "the exported graph", gpu.index).close()
                self.gpu = gpu.index

    def simulated(self, scales: Scales) -> ir.Model:
        """In FP32 but for these layers. With none, it is the reference."""
        return qdq.simulated(qdq.quantized(self.model, scales, self.number_format))

    def runner(self, scales: Scales) -> Runner:
        device = "cpu" if self.gpu is None else self.gpu
        return open_runner(self.simulated(scales), self.contract, "the quantized graph", device)
