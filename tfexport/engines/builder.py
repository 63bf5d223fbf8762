"""One strongly typed build for TensorRT 10.3+, 11 and TensorRT-RTX. All precision is in the ONNX graph."""

import contextlib
from dataclasses import dataclass
from typing import Any

from tfexport.core.errors import BadInput, CheckFailed, TfexportError, Unavailable
from tfexport.core.files import read_cache, write_cache
from tfexport.core.installation import remedies
from tfexport.core.installation.commands import Mismatch
from tfexport.core.interrupts import uninterrupted
from tfexport.core.progress import Progress, silent
from tfexport.engines import kernels, limits
from tfexport.engines.toolchain import Toolchain
from tfexport.runtime.tensorrt import Log, load_lean


@dataclass(frozen=True)
class BuiltPlan:
    plan: bytes
    toolchain: Toolchain
    listing: str | None  # as TensorRT-RTX logs it

    @property
    def kernels(self) -> list[kernels.Kernel]:
        if self.toolchain.library.flavour == "rtx":
            return kernels.from_log(self.listing or "")
        with _on_build_gpu(self.toolchain):
            return kernels.from_inspector(_inspect(self.plan, self.toolchain))


@uninterrupted()  # TensorRT would swallow the exception, so the build stops through `progress`
def build_engine(onnx: bytes, toolchain: Toolchain, progress: Progress = silent, optimize: bool = True) -> BuiltPlan:
    progress(f"Building with {toolchain.library.title}")
    with _on_build_gpu(toolchain):
        return _build(onnx, toolchain, progress, optimize)


def _build(onnx: bytes, toolchain: Toolchain, progress: Progress, optimize: bool) -> BuiltPlan:
    library, trt = toolchain.library, toolchain.library.trt
    with library.logging() as log:
        builder = library.start("Builder", log)
        network = builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
        parser = trt.OnnxParser(network, library.logger)
        if not parser.parse(onnx):
            error = parser.get_error(0)
            raise BadInput(
                f"{library.title} cannot read node {error.node_name()} ({error.node_operator()}): {error.desc()}",
                "Rewrite that layer with operators that TensorRT has. `tfexport export` still gives the ONNX file.",
            )
        config = builder.create_builder_config()
        config.profiling_verbosity = trt.ProfilingVerbosity.DETAILED
        config.clear_flag(trt.BuilderFlag.TF32)  # or FP32 would mean ten bits of mantissa
        monitor = _monitor(trt, f"Building with {library.title}", progress, log)
        config.progress_monitor = monitor  # the name keeps it alive for the build
        _apply_options(config, toolchain)
        timings = None
        if library.flavour == "rtx":
            _configure_rtx(config, toolchain)
        else:
            _configure_standard(config, toolchain)
            timings = _attach_timings(config, toolchain)
        _dilate_pointwise(network, trt, optimize and library.flavour == "rtx")
        log.errors.clear()  # a refused timing cache is not why a build fails
        serialized = builder.build_serialized_network(network, config)
        if serialized is None:
            raise _refusal(toolchain, log.reason)
        if timings is not None and (measured := timings.serialize()) is not None:
            write_cache(_timings_name(toolchain), bytes(measured))
        return BuiltPlan(bytes(serialized), toolchain, log.listing)


def _refusal(toolchain: Toolchain, reason: str) -> TfexportError:
    library = toolchain.library
    if "nvinfer_lean" in reason:
        cause = f"--version-compatible needs the lean runtime of {library.title}, which is a package of its own."
        return Mismatch(cause, remedies.lean_runtime(library.version))
    remedy = "Try a smaller --imgsz or --batch, or another --target."
    if toolchain.options.workspace_bytes is not None:
        remedy = "Try a larger --workspace, or a smaller --imgsz or --batch."
    if "for Turing" in reason:
        remedy = limits.turing_remedy(toolchain, "Use --fp16 with the rewrites on")
    return CheckFailed(
        f"{library.title} could not build the engine: {reason}",
        f"{remedy}\n`tfexport export` still gives the ONNX file.",
    )


