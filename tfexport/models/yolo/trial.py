"""One small forward pass, which shows what a network takes and reads, whatever its YAML and attributes say."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from tfexport.core.options import Size
from tfexport.models.code.devices import OnTheCpu
from tfexport.models.code.results import noise, scratch_copy, tensors_in

_SMALL = Size(128, 128)  # a multiple of every stride in use


@dataclass(frozen=True)
class Trial:
    image: Tensor
    result: Any
    strides: tuple[float, ...]  # of the maps that the head is given
    called: frozenset[str]  # the modules that ran
    unread: tuple[str, ...]  # the floating-point parameters and buffers that nothing read
    names_a_gpu: bool

    @property
    def channels(self) -> int:
        return self.image.shape[1]


def try_out(network: Any, size: Size, repair: Callable[[Exception], bool] = lambda _: False) -> Trial | None:
    """None if it never runs. `size` is for layers that take only their own; `repair` says if it mended a failure."""
    for shape, channels in itertools.product(
        dict.fromkeys((_SMALL, size.fitted_to(size, 32))), likely_channels(network)
    ):
        while True:
            try:
                return _run(scratch_copy(network), noise(1, channels, shape.height, shape.width))
            except Exception as error:  # the forward pass may be the user's own code
                if not repair(error):
                    break
    return None


def input_channels(config: Mapping[str, Any]) -> int:
    return int(config.get("channels") or config.get("ch") or 3)


def likely_channels(network: nn.Module) -> list[int]:
    """The YAML's come first, since a stem that splits its input gives its first convolution only some."""
    config = getattr(network, "yaml", None)
    said = input_channels(config if isinstance(config, dict) else {})
    first = next((it for it in network.modules() if isinstance(it, nn.Conv2d)), None)
    taken = first.weight.shape[1] * first.groups if first else said
    return list(dict.fromkeys([said, taken, *([taken // 4] if taken % 4 == 0 else []), 3]))  # Focus stacks four


@torch.no_grad()
def _run(network: Any, image: Tensor) -> Trial:
    called, levels = set[str](), list[Any]()
    for name, module in network.named_modules():
        module.register_forward_pre_hook(lambda *_, name=name: called.add(name))
    network.model[-1].register_forward_pre_hook(lambda _, given: levels.extend(tensors_in(given)))
    weights = dict(itertools.chain(network.named_parameters(), network.named_buffers()))
    with OnTheCpu() as devices, _Reads() as reads:
        result = network(image.clone())
    strides = tuple(image.shape[2] / it.shape[2] for it in levels if it.ndim == 4)
    unread = tuple(name for name, it in weights.items() if it.is_floating_point() and id(it) not in reads.seen)
    return Trial(image, result, strides, frozenset(called), unread, devices.needed)


class _Reads(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.seen: set[int] = set()

    def __torch_function__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        self.seen.update(map(id, tensors_in([args, kwargs])))
        return func(*args, **(kwargs or {}))
