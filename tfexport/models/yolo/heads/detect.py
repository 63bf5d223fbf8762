"""The anchor-free head of YOLOv8, 9, 11 and 12, and with its one-to-one branch the NMS-free head of v10 and 26."""

from typing import Any

import torch
from torch import Tensor

from tfexport.artifact.contract import Contract, Head
from tfexport.models.layouts import Decoded, to_corners
from tfexport.models.yolo import releases
from tfexport.models.yolo.heads.kind import Branch, Decoder, HeadKind, by_anchor, cells, input_channels, output_channels


class BoxDecoder(Decoder):
    centres: Tensor
    strides: Tensor
    bins: Tensor

    def __init__(self, head: Any, contract: Contract, tapped: bool) -> None:
        super().__init__(head, contract, tapped)
        levels, dfl = contract.levels, getattr(head, releases.part_name(head, "dfl"))
        self.register_buffer("centres", torch.cat([(cells(it.rows, it.columns) + 0.5) * it.stride for it in levels]))
        self.register_buffer("strides", torch.cat([torch.ones(it.rows * it.columns, 1) * it.stride for it in levels]))
        self.register_buffer("bins", dfl.conv.weight.detach().flatten() if head.reg_max > 1 else torch.empty(0))

    def decoded(self, branch: Branch, levels: list[Tensor]) -> Decoded:
        return self.decode(by_anchor(branch("cv2", levels)), by_anchor(branch("cv3", levels)))

    def decode(self, sides: Tensor, logits: Tensor) -> Decoded:
        if len(self.bins):
            sides = (sides.unflatten(2, (4, -1)).softmax(dim=3) * self.bins).sum(dim=3)
        steps = torch.tensor([-1.0, -1.0, 1.0, 1.0]) * self.strides
        return Decoded(logits, self.centres.repeat(1, 2) + sides * steps, torch.sigmoid)


class AnchorFree(HeadKind):
    decoder_class = BoxDecoder

    def fits(self, head: Any) -> bool:
        return hasattr(head, "nc") and hasattr(head, "stride")

    def describe(self, head: Any) -> Head:
        strides = tuple(map(int, head.stride))
        return Head(
            kind=type(head).__name__,
            strides=strides,
            features=input_channels(getattr(head, releases.part_name(head, "cv2"), None), len(strides)),
            channels=(("box", 4 * getattr(head, "reg_max", 1)), ("class", head.nc)),
            nms_free=getattr(head, "nms_free", False),
        )

    def follow_weights(self, head: Any) -> None:
        head.nc = output_channels(head, "cv3") or head.nc

    def read(self, head: Any, result: Any) -> Decoded:
        rows, are_corners = releases.decoded_rows(head, result)
        rows = rows.float().mT
        boxes, extra = rows[..., :4], rows[..., 4 + head.nc :]
        corners = boxes if are_corners else to_corners(boxes[..., :2], boxes[..., 2:])
        return Decoded(rows[..., 4 : 4 + head.nc], corners, extra=(extra,) if extra.shape[2] else ())