def _apply_options(config: Any, toolchain: Toolchain) -> None:
    options = toolchain.options
    if options.optimization_level is not None:
        config.builder_optimization_level = options.optimization_level
    if options.aux_streams is not None:
        config.max_aux_streams = options.aux_streams
    if options.workspace_bytes is not None:
        config.set_memory_pool_limit(toolchain.library.trt.MemoryPoolType.WORKSPACE, options.workspace_bytes)


def _configure_rtx(config: Any, toolchain: Toolchain) -> None:
    trt = toolchain.library.trt
    config.set_flag(trt.BuilderFlag.REQUIRE_USER_ALLOCATION)  # or the engine cannot join our CUDA graph
    if toolchain.target:
        config.num_compute_capabilities = len(toolchain.target)
        for index, capability in enumerate(toolchain.target):
            config.set_compute_capability(getattr(trt.ComputeCapability, f"SM{capability}"), index)


def _configure_standard(config: Any, toolchain: Toolchain) -> None:
    trt = toolchain.library.trt
    if toolchain.hardware_compatible:
        config.hardware_compatibility_level = trt.HardwareCompatibilityLevel.AMPERE_PLUS
    if toolchain.version_compatible:
        config.set_flag(trt.BuilderFlag.VERSION_COMPATIBLE)
        load_lean()


def _dilate_pointwise(network: Any, trt: Any, dilate: bool) -> None:
    """Give 1x1 convolutions a dilation of 2, or take it away. For a single tap it changes nothing.

    TensorRT-RTX turns plain ones on small maps into matrix products in another memory layout, with a copy on each
    side. A dilated one it leaves alone. Standard TensorRT would only have fewer kernels to choose from, and the
    ONNX files of tfexport 0.1 hold that dilation.
    """
    for layer in map(network.get_layer, range(network.num_layers)):
        if layer.type == trt.LayerType.CONVOLUTION:
            layer.__class__ = trt.IConvolutionLayer
            if tuple(layer.kernel_size_nd) == (1, 1):
                plain = tuple(layer.stride_nd) == (1, 1) and layer.num_groups == 1
                layer.dilation_nd = (2, 2) if dilate and plain else (1, 1)


def _attach_timings(config: Any, toolchain: Toolchain) -> Any:
    """Standard TensorRT times its kernels, for minutes. TensorRT-RTX times nothing and has no such cache."""
    for stored in (read_cache(_timings_name(toolchain)), b""):  # a damaged or foreign cache is refused
        timings = config.create_timing_cache(stored)
        if timings is not None and config.set_timing_cache(timings, ignore_mismatch=False):
            return timings
    return None


def _timings_name(toolchain: Toolchain) -> str:
    gpu = "".join(filter(str.isalnum, str(toolchain.gpu)))
    return f"timing-{toolchain.library.version}-{gpu}.bin"


def _inspect(plan: bytes, toolchain: Toolchain) -> str:
    library = toolchain.library
    with library.logging() as log:
        runtime = library.start("Runtime", log)
        runtime.engine_host_code_allowed = toolchain.version_compatible
        if (engine := runtime.deserialize_cuda_engine(plan)) is None:
            raise Unavailable(f"{library.title} refused the engine: {log.reason}", "")
        try:
            return str(engine.create_engine_inspector().get_engine_information(library.trt.LayerInformationFormat.JSON))
        finally:
            del engine  # before its runtime


def _on_build_gpu(toolchain: Toolchain) -> contextlib.AbstractContextManager[None]:
    if toolchain.library.flavour == "rtx" or toolchain.gpu is None:
        return contextlib.nullcontext()
    from tfexport.runtime import cuda

    return cuda.using(toolchain.gpu.index)


def _monitor(trt: Any, title: str, progress: Progress, log: Log) -> Any:
    class Monitor(trt.IProgressMonitor):
        """Shows progress, and stops the build once the log holds an interruption."""

        def __init__(self) -> None:
            super().__init__()
            self._steps: dict[str, int] = {}

        def phase_start(self, phase: str, parent: str | None, steps: int) -> None:
            self._steps[phase] = steps

        def step_complete(self, phase: str, step: int) -> bool:
            if phase in list(self._steps)[:2]:  # deeper phases flicker by
                log.shielded(progress, title, step + 1, self._steps[phase])
            return log.interruption is None

        def phase_finish(self, phase: str) -> None:
            self._steps.pop(phase, None)

    return Monitor()
