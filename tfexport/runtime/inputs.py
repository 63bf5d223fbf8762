"""What a caller may give as a frame: an array, an image file, a Pillow image or a PyTorch tensor."""

import os
import sys
from typing import Any

import numpy as np

from tfexport.core.errors import BadInput, summary
from tfexport.core.files import user_path
from tfexport.core.images import IMAGE_SUFFIXES, eight_bits, read_for_model
from tfexport.runtime.planes import Unconverted

_OVERSHOOT = 0.25  # bicubic resizing leaves values a little outside 0 to 1; normalizing leaves them far outside


def is_several(given: Any) -> bool:
    return isinstance(given, list | tuple) or len(getattr(given, "shape", ())) == 4


def is_single(given: Any) -> bool:
    return isinstance(given, str | os.PathLike) or _is_pillow(given) or len(getattr(given, "shape", ())) in (2, 3)


def as_frame(given: Any, channels: int) -> Any:
    """uint8 with the channels last, in OpenCV's order. What is unknown is left for the preprocessor to refuse."""
    if isinstance(given, np.ndarray | Unconverted) or hasattr(given, "__cuda_array_interface__"):
        return given
    if isinstance(given, str | os.PathLike):
        return _from_file(os.fsdecode(given), channels)
    if _is_pillow(given):
        return _from_pillow(given, channels)
    return _from_tensor(given, channels) if _is_of(given, "torch", "Tensor") else given


def _is_of(given: Any, module: str, kind: str) -> bool:
    """The runtime imports neither library. Whoever has such an object has."""
    return isinstance(given, getattr(sys.modules.get(module), kind, ()))


def _is_pillow(given: Any) -> bool:
    return _is_of(given, "PIL.Image", "Image")


def _from_file(name: str, channels: int) -> Any:
    if "://" in name:  # it may hold a password
        raise BadInput("a Detector opens no address.", "tfexport.stream opens cameras.")
    path = user_path(name)
    try:
        return read_for_model(path, channels)
    except BadInput as error:
        if path.suffix.lower() in IMAGE_SUFFIXES:
            raise
        raise BadInput(error.cause, "A Detector reads images. tfexport.stream takes videos and folders.") from error


def _from_pillow(image: Any, channels: int) -> Any:
    """As its file would be read."""
    from PIL import ImageOps

    try:
        upright = ImageOps.exif_transpose(image)  # which is when Pillow reads the file
    except OSError as error:
        raise BadInput(f"the Pillow image is damaged: {summary(error)}.", "Save its file again.") from error
    if upright.mode in ("I", "F") or upright.mode.startswith("I;16"):  # `convert` would clip them
        values = np.asarray(upright)
        return eight_bits(values.astype(np.uint16) if ";" in upright.mode else values, "the image", None)
    return _from_rgb(np.asarray(upright.convert("RGBA" if channels == 4 else "RGB")))


def _from_tensor(tensor: Any, channels: int) -> Any:
    """Planes are RGB, as in torchvision and Ultralytics. With the channels last, it is taken as an array is."""
    tensor, counts = tensor.detach().cpu(), (1, 3, channels)
    if tensor.ndim != 3 or tensor.shape[0] not in counts or not tensor.numel():
        return (tensor.float() if tensor.is_floating_point() else tensor).numpy()
    if tensor.is_floating_point():
        low, high = float(tensor.min()), float(tensor.max())
        if not -_OVERSHOOT <= low <= high <= 1 + _OVERSHOOT:
            raise BadInput(
                f"the tensor's values run from {low:g} to {high:g}.", "Pass RGB from 0 to 1, not normalized, or uint8."
            )
        tensor = (tensor.float() * 255).round().clamp(0, 255).byte()
    elif tensor.shape[2] in counts:
        return tensor.numpy()
    pixels = tensor.permute(1, 2, 0).numpy()
    return _from_rgb(pixels) if pixels.shape[2] == 3 else np.ascontiguousarray(pixels)


def _from_rgb(pixels: Any) -> Any:
    return pixels.take([2, 1, 0, 3][: pixels.shape[2]], axis=2)
