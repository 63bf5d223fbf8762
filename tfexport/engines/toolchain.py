"""Which TensorRT builds the engine, and for which GPUs."""

import re
from dataclasses import dataclass, field, replace

from tfexport.core import machine
from tfexport.core.errors import BadInput, Unavailable
from tfexport.core.installation import wheels
from tfexport.core.installation.commands import Mismatch
from tfexport.core.installation.remedies import TURING
from tfexport.core.options import BuilderOptions, Device, require_choice
from tfexport.runtime import compatibility, gpus, tensorrt
from tfexport.runtime.tensorrt import RTX_TARGETS

_WITHOUT_GPU = "To build an engine without running it here, pass --device cpu."


@dataclass(frozen=True)
class Toolchain:
    library: tensorrt.Library
    target: tuple[int, ...]  # empty for TensorRT-RTX's portable default
    gpu: gpus.Gpu | None  # this machine's
    hardware_compatible: bool = False
    version_compatible: bool = False
    options: BuilderOptions = field(default_factory=BuilderOptions)

    @property
    def tag(self) -> str:
        """The toolchain's part of an artifact's name."""
        flavour = "-trt" if self.library.flavour == "tensorrt" else ""
        target = "-ampere-plus" if self.hardware_compatible else "".join(f"-sm{it}" for it in self.target)
        return flavour + target + "-vc" * self.version_compatible

    @property
    def cuda(self) -> int | None:
        """TensorRT-RTX compiles its kernels where they run, so only a standard plan depends on it."""
        if self.library.flavour == "rtx" or self.gpu is None:
            return None
        return (wheels.tensorrt_wheel("tensorrt") or (self.gpu.cuda_major,))[0]

    def compatible(self, hardware: bool, version: bool) -> "Toolchain":
        """For more GPUs or later releases than this machine's."""
        if (hardware or version) and self.library.flavour == "rtx":
            raise BadInput(
                f"--{'hardware' if hardware else 'version'}-compatible is for standard TensorRT, not TensorRT-RTX.",
                "Build on a GPU with --builder tensorrt, or choose TensorRT-RTX's GPUs with --target.",
            )
        if hardware and self.target[0] < tensorrt.AMPERE:
            raise BadInput(f"--hardware-compatible needs an Ampere or newer GPU, not {self.gpu}.", "Leave it out.")
        if hardware and self.target[0] in tensorrt.JETSONS:
            raise BadInput(f"JetPack has no --hardware-compatible, and this GPU is {self.gpu}.", "Leave it out.")
        return replace(self, hardware_compatible=hardware, version_compatible=version)


def choose_toolchain(builder: str = "auto", target: str | None = None, device: Device = None) -> Toolchain:
    """Whatever would stop the engine from being built or checked on this machine is refused here, before any work."""
    require_choice("builder", builder, ("auto", "tensorrt", "rtx"))
    wanted, gpu = parse_target(target), gpus.choose(device)
    elsewhere = device == "cpu" or (builder != "tensorrt" and (builder, target) != ("auto", None))
    if gpu is None and not elsewhere and (fault := compatibility.driver_fault()):
        raise fault.or_else(_WITHOUT_GPU)
    for_this_gpu = gpu is not None and wanted in (None, (gpu.capability,))
    if builder == "tensorrt" or (builder == "auto" and wanted is None and machine.is_jetson()):
        return _standard(gpu, for_this_gpu)
    if builder == "auto" and gpu and for_this_gpu and (_has_standard() or gpu.capability not in RTX_TARGETS):
        return _standard(gpu, for_this_gpu)
    return _rtx(wanted, gpu)


def _standard(gpu: gpus.Gpu | None, for_this_gpu: bool) -> Toolchain:
    if gpu is None:
        raise Unavailable(
            "standard TensorRT builds on the GPU that will run the engine, and none is in use.",
            "Leave --device cpu out, give a container --runtime nvidia, or use `tfexport export`."
            if machine.is_jetson()
            else "Build on that machine, or use --builder rtx, which needs no GPU.",
        )
    if not for_this_gpu:
        raise BadInput(f"standard TensorRT builds only for this GPU, {gpu}.", "Leave --target out.")
    if fault := compatibility.tensorrt_fault("tensorrt", gpu):
        raise fault
    if not _has_standard():
        why = "" if gpu.capability in RTX_TARGETS else f"TensorRT-RTX does not support this GPU, {gpu}, and "
        raise Mismatch(f"{why}standard TensorRT is not installed.", compatibility.tensorrt_remedy("tensorrt", gpu))
    library = tensorrt.load("tensorrt")
    if fault := compatibility.release_fault(library.version, gpu):
        raise fault
    if wheels.tensorrt_wheel("tensorrt") is None:  # no wheel's name tells its CUDA, so only starting it does
        from tfexport.runtime import cuda

        with cuda.using(gpu.index), library.logging() as log:
            library.start("Runtime", log)
    return Toolchain(library, (gpu.capability,), gpu)


def _rtx(wanted: tuple[int, ...] | None, gpu: gpus.Gpu | None) -> Toolchain:
    if wanted is None:  # Turing is supported, but not by the portable default
        wanted = (TURING,) if gpu and gpu.capability == TURING else ()
    if unlisted := [capability for capability in wanted if capability not in RTX_TARGETS]:
        raise BadInput(
            f"TensorRT-RTX cannot target sm{unlisted[0]}; it offers {tensorrt.describe_target(RTX_TARGETS)}.",
            "Run `tfexport export` here, and give its ONNX file to `tfexport build` on that GPU.",
        )
    if gpu and tensorrt.is_target(wanted, gpu.capability) and (fault := compatibility.tensorrt_fault("rtx", gpu)):
        raise fault.or_else(_WITHOUT_GPU)
    return Toolchain(tensorrt.load("rtx"), wanted, gpu)


def parse_target(target: str | None) -> tuple[int, ...] | None:
    """Read "sm89", "8.9", "sm86,sm89" or "portable"."""
    if target is None:
        return None
    if target == "portable":
        return ()
    matches = [re.fullmatch(r"(?:sm_?)?(\d{1,2})\.?(\d)", part.strip().lower()) for part in str(target).split(",")]
    if not all(matches):
        raise BadInput(f"{target!r} is not a target.", "Write sm89, a list such as sm86,sm89, or portable.")
    return tuple(sorted({int(match[1] + match[2]) for match in matches if match}))


def _has_standard() -> bool:
    return wheels.folder("tensorrt") is not None
