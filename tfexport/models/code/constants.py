"""Numbers that a forward pass reads out of its weights, as in `if self.warm_up > 0`, which tracing cannot see.

A real run records them, and the trace is given them in the same order. One that depends on the image is never recorded,
since another image might take the other branch. A guard against NaN is the exception: the check does its job.
"""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from tfexport.models.code.results import tensors_in

_READS = frozenset(
    getattr(Tensor, it)
    for it in ("__array__", "__bool__", "__float__", "__index__", "__int__", "item", "numpy", "tolist")
)
_GUARDS = frozenset(getattr(home, it) for home in (torch, Tensor) for it in ("isfinite", "isinf", "isnan"))
_SUMMARIES = frozenset(getattr(home, it) for home in (torch, Tensor) for it in ("all", "any", "sum"))
_FROM_THE_IMAGE = object()


@torch.no_grad()
def record(module: nn.Module, images: Tensor) -> list[Any]:
    """Empty if any depends on the image."""
    with _Recording(images) as recording:
        module(images)
    return [] if any(it is _FROM_THE_IMAGE for it in recording.numbers) else recording.numbers


@contextlib.contextmanager
def replayed(module: nn.Module, numbers: list[Any]) -> Iterator[None]:
    forward = module.forward

    @functools.wraps(forward)
    def replaying(images: Tensor) -> Any:
        with _Replaying(numbers):
            return forward(images)

    vars(module)["forward"] = replaying
    try:
        yield
    finally:
        del vars(module)["forward"]


class _Recording(TorchFunctionMode):
    def __init__(self, images: Tensor) -> None:
        super().__init__()
        self.numbers: list[Any] = []
        self._varying: Any = WeakIdKeyDictionary({images: None})  # each with the function that made it

    def __torch_function__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        tensors = tensors_in([args, kwargs])
        varying = [it for tensor in tensors for it in (tensor, tensor._base) if it is not None and it in self._varying]
        if func in _READS:
            self.numbers.append(_FROM_THE_IMAGE if varying else result)
        elif varying and not (func in _SUMMARIES and self._varying[varying[0]] in _GUARDS):
            for made in tensors_in(args[:1] if result is None else [result]):  # as after `table[0] = x`
                self._varying.update({it: func for it in (made, made._base) if it is not None})
        return result


class _Replaying(TorchFunctionMode):
    def __init__(self, numbers: list[Any]) -> None:
        super().__init__()
        self._numbers = iter(numbers)

    def __torch_function__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        return next(self._numbers) if func in _READS else func(*args, **(kwargs or {}))
