"""The network with the `native` layout around it, as it is traced."""

import copy
from typing import Any

import torch
from torch import Tensor, nn
from ultralytics.nn.modules import DFL, Conv, Detect
from ultralytics.nn.tasks import DetectionModel

from tfexport.contract import Contract
from tfexport.models.layouts import to_native_output, to_network_input
from tfexport.models.model import Model

_DETECT_METHODS = ("forward", "forward_head", "_inference", "_get_decode_boxes", "decode_bboxes")


class NativeDetect(nn.Module):
    """Detect's convolutions, decoded straight to corners, best score and class."""

    centres: Tensor
    steps: Tensor
    bins: Tensor

    def __init__(self, head: Any, contract: Contract) -> None:
        super().__init__()
        self.cv2, self.cv3, self.f, self.i = head.cv2, head.cv3, head.f, head.i
        centres, steps = [], []
        for stride, (rows, columns) in zip(contract.strides, contract.grids, strict=True):
            cells = torch.cartesian_prod(torch.arange(rows), torch.arange(columns)).flip(1)
            centres.append(((cells + 0.5) * stride).repeat(1, 2))
            steps.append(torch.tensor([-1.0, -1.0, 1.0, 1.0]).expand(len(cells), 4) * stride)
        self.register_buffer("centres", torch.cat(centres))
        self.register_buffer("steps", torch.cat(steps))
        self.register_buffer("bins", head.dfl.conv.weight.flatten() if head.reg_max > 1 else torch.empty(0))

    def forward(self, levels: list[Tensor]) -> Tensor:
        return self.decode(*map(by_anchor, self.branches(levels)))

    def branches(self, levels: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        """Each level's box and class logits, as [B, channels, rows, columns]."""
        boxes, classes = ([branch(x) for branch, x in zip(it, levels, strict=True)] for it in (self.cv2, self.cv3))
        return boxes, classes

    def decode(self, sides: Tensor, logits: Tensor) -> Tensor:
        if len(self.bins):
            sides = (sides.unflatten(2, (4, -1)).softmax(dim=3) * self.bins).sum(dim=3)
        # Sigmoid keeps order, so only the best logit needs one.
        logit, class_id = logits.max(dim=2, keepdim=True)
        return torch.cat([self.centres + sides * self.steps, logit.sigmoid(), class_id.float()], dim=2)


def by_anchor(levels: list[Tensor]) -> Tensor:
    """[B, anchors, channels] over all levels."""
    return torch.cat([level.permute(0, 2, 3, 1).flatten(1, 2) for level in levels], dim=1)


class NativeNetwork(nn.Module):
    """A copy of the network with BatchNorm folded. The model itself stays as it is, to be the reference."""

    def __init__(self, model: Model, contract: Contract) -> None:
        super().__init__()
        self.network = copy.deepcopy(model.network).fuse(verbose=False)
        self._scales = _fold_input_scaling(self.network)
        self._decodes = is_stock(model.head)
        if self._decodes:
            self.network.model[-1] = NativeDetect(self.network.model[-1], contract)

    def forward(self, images: Tensor) -> Tensor:
        result = self.network(images.float().permute(0, 3, 1, 2) if self._scales else to_network_input(images))
        return result if self._decodes else to_native_output(result)


def _fold_input_scaling(network: Any) -> bool:
    """Let a plain first convolution take BGR from 0 to 255. Zero padding is zero at either scale."""
    first = network.model[0]
    if type(network) is not DetectionModel or type(first) is not Conv or first.conv.groups != 1:
        return False
    weight = first.conv.weight
    first.conv.weight = nn.Parameter((weight.flip(1) if weight.shape[1] == 3 else weight) / 255, False)
    return True


def is_stock(head: Any) -> bool:
    """Whether the head computes what Detect does. Any other is traced with its own decoding."""
    same = all(getattr(type(head), method, None) is getattr(Detect, method) for method in _DETECT_METHODS)
    return same and type(head.dfl) in (DFL, nn.Identity)
