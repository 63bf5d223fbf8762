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
    module = module.module if isinstance(module, nn.DataParallel | nn.parallel.DistributedDataParallel) else module
    if isinstance(module, torch.jit.ScriptModule):
        raise BadInput(
            f"{source.name} is TorchScript, which cannot be exported.", "Pass the module that it was made from."
        )

    def setting(name: str, default: Any) -> Any:
        found = getattr(module, name, default)
        return default if callable(found) else found  # a layer of that name

    resize, names = setting("resize", "letterbox"), setting("names", None)
    require_choice("`resize`", resize, ("letterbox", "stretch"))
    if not isinstance(names, list | tuple | Mapping | None):
        raise BadInput(f"the `names` of {source.name} is a {type(names).__name__}.", "Make it a list of class names.")
    return WrappedModel(
        own_copy(module),
        partial(_call, source.name, names),
        source,
        Preprocessing(resize=resize, size_multiple=1),
        names,
        Size.parse(setting("imgsz", DEFAULT_SIDE)),
        nms_free=bool(setting("nms_free", False)),
        keeps_proportions=resize == "letterbox",
    )


def _call(name: str, names: Any, network: nn.Module, planes: Tensor) -> Decoded:
    result = network(planes)
    parts = list(result) if isinstance(result, tuple | list) else [result]
    shapes = [list(it.shape) if isinstance(it, Tensor) else type(it).__name__ for it in parts]
    match shapes:
        case [[*rows, 4], [*same_rows, _]] if rows == same_rows and rows[:-1] == [len(planes)]:
            boxes, scores = (it.float() for it in parts)
        case _:
            raise BadInput(f"{name} returns {' and '.join(map(str, shapes))}, not boxes and scores.", _CONVENTION)
    if not torch.compiler.is_exporting():
        _require_convention(name, boxes, scores)
    classes = [str(it) for it in range(scores.shape[2])]
    if names and sorted(map(str, names if isinstance(names, Mapping) else range(len(names)))) != sorted(classes):
        raise BadInput(f"the `names` of {name} are not those of classes 0 to {classes[-1]}.", "Give each score a name.")
    return Decoded(scores, boxes)


def _require_convention(name: str, boxes: Tensor, scores: Tensor) -> None:
    """The check cannot tell these mistakes, since both of its sides would make them."""
    if scores.min() < 0 or scores.max() > 1:
        raise BadInput(f"the scores of {name} run from {scores.min():.3g} to {scores.max():.3g}.", _CONVENTION)
    if 0 < boxes.abs().max() <= 2:
        raise BadInput(f"the boxes of {name} are fractions of the image, not pixels.", _CONVENTION)
    if (boxes[..., 2:] < boxes[..., :2]).any(dim=2).float().mean() > 0.5:
        raise BadInput(f"most boxes of {name} end before they begin, as centres and sizes would.", _CONVENTION)
