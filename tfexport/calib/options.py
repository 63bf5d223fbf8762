"""What `--calib` and its fellow options ask for, validated before any heavy import or work."""

import json
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from importlib.util import find_spec
from numbers import Real
from pathlib import Path

from tfexport.artifact.quantization import CALIBRATION_KIND, Calibration
from tfexport.calib.images import ImageSet, find_images
from tfexport.calib.stored import MAX_MEGABYTES, read_calibration
from tfexport.core.errors import BadInput, CheckFailed, Unavailable
from tfexport.core.files import read_bytes, user_path
from tfexport.core.options import EIGHT_BITS, Device, GraphOptions, Precision, Size, StrPath
from tfexport.core.progress import Progress, silent
from tfexport.engines import limits
from tfexport.engines.toolchain import Toolchain
from tfexport.runtime.tensorrt import RTX_TARGETS

_FIRST_WITH_FP8 = 89


@dataclass(frozen=True)
class QuantizationOptions:
    source: ImageSet | Calibration
    max_loss: float | None  # None if it was not given
    keep_float: tuple[str, ...]
    sensitivity: bool  # measure it even if the budget is met
    device: Device
    qat: bool = False

    @property
    def merges_blocks(self) -> bool:
        """A calibration file's scales are for the layers that it saw."""
        return not isinstance(self.source, Calibration) or self.source.merged_blocks

    @property
    def shape(self) -> tuple[int, Size] | None:
        """The batch and the size that a calibration file was made for."""
        if not isinstance(self.source, Calibration):
            return None
        return self.source.input_shape[0], Size(*self.source.input_shape[1:3])


def quantization_options(
    precisions: Collection[Precision],
    calib: StrPath | None,
    max_loss: float | None = None,
    keep_float: Sequence[str] = (),
    sensitivity: bool = False,
    device: Device = None,
    progress: Progress = silent,
    qat: bool = False,
) -> QuantizationOptions | None:
    """None if nothing is to be quantized."""
    if qat and ("int8" not in precisions or "fp8" in precisions):
        raise BadInput("--qat is for INT8 builds.", "Use it with --int8 and without --fp8, or leave it out.")
    if qat and find_spec("torch") is None:
        raise Unavailable("--qat needs PyTorch, which is not installed.", "Build where it is, or leave --qat out.")
    if not set(precisions) & set(EIGHT_BITS):
        given = {"--calib": calib is not None, "--max-loss": max_loss is not None}
        if stray := [option for option, present in given.items() if present]:
            raise BadInput(f"{stray[0]} is for INT8 and FP8 builds.", "Add --int8 or --fp8, or leave it out.")
        if keep_float and "fp16" not in precisions:
            raise BadInput("--keep-float has nothing to do in an FP32 build.", "Leave it out, or use --fp16.")
        return None
    if calib is None:
        return None  # `require_quantizable` refuses it
    require_points(max_loss, "agreement points")
    path = user_path(calib)
    source = read_calibration(path) if _is_calibration(path) else find_images(path, progress)
    if qat and isinstance(source, Calibration):
        raise BadInput(
            f"--qat trains on images, and {path} is a calibration file.",
            "Give --calib the images. A file from a --qat build repeats that build without --qat.",
        )
    return QuantizationOptions(source, max_loss, as_globs(keep_float), sensitivity, device, qat)


def require_points(max_loss: float | None, unit: str) -> None:
    if max_loss is not None and not (isinstance(max_loss, float | Real) and 0 <= max_loss <= 100):
        raise BadInput(f"--max-loss is {max_loss!r}.", f"Give {unit}, from 0 to 100.")


def as_globs(keep_float: Sequence[str]) -> tuple[str, ...]:
    return (keep_float,) if isinstance(keep_float, str) else tuple(keep_float)


def require_quantizable(options: GraphOptions, quantization: QuantizationOptions | None) -> None:
    if options.precision not in EIGHT_BITS:
        return
    if quantization is None:
        raise BadInput(
            f"--{options.precision} needs --calib.",
            "Pass a folder of typical images, a data.yaml, a video, or the .calib.json file of an earlier build.",
        )
    if isinstance(stored := quantization.source, Calibration):
        batch, height, width = stored.input_shape[:3]
        made = f"--{stored.precision} --imgsz {height}x{width} --batch {batch}"
        if made != (asked := f"--{options.precision} --imgsz {options.size} --batch {options.batch}"):
            raise BadInput(
                f"the calibration file is for another input shape or precision: {made}, not {asked}.",
                "Use those options, or give --calib the images.",
            )


def require_precision_support(toolchain: Toolchain, precision: Precision) -> Toolchain:
    """Refuse GPUs that lack the precision. The portable default includes some, so for FP8 it is narrowed."""
    if precision == "int8" and limits.is_rtx_on_turing(toolchain):
        raise CheckFailed(
            "on sm75 (Turing), TensorRT-RTX falls back to float: the engine would have no INT8 kernels.",
            limits.turing_remedy(toolchain, "Use --fp16"),
        )
    if precision != "fp8":
        return toolchain
    wanted = toolchain.target or ([toolchain.gpu.capability] if toolchain.gpu else [])
    if older := [capability for capability in wanted if capability < _FIRST_WITH_FP8]:
        raise BadInput(
            f"FP8 needs Ada (sm{_FIRST_WITH_FP8}) or newer, and this build is for sm{older[0]}.",
            f"Use --int8, or --target sm{_FIRST_WITH_FP8} to build for another machine.",
        )
    return replace(toolchain, target=toolchain.target or tuple(it for it in RTX_TARGETS if it >= _FIRST_WITH_FP8))


def _is_calibration(path: Path) -> bool:
    """A COCO file is JSON too. One of ours is known by its name or its first lines, even if it is damaged."""
    if path.suffix.lower() != ".json" or not path.is_file():
        return False
    return path.name.endswith(".calib.json") or json.dumps(CALIBRATION_KIND).encode() in read_bytes(path, MAX_MEGABYTES)
