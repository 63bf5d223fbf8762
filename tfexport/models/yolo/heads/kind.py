"""What each kind of head supplies."""

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from tfexport.artifact.contract import Contract, Head, Preprocessing
from tfexport.core.options import Size
from tfexport.models.layouts import Decoded
from tfexport.models.yolo import releases

Branch = Callable[[str, list[Tensor]], list[Tensor]]  # a part of the head, by Detect's name for it, on each level


class HeadKind(ABC):
    decoder_class: "type[Decoder] | None" = None

    @abstractmethod
    def fits(self, head: Any) -> bool:
        """By its parts: every fork has its own classes."""

    @abstractmethod
    def describe(self, head: Any) -> Head: ...

    @abstractmethod
    def read(self, head: Any, result: Any) -> Decoded:
        """What the network returns with its own head. This is the reference."""

    def decoder(self, head: Any, contract: Contract, tapped: bool = False) -> "Decoder | None":
        """A module to trace in the head's place, for a leaner graph. It is used only if it gives the same results."""
        return self.decoder_class(head, contract, tapped) if self.decoder_class else None

    def preprocessing(self, head: Head, size: Size) -> Preprocessing:
        return Preprocessing.usual(head, size)

    def follow_weights(self, head: Any) -> None:  # noqa: B027 - a kind may keep no counts
        """Set a stock head's counts, such as `nc`, to what its convolutions give."""

    def follow_result(self, head: Any, result: Any, height: int) -> None:
        """Note on the head what only its result for an image of this height shows."""
        if (prototypes := self.read(head, result).prototypes) is not None:
            vars(head)["mask_stride"] = height // prototypes.shape[2]

    @staticmethod
    def extended(plain: Head, name: str, count: int, **changes: Any) -> Head:
        """The description of a head that adds channels to a plain one's."""
        return Head(**{**dict(plain), "channels": (*plain.channels, (name, count)), "extra": count, **changes})

    def follow_strides(self, head: Any, strides: Sequence[float]) -> None:
        """Set a stock head's strides to those of the maps that it is given."""
        if len(getattr(head, "stride", ())) == len(strides) and all(it.is_integer() for it in strides):
            head.stride = torch.tensor(strides)


class Decoder(nn.Module, ABC):
    """A head's layers under their own names, decoded anchor by anchor with no transposes.

    A head that does more before its branches, as ASFF and DyHead do, is `tapped`: it runs as it is, and only what its
    branches give is used. Its own decoding then feeds nothing, and leaves the graph.
    """

    def __init__(self, head: Any, contract: Contract, tapped: bool) -> None:
        super().__init__()
        for name, child in head.named_children():
            self.add_module(name, child)
        self.f, self.i, self.described, self._tapped = head.f, head.i, contract.head, tapped
        vars(self)["head"] = head  # not as a child, or its layers would have two names

    @abstractmethod
    def decoded(self, branch: Branch, levels: list[Tensor]) -> Decoded: ...

    def forward(self, levels: list[Tensor]) -> Decoded:
        if not self._tapped:
            return self.decoded(self.branch, levels)
        seen = _outputs_of_parts(self.head, levels)
        return self.decoded(lambda name, _: seen[releases.part_name(self.head, name)], levels)

    def branch(self, name: str, levels: list[Any]) -> list[Tensor]:
        part = getattr(self, releases.part_name(self.head, name))
        modules = part if isinstance(part, nn.ModuleList) else [part] * len(levels)
        return [module(x) for module, x in zip(modules, levels, strict=True)]


def _outputs_of_parts(head: Any, levels: list[Tensor]) -> dict[str, list[Tensor]]:
    seen: dict[str, list[Tensor]] = {}
    with contextlib.ExitStack() as hooks:
        for name, part in head.named_children():
            found = seen[name] = []
            for module in dict.fromkeys(part) if isinstance(part, nn.ModuleList) else [part]:
                hooks.enter_context(module.register_forward_hook(lambda *call, to=found: to.append(call[2])))
        head.forward(list(levels))
    return seen


def by_anchor(levels: Iterable[Tensor]) -> Tensor:
    """[B, cells, channels] over all levels."""
    return torch.cat([level.permute(0, 2, 3, 1).flatten(1, 2) for level in levels], dim=1)


def cells(rows: int, columns: int) -> Tensor:
    """The x and y of each cell, row by row."""
    return torch.cartesian_prod(torch.arange(rows), torch.arange(columns)).flip(1)


def input_channels(branches: Any, levels: int) -> tuple[int, ...]:
    """Empty unless each level has a branch that begins with a convolution."""
    each: Any = branches if isinstance(branches, nn.ModuleList) and len(branches) == levels else []
    firsts = [next((it for it in branch.modules() if isinstance(it, nn.Conv2d)), None) for branch in each]
    return tuple(it.weight.shape[1] * it.groups for it in firsts if it) if all(firsts) else ()


def output_channels(head: Any, name: str) -> int | None:
    """Of a head's branch or, if fusing removed that, of its one-to-one branch. None unless it ends in a plain layer."""
    branches = getattr(head, name, None) or getattr(head, f"one2one_{name}", None)
    first = branches[0] if isinstance(branches, nn.ModuleList) else None
    last = first[-1] if isinstance(first, nn.Sequential) else first
    return len(last.weight) if type(last) is nn.Conv2d else None
