"""What an image processor does to a frame. Its settings say most of it, and a trial on a photograph shows the rest."""

import inspect
from typing import Any

import numpy as np
import torch

from tfexport.artifact.contract import Preprocessing
from tfexport.core.errors import BadInput
from tfexport.core.images import read_image, stock_photographs
from tfexport.core.options import Size
from tfexport.models.code.results import noise, same
from tfexport.runtime.letterbox import Preprocessor

_USUAL_FRAME = Size(480, 640)
_TRIAL = Size(224, 320)
_MOST_LEVELS = 1.5  # of grey, on average; another filter is several off
_WRAP = "Wrap the model in a module that returns boxes and scores: docs/transformers.md has the convention."


def preprocessing_of(processor: Any, network: Any, size_multiple: int, name: str) -> tuple[Preprocessing, Size, bool]:
    """With the usual size, and whether the processor keeps a frame's proportions."""
    sides, canvas = _sides(processor.size), _sides(processor.pad_size if getattr(processor, "do_pad", False) else None)
    if not processor.do_resize and not canvas:
        raise BadInput(f"the processor of {name} resizes nothing, so the frames of its training are unknown.", _WRAP)
    scale = 255 * processor.rescale_factor if processor.do_rescale else 255
    mean, std = (np.broadcast_to(it, 3) for it in (processor.image_mean, processor.image_std))
    mean, std = (mean / scale, std / scale) if processor.do_normalize else (np.zeros(1), np.ones(1) / scale)
    wanted = Preprocessing(resize="stretch", mean=_numbers(mean), std=_numbers(std), size_multiple=size_multiple)
    wanted = wanted.model_copy(update={"antialias": _antialiases(processor, wanted, name)})
    if "height" in sides and canvas in ({}, sides):
        return wanted, Size(sides["height"], sides["width"]), False
    if not canvas:
        size = _size_for(_USUAL_FRAME, sides)
        return wanted, size.fitted_to(size, size_multiple), True
    size = Size(canvas["height"], canvas["width"])
    _require_plain_padding(network, sides, size, name)
    grey = np.broadcast_to(np.rint(255 * mean).clip(0, 255).astype(int), 3)  # it pads after it has normalized
    return wanted.model_copy(update={"resize": "corner", "padding": tuple(grey[::-1].tolist())}), size, False


def _sides(size: Any) -> dict[str, int]:
    return {key: int(it) for key, it in dict(size or {}).items() if it}


def _numbers(array: Any) -> tuple[float, ...]:
    return tuple(round(float(it), 9) for it in array)


def _size_for(frame: Size, sides: dict[str, int]) -> Size:
    limits = {"shortest_edge": frame.height, "max_height": frame.height}
    ratio = min(it / limits.get(key, frame.width) for key, it in sides.items())
    return Size(int(frame.height * ratio), int(frame.width * ratio))


def _antialiases(processor: Any, wanted: Preprocessing, name: str) -> bool:
    photograph, size = read_image(stock_photographs()[0]), {"height": _TRIAL.height, "width": _TRIAL.width}
    rgb = np.ascontiguousarray(photograph[..., ::-1])
    own = processor(images=rgb, do_resize=True, size=size, do_pad=False, return_tensors="pt")["pixel_values"][0]
    levels, errors = 255 * (own.permute(1, 2, 0).numpy() * wanted.std + wanted.mean), {}
    for antialias in (False, True):
        pixels = np.empty((_TRIAL.height, _TRIAL.width, 3), np.uint8)
        Preprocessor(pixels, wanted.model_copy(update={"antialias": antialias})).draw(rgb)
        errors[antialias] = np.abs(levels - pixels).mean() if levels.shape == pixels.shape else np.inf
    if min(errors.values()) > _MOST_LEVELS:
        raise BadInput(f"the processor of {name} does more than a bilinear resize and a normalization.", _WRAP)
    return bool(errors[True] < errors[False])


@torch.no_grad()
def _require_plain_padding(network: Any, sides: dict[str, int], canvas: Size, name: str) -> None:
    fills = sides == {"max_height": canvas.height, "max_width": canvas.width}
    if not fills and not (set(sides.values()) == {canvas.height, canvas.width} == {sides.get("longest_edge")}):
        raise BadInput(f"the processor of {name} pads to {canvas} what it has resized to {sides}.", _WRAP)
    if "pixel_mask" not in inspect.signature(network.forward).parameters:
        return
    images, mask = noise(1, 3, canvas.height, canvas.width), torch.ones(1, canvas.height, canvas.width)
    mask[:, canvas.height // 2 :] = 0
    if not same(network(pixel_values=images).logits, network(pixel_values=images, pixel_mask=mask).logits):
        raise BadInput(
            f"{name} pads its frames and reads a mask of that padding, and an artifact has no input for one.",
            "If it was trained without pixel_mask, wrap it in a module: docs/transformers.md has the convention.",
        )
