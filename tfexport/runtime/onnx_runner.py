"""ONNX files on ONNX Runtime: its CUDA provider when that works, otherwise the CPU."""

import contextlib
import copy
import os
import sys
import time
from typing import Any

import numpy as np
import onnxruntime as ort

from tfexport.artifact import foreign
from tfexport.artifact.contract import METADATA_KEY, Contract
from tfexport.artifact.stored import parse_stored
from tfexport.core.errors import BadInput, CheckFailed, Unavailable, summary
from tfexport.core.installation import remedies, wheels
from tfexport.core.options import Device
from tfexport.runtime import compatibility, gpus
from tfexport.runtime.layouts import feed
from tfexport.runtime.runner import Outputs, Runner

_CUDA = "CUDAExecutionProvider"
_FLOATS = {"tensor(float)": "float32", "tensor(float16)": "float16"}


def open_session(
    model: bytes, cuda_device: int | None = None, as_written: bool = False, spin: bool = True, folder: str = ""
) -> Any:
    """With `as_written`, nodes run unfused and in the file's order, as probes of inner tensors need.

    Workers that `spin` between operators answer a little sooner, and waste their cores beside other work.
    `folder` holds any weights that the file keeps beside it.
    """
    options = ort.SessionOptions()
    if as_written:
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.execution_order = ort.ExecutionOrder.PRIORITY_BASED
    if hasattr(os, "sched_getaffinity") and len(cores := os.sched_getaffinity(0)) < (os.cpu_count() or 0):
        options.intra_op_num_threads = len(cores)  # or it starts a thread on every core, outside `taskset` too
    options.enable_mem_pattern = False  # the second run would take all of the first one's memory again
    # It would move quantizers and round biases, which TensorRT does not.
    options.add_session_config_entry("session.disable_quant_qdq", "1")
    options.log_severity_level = 4  # failures arrive as exceptions
    # Idle workers otherwise spin after each run, on the cores that decode and resize the next frame.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    if folder:
        options.add_session_config_entry("session.model_external_initializers_file_folder_path", folder)
    if not spin:
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    cuda = [] if cuda_device is None else [(_CUDA, {"device_id": cuda_device, "use_tf32": 0})]
    return ort.InferenceSession(model, options, providers=[*cuda, "CPUExecutionProvider"], enable_fallback=False)


def _foreign(session: Any, model: bytes, name: str) -> Contract:
    metadata, inputs = foreign.from_text(session.get_modelmeta().custom_metadata_map), session.get_inputs()
    image = foreign.image_input(name, metadata, [(it.name, _FLOATS.get(it.type, it.type), it.shape) for it in inputs])
    with foreign.trying(name):
        arrays = session.run(None, {image.name: foreign.trial_image(image)})
    outputs = {it.name: array for it, array in zip(session.get_outputs(), arrays, strict=True)}
    return foreign.foreign_contract(name, metadata, image, outputs, foreign.precision_of(metadata, image, model))


class OnnxRunner(Runner):
    def __init__(
        self, model: bytes, name: str, device: Device = None, checking: bool = False, folder: str = ""
    ) -> None:
        """A caller that is `checking` never lets the CPU quantize FP16."""
        gpu, self._spin, self._folder = gpus.choose(device), not checking, folder
        fault = self._try_cuda(model, name, gpu) if gpu else None
        if gpu and fault and (mismatch := compatibility.onnxruntime_fault(gpu)):
            fault = mismatch.cause.rstrip(".")
        if gpu and fault and device is not None:
            remedy = remedies.onnxruntime(gpu.cuda_major).text
            raise Unavailable(f"ONNX Runtime cannot use GPU {device}: {fault}.", f"{remedy}\nOr use the device 'cpu'.")
        self.on_gpu = gpu is not None and not fault
        if not self.on_gpu:
            self._open(model, name, None)
            release = wheels.release(ort.__version__)
            # Before 1.30, it rounds FP16 towards zero when it quantizes, which shrinks scores by a quarter.
            if self.contract.precision == "int8" and release < (1, 30) and not checking:
                raise Unavailable(
                    f"ONNX Runtime {ort.__version__} rounds INT8 wrongly on the CPU, so it cannot run {name}.",
                    "Use the engine, an FP16 file, or ONNX Runtime 1.30 or newer, which needs Python 3.11.",
                )
        where = f"CUDA on {gpu.name}" if gpu and self.on_gpu else "CPU"
        self.backend = f"ONNX Runtime {ort.__version__}, {where}" + (f" (no CUDA: {fault})" if fault else "")

    def _open(self, model: bytes, name: str, cuda_device: int | None) -> None:
        self._gpu_index = cuda_device
        remedy = "Make it with `tfexport export MODEL`."
        try:
            self._session = open_session(model, cuda_device, spin=self._spin, folder=self._folder)
        except Exception as error:  # ONNX Runtime's errors have no common base
            raise BadInput(f"ONNX Runtime cannot load {name}: {summary(error)}", remedy) from error
        stored = self._session.get_modelmeta().custom_metadata_map.get(METADATA_KEY)
        if stored is None:
            self.contract = _foreign(self._session, model, name)
        else:
            self.contract = parse_stored(Contract, stored, f"the metadata of {name}", remedy)
            shapes = {it.name: tuple(it.shape) for it in (*self._session.get_inputs(), *self._session.get_outputs())}
            if shapes != {spec.name: spec.shape for spec in (self.contract.input, *self.contract.outputs)}:
                raise BadInput(f"the tensors of {name}, {shapes}, are not those that its metadata describes.", remedy)
        self._names = [spec.name for spec in self.contract.outputs]
        self.input = np.zeros(self.contract.input_shape, np.uint8)

    def _try_cuda(self, model: bytes, name: str, gpu: gpus.Gpu) -> str | None:
        """Open the model on the GPU, or say why that fails."""
        if _CUDA not in ort.get_available_providers():
            return "this build has no CUDA provider"
        try:
            with contextlib.redirect_stdout(sys.stderr):  # ONNX Runtime prints, and stdout may carry JSON
                ort.preload_dlls()
                self._open(model, name, gpu.index)
            if _CUDA not in self._session.get_providers():
                return "the provider did not load; its CUDA or cuDNN libraries may be missing"
            self.run()  # a missing cuDNN part shows only now
        except Exception as error:
            return summary(error)
        return None

    def _run(self) -> Outputs:
        try:
            outputs = self._session.run(self._names, feed(self.contract, self.input))
        except Exception as error:  # such as an index that rounding pushed out of range
            cause = f"ONNX Runtime fails on this graph: {summary(error)}"
            raise CheckFailed(cause, "Export the model again, with these images as --data.") from error
        return dict(zip(self._names, outputs, strict=True))

    def time_network(self) -> float:
        if self._gpu_index is None:
            return super().time_network()
        binding = self._session.io_binding()  # with both ends on the GPU, so that no copy is timed
        ((name, tensor),) = feed(self.contract, self.input).items()
        on_gpu = ort.OrtValue.ortvalue_from_numpy(tensor, "cuda", self._gpu_index)
        binding.bind_ortvalue_input(name, on_gpu)
        for name in self._names:
            binding.bind_output(name, "cuda", self._gpu_index)
        binding.synchronize_inputs()
        start = time.perf_counter()
        self._session.run_with_iobinding(binding)
        binding.synchronize_outputs()
        return (time.perf_counter() - start) * 1e3

    def fork(self) -> "OnnxRunner":
        forked = copy.copy(self)  # a session may be run from several threads
        forked.input = np.zeros_like(self.input)
        return forked

    def close(self) -> None:
        self._session = None
