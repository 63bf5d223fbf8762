"""What each kind of head supplies."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from ultralytics.nn.modules import Detect

from tfexport.contract import Contract, Head


@dataclass(frozen=True)
class Decoded:
    """A head's predictions, before they are put into a layout."""

    classes: Tensor  # [B, anchors, classes], or a classifier's [B, classes]
    corners: Tensor | None = None  # [B, anchors, 4], in the network's pixels
    # From `classes` to scores. It keeps order, so a layout that wants only the best class applies it to that one.
    to_scores: Callable[[Tensor], Tensor] = lambda scores: scores
    extra: tuple[Tensor, ...] = ()  # each [B, anchors, columns]
    prototypes: Tensor | None = None  # [B, masks, rows, columns]


class HeadKind(ABC):
    modules: tuple[type, ...]  # the classes of this kind

    @abstractmethod
    def describe(self, head: Any) -> Head: ...

    @abstractmethod
    def read(self, head: Any, result: Any) -> Decoded:
        """What the network returns with its own head. This is the reference."""

    def decoder(self, head: Any, contract: Contract) -> nn.Module | None:
        """A module to trace in the head's place, if one makes a leaner graph. It returns a `Decoded`."""
        return None


def stock_class(module: type) -> type | None:
    return next((kind for kind in module.__mro__ if kind.__module__ == Detect.__module__), None)


def by_anchor(levels: Iterable[Tensor]) -> Tensor:
    """[B, cells, channels] over all levels."""
    return torch.cat([level.permute(0, 2, 3, 1).flatten(1, 2) for level in levels], dim=1)


def cells(rows: int, columns: int) -> Tensor:
    """The x and y of each cell, row by row."""
    return torch.cartesian_prod(torch.arange(rows), torch.arange(columns)).flip(1)


def to_corners(centre: Tensor, size: Tensor) -> Tensor:
    return torch.cat([centre - size / 2, centre + size / 2], dim=-1)


def input_channels(branches: Iterable[nn.Module]) -> tuple[int, ...]:
    return tuple(next(it for it in branch.modules() if isinstance(it, nn.Conv2d)).in_channels for branch in branches)
