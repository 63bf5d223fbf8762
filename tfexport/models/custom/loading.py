"""The convention: `boxes, scores = module(images)`, and a few optional attributes. docs/transformers.md has it."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from tfexport.artifact.contract import Preprocessing
from tfexport.artifact.manifest import Source
from tfexport.core.errors import BadInput
from tfexport.core.options import DEFAULT_SIDE, Size, require_choice
from tfexport.models.code.results import own_copy
from tfexport.models.layouts import Decoded
from tfexport.models.wrapped import WrappedModel

_CONVENTION = (
    "For RGB images [B, 3, H, W] from 0 to 1, return (boxes, scores): corners [B, N, 4] in the input's pixels, "
    "and [B, N, classes] from 0 to 1."
)


def load_module(module: nn.Module, source: Source) -> WrappedModel:
    def setting(name: str, default: Any) -> Any:
        found = getattr(module, name, default)
        return default if callable(found) else found  # a layer of that name

    resize, names = setting("resize", "letterbox"), setting("names", None)
    require_choice("`resize`", resize, ("letterbox", "stretch"))
    if not isinstance(names, list | tuple | Mapping | None):
        raise BadInput(f"the `names` of {source.name} is a {type(names).__name__}.", "Make it a list of class names.")
    return WrappedModel(
        own_copy(module),
        partial(_call, source.name),
        source,
        Preprocessing(resize=resize, size_multiple=1),
        names,
        Size.parse(setting("imgsz", DEFAULT_SIDE)),
        nms_free=bool(setting("nms_free", False)),
        keeps_proportions=resize == "letterbox",
    )


def _call(name: str, network: nn.Module, planes: Tensor) -> Decoded:
    result = network(planes)
    parts = list(result) if isinstance(result, tuple | list) else [result]
    shapes = [list(it.shape) if isinstance(it, Tensor) else type(it).__name__ for it in parts]
    match shapes:
        case [[*rows, 4], [*same_rows, _]] if rows == same_rows and rows[:-1] == [len(planes)]:
            boxes, scores = (it.float() for it in parts)
        case _:
            raise BadInput(f"{name} returns {' and '.join(map(str, shapes))}, not boxes and scores.", _CONVENTION)
    if not torch.compiler.is_exporting() and not (scores.min() >= 0 and scores.max() <= 1) and not scores.isnan().any():
        raise BadInput(f"the scores of {name} run from {scores.min():.3g} to {scores.max():.3g}.", _CONVENTION)
    return Decoded(scores, boxes)
