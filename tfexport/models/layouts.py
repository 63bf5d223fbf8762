"""Between an artifact's tensors and a PyTorch network's."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import cast

import torch
from torch import Tensor
from torch.nn import functional

from tfexport.artifact.contract import Contract
from tfexport.core.layouts import LAYOUTS, Layout
from tfexport.runtime.antialiasing import filter_taps
from tfexport.runtime.letterbox import in_graph


@dataclass(frozen=True)
class Decoded:
    """A head's predictions, before they are put into a layout."""

    classes: Tensor  # [B, anchors, classes], or a classifier's [B, classes]
    corners: Tensor | None = None  # [B, anchors, 4], in the network's pixels
    # From `classes` to scores. It keeps order, so a layout that wants only the best class applies it to that one.
    to_scores: Callable[[Tensor], Tensor] = lambda scores: scores
    extra: tuple[Tensor, ...] = ()  # each [B, anchors, columns]
    prototypes: Tensor | None = None  # [B, masks, rows, columns]
    class_ids: Tensor | None = None  # [B, anchors, 1], where `classes` holds only that class
    class_count: int | None = None  # that those are among
    relative: bool = False  # whether `corners` are fractions of the input's sides

    def tensors(self) -> list[Tensor]:
        return [
            it for it in (self.to_scores(self.classes), self.corners, *self.extra, self.prototypes) if it is not None
        ]


def to_planes(images: Tensor, contract: Contract | None, dtype: torch.dtype = torch.float32) -> Tensor:
    """uint8 [B, H, W, C] to [B, C, H, W], resized if the contract leaves that to the graph."""
    planes = images.to(dtype).permute(0, 3, 1, 2)
    if contract is None or (transform := in_graph(contract)) is None:
        return planes
    rows, columns = transform.window
    size = rows.stop - rows.start, columns.stop - columns.start
    if contract.preprocessing.antialias:
        planes = _filtered(_filtered(planes, 2, size[0]), 3, size[1])
    elif size != contract.frame:
        planes = functional.interpolate(planes, size, mode="bilinear")
    border = columns.start, contract.width - columns.stop, rows.start, contract.height - rows.stop
    return functional.pad(planes, border, value=cast(int, contract.preprocessing.padding)) if any(border) else planes


def _filtered(planes: Tensor, axis: int, size: int) -> Tensor:
    """Pillow's bilinear filter along one axis. TensorRT's Resize does not antialias."""
    taps, weights = (torch.tensor(it, device=planes.device) for it in filter_taps(planes.shape[axis], size))
    weights = weights.to(planes.dtype).view(-1, size, *[1] * (3 - axis))
    first, *others = (planes.index_select(axis, taps[it]) * weights[it] for it in range(len(taps)))
    return sum(others, first)


def to_network_input(images: Tensor, contract: Contract | None = None, dtype: torch.dtype = torch.float32) -> Tensor:
    """uint8 [B, H, W, C] BGR to [B, C, H, W] as the model takes it."""
    planes = to_planes(images, contract, dtype)
    return normalized(in_colour_order(planes, "bgr", contract) / 255, contract)


def from_layout(images: Tensor, contract: Contract) -> Tensor:
    """The graph's input, as the model takes it."""
    if contract.tensors.takes_pixels:
        return to_network_input(images, contract)
    return normalized(in_colour_order(images, "rgb", contract), contract)


def in_colour_order(planes: Tensor, given: str, contract: Contract | None) -> Tensor:
    """Grey and multispectral images keep their order."""
    wanted = contract.preprocessing.colour_order if contract else "rgb"
    return planes.flip(1) if planes.shape[1] == 3 and given != wanted else planes


def normalized(planes: Tensor, contract: Contract | None) -> Tensor:
    """With the model's own mean and deviation, if it has them."""
    wanted = contract.preprocessing if contract else None
    if wanted is None or not wanted.normalizes:
        return planes
    mean, std = (torch.tensor(it, dtype=planes.dtype, device=planes.device) for it in (wanted.mean, wanted.std))
    return (planes - mean.view(-1, 1, 1)) / std.view(-1, 1, 1)


def to_corners(centre: Tensor, size: Tensor) -> Tensor:
    return torch.cat([centre - size / 2, centre + size / 2], dim=-1)


def to_outputs(decoded: Decoded, contract: Contract, layout: Layout = "native") -> tuple[Tensor, ...]:
    """The tensors of `Contract.predictions`."""
    corners, prototypes = decoded.corners, () if decoded.prototypes is None else (decoded.prototypes,)
    if corners is None:
        return (decoded.to_scores(decoded.classes),)
    if decoded.relative:
        corners = corners * torch.tensor([contract.width, contract.height] * 2, dtype=torch.float32).to(corners.device)
    if LAYOUTS[layout].all_scores:
        first, second = corners[..., :2], corners[..., 2:]
        columns = [(first + second) / 2, second - first, decoded.to_scores(decoded.classes), *decoded.extra]
        return torch.cat(columns, dim=2).mT, *prototypes
    given = decoded.class_ids
    best, class_id = decoded.classes.max(dim=2, keepdim=True) if given is None else (decoded.classes, given)
    rows = torch.cat([corners, decoded.to_scores(best), class_id.float(), *decoded.extra], dim=2)
    return rows, *(it.permute(0, 2, 3, 1) for it in prototypes)
