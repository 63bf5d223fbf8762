"""What executes a graph for a check: ONNX Runtime or, where that cannot load, NumPy."""

import copy
import sys
from typing import Any

import numpy as np
import onnx_ir as ir

from tfexport.artifact.contract import Contract
from tfexport.artifact.onnx_file import OnnxFile
from tfexport.core.installation.imports import onnxruntime_crash
from tfexport.core.options import Device
from tfexport.graph.editing import serialized
from tfexport.graph.simulation.rounding import rounded
from tfexport.runtime.layouts import feed
from tfexport.runtime.loading import open_onnx
from tfexport.runtime.runner import Outputs, Runner


def open_session(model: ir.Model, gpu: int | None = None, as_written: bool = False) -> Any:
    """For a graph that computes in FP32. The options are ONNX Runtime's."""
    if onnxruntime_crash():
        from tfexport.graph.simulation.evaluator import Evaluator

        return Evaluator(serialized(model))
    from tfexport.runtime import onnx_runner

    return onnx_runner.open_session(serialized(model), gpu, as_written, spin=False)


def describe_runtime() -> str:
    return (
        _NumpyRunner.backend if onnxruntime_crash() else f"ONNX Runtime {sys.modules['onnxruntime'].__version__}, CPU"
    )


def open_runner(model: ir.Model, contract: Contract, name: str, device: Device, how: str = "in FP32") -> Runner:
    """For a graph whose operators all compute in FP32. `how` ends the description of what was executed."""
    runner = (
        _NumpyRunner(model, contract)
        if onnxruntime_crash()
        else open_onnx(serialized(model), name, device, checking=True)
    )
    runner.backend += f", {how}"
    return runner


def open_graph(onnx: OnnxFile, name: str, device: Device) -> Runner:
    """The file as a GPU computes it: on one, or else on the CPU with a GPU's rounding."""
    if not onnxruntime_crash():
        runner = open_onnx(onnx.data, name, device, checking=True)  # which also proves that the file itself loads
        if runner.on_gpu or onnx.contract.precision == "fp32":
            return runner
        runner.close()
    how = "in FP32" if onnx.contract.precision == "fp32" else "rounding every FP16 tensor"
    return open_runner(rounded(onnx.graph()), onnx.contract, name, "cpu", how)


class _NumpyRunner(Runner):
    backend = "NumPy (ONNX Runtime crashes on this machine), CPU"

    def __init__(self, model: ir.Model, contract: Contract) -> None:
        self.contract, self._session = contract, open_session(model)
        self.input = np.zeros(contract.input_shape, np.uint8)

    def _run(self) -> Outputs:
        names = [spec.name for spec in self.contract.outputs]
        return dict(zip(names, self._session.run(names, feed(self.contract, self.input)), strict=True))

    def fork(self) -> "_NumpyRunner":
        forked = copy.copy(self)
        forked.input = np.zeros_like(self.input)
        return forked
