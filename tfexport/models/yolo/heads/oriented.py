"""Oriented boxes: the corners of the upright box, then the angle that it is turned by about its centre."""

import math
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from tfexport.artifact.contract import Head
from tfexport.models.layouts import Decoded, to_corners
from tfexport.models.yolo import releases
from tfexport.models.yolo.heads.detect import AnchorFree, BoxDecoder
from tfexport.models.yolo.heads.kind import Branch, by_anchor


class OrientedDecoder(BoxDecoder):
    def decoded(self, branch: Branch, levels: list[Tensor]) -> Decoded:
        upright, angle = super().decoded(branch, levels), by_anchor(branch("cv4", levels))
        if not releases.builds_on(type(self.head), "OBB26"):
            angle = (angle.sigmoid() - 0.25) * math.pi
        assert upright.corners is not None
        first, second = upright.corners[..., :2], upright.corners[..., 2:]
        offset = (first + second) / 2 - self.centres  # along the box's own axes
        x, y, cos, sin = offset[..., :1], offset[..., 1:], angle.cos(), angle.sin()
        centre = self.centres + torch.cat([x * cos - y * sin, x * sin + y * cos], dim=2)
        return replace(upright, corners=to_corners(centre, second - first), extra=(angle,))


class Oriented(AnchorFree):
    decoder_class = OrientedDecoder

    def fits(self, head: Any) -> bool:
        return super().fits(head) and hasattr(head, "ne")

    def describe(self, head: Any) -> Head:
        return self.extended(super().describe(head), "angle", head.ne, task="obb")
