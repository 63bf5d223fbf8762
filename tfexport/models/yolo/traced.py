"""The network with its layout around it, as it is traced. Each shortcut is first held to the network's own results."""

import contextlib
import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from tfexport.artifact.contract import Contract
from tfexport.models.code.results import noise, same, scratch_copy
from tfexport.models.layouts import from_layout, in_colour_order, to_outputs, to_planes
from tfexport.models.operators import InPlainOperators
from tfexport.models.yolo import releases
from tfexport.models.yolo.heads.kind import HeadKind


class ExportedNetwork(nn.Module):
    def __init__(self, deployed: Any, kind: HeadKind, contract: Contract, image: Tensor | None) -> None:
        """`image` is one that the network is known to run on."""
        super().__init__()
        self._contract, self._kind, deployed = contract, kind, scratch_copy(deployed)
        releases.prepare_to_trace(deployed)
        self.network, self._scales, self._decodes = scratch_copy(deployed), False, False
        if image is None:
            return
        levels: list[Any] = []
        with torch.no_grad():
            expected = self._answer(scratch_copy(deployed), image, levels)
            plain = contract.preprocessing.colour_order == "rgb" and not contract.preprocessing.normalizes
            if contract.tensors.takes_pixels and plain and (folded := _with_input_scaling(deployed)):
                pixels = in_colour_order(image * 255, "bgr", contract)
                if self._holds(lambda: same(expected, self._answer(scratch_copy(folded), pixels, []))):
                    self.network, self._scales = folded, True
            small = contract.model_copy(update={"height": image.shape[2], "width": image.shape[3]})
            for tapped in (False, True):
                if not self._decodes and self._holds(lambda: self._decodes_alike(small, levels, tapped)):  # noqa: B023
                    self.network.model[-1], self._decodes = kind.decoder(self.network.model[-1], contract, tapped), True

    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        images = (to_planes if self._scales else from_layout)(images, self._contract)
        with InPlainOperators():
            result = self.network(images.contiguous())
        decoded = result if self._decodes else self._kind.read(self.network.model[-1], result)
        return to_outputs(decoded, self._contract, self._contract.layout)

    def _answer(self, network: Any, image: Tensor, levels: list[Any]) -> list[Tensor]:
        network.model[-1].register_forward_pre_hook(lambda _, given: levels.extend(_cloned(given)))
        return self._kind.read(network.model[-1], network(image.clone())).tensors()

    def _decodes_alike(self, contract: Contract, given: list[Any], tapped: bool) -> bool:
        """With the head's last layers thrown wide, so that a clamp or a bias of its own shows."""
        head, other = (scratch_copy(self.network.model[-1]) for _ in range(2))
        if (decoder := self._kind.decoder(other, contract, tapped)) is None:
            return False
        for layer in (*head.modules(), *other.modules()):
            if type(layer) is nn.Conv2d and layer.bias is not None:
                layer.register_forward_hook(lambda _, __, result: result + 16 * noise(*result.shape) - 8)
        return same(self._kind.read(head, head(*_cloned(given))).tensors(), decoder(*_cloned(given)).tensors())

    @staticmethod
    def _holds(test: Callable[[], bool]) -> bool:
        with contextlib.suppress(Exception):  # a network of another make-up, which is then traced as it is
            return test()
        return False


def _with_input_scaling(network: Any) -> Any:
    """A copy whose first convolution takes BGR from 0 to 255. Zero padding is zero at either scale."""
    folded = scratch_copy(network)
    first = getattr(folded.model[0], "conv", None)
    if type(folded.model[0]).__name__ != "Conv" or type(first) is not nn.Conv2d or first.groups != 1:
        return None
    first.weight = nn.Parameter((first.weight.flip(1) if first.weight.shape[1] == 3 else first.weight) / 255, False)
    return folded


def _cloned(values: Any) -> Any:
    """Heads write into the list that they are given."""
    return type(values)(map(_cloned, values)) if isinstance(values, list | tuple) else copy.deepcopy(values)
