"""Which TensorRT builds the engine, and for which GPUs."""

import re
from dataclasses import dataclass, replace
from importlib.util import find_spec

from tfexport.errors import BadInput, Unavailable
from tfexport.options import Flavour, require_choice
from tfexport.runtime import gpus, tensorrt
from tfexport.runtime.tensorrt import RTX_TARGETS, install_command

OLDEST_TENSORRT = (10, 3)


@dataclass(frozen=True)
class Toolchain:
    library: tensorrt.Library
    target: tuple[int, ...]  # empty for TensorRT-RTX's portable default
    gpu: gpus.Gpu | None  # this machine's
    hardware_compatible: bool = False
    version_compatible: bool = False

    @property
    def tag(self) -> str:
        """The toolchain's part of an artifact's name."""
        flavour = "-trt" if self.library.flavour == "tensorrt" else ""
        target = "-ampere-plus" if self.hardware_compatible else "".join(f"-sm{it}" for it in self.target)
        return flavour + target + "-vc" * self.version_compatible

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


def choose_toolchain(builder: str = "auto", target: str | None = None, device: gpus.Device = None) -> Toolchain:
    require_choice("builder", builder, ("auto", "tensorrt", "rtx"))
    wanted, gpu = parse_target(target), gpus.choose(device)
    here = (gpu.capability,) if gpu else None
    suits_standard = here is not None and wanted in (None, here)
    flavour: Flavour = "rtx"
    if builder == "tensorrt" or (builder == "auto" and suits_standard and _has_standard()):
        flavour = "tensorrt"

    if flavour == "tensorrt":
        if here is None:
            raise Unavailable(
                "standard TensorRT builds on the GPU that will run the engine, and none is present.",
                "Build on that machine, or use --builder rtx, which needs no GPU.",
            )
        if not suits_standard:
            raise BadInput(f"standard TensorRT builds only for this GPU, {gpu}.", "Leave --target out.")
        return Toolchain(_standard(), here, gpu)

    if builder == "auto" and gpu and suits_standard and gpu.capability not in RTX_TARGETS:
        raise Unavailable(
            f"TensorRT-RTX does not support this GPU, {gpu}, and standard TensorRT is not installed.",
            f"Run: {install_command('tensorrt')} (on Jetson, use JetPack's). "
            "To build for other GPUs instead, pass --builder rtx.",
        )
    if wanted is None:  # Turing is supported, but not by the portable default
        wanted = here if here == (75,) else ()
    if unlisted := [capability for capability in wanted if capability not in RTX_TARGETS]:
        raise BadInput(
            f"TensorRT-RTX cannot target sm{unlisted[0]}; it offers {tensorrt.describe_target(RTX_TARGETS)}.",
            f"Build on that GPU with standard TensorRT: {install_command('tensorrt')}",
        )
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
    return bool((spec := find_spec("tensorrt")) and spec.origin)  # a user's folder of that name has no origin


def _standard() -> tensorrt.Library:
    library = tensorrt.load("tensorrt")
    if tuple(map(int, library.version.split(".")[:2])) < OLDEST_TENSORRT:
        raise Unavailable(f"{library.title} is older than 10.3.", f"Run: {install_command('tensorrt')}")
    return library
