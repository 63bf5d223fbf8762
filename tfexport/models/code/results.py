"""Running a network on the side, and comparing what it gives."""

import copy
from collections.abc import Iterable, Mapping
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from tfexport.core.errors import BadInput, summary

M = TypeVar("M", bound=nn.Module)

_ROUNDING = 1e-3  # of a tensor's spread; FP32 in another order stays a hundred times below it


def noise(*shape: int) -> Tensor:
    return torch.rand(shape, generator=torch.Generator().manual_seed(0))


def scratch_copy(network: M) -> M:
    """With the same weights, to be run once: layers may cache what they see."""
    return copy.deepcopy(network, {id(it): it for it in network.parameters()})


def own_copy(network: M) -> M:
    """Of a caller's network, which stays as it is: in FP32 and eval mode, on the CPU."""
    try:
        return copy.deepcopy(network).to("cpu", torch.float32).eval()
    except Exception as error:  # whatever its attributes hold
        raise BadInput(
            f"the {type(network).__name__} cannot be copied: {summary(error)}", "Remove that attribute from it."
        ) from error


def same(expected: Any, found: Any) -> bool:
    """Whether two results hold the same tensors, but for rounding."""
    ours, theirs = ([it.float() for it in tensors_in([result])] for result in (expected, found))
    return [it.shape for it in ours] == [it.shape for it in theirs] and all(
        (a - b).norm() <= _ROUNDING * ((a - a.mean()).norm() + 1e-2 * a.norm())
        for a, b in zip(ours, theirs, strict=True)
    )


def tensors_in(values: Iterable[Any]) -> Iterable[Tensor]:
    for value in values:
        if isinstance(value, Tensor):
            yield value
        elif isinstance(value, list | tuple | Mapping):
            yield from tensors_in(value.values() if isinstance(value, Mapping) else value)
