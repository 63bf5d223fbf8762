"""The anchor-based heads of YOLOv5 and v7: box, objectness and classes for each anchor of a cell."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from tfexport.artifact.contract import Head
from tfexport.models.layouts import Decoded, to_corners
from tfexport.models.yolo import releases
from tfexport.models.yolo.heads.kind import Branch, Decoder, HeadKind, by_anchor, cells, input_channels, output_channels


class AnchorDetect(nn.Module):
    """What a checkpoint's `models.yolo.Detect` opens as without that code. Its attributes all come from the file."""

    m: nn.ModuleList
    anchors: Tensor  # [levels, anchors per cell, 2], in cells
    anchor_grid: Tensor  # the same in pixels, which nothing here reads
    stride: Tensor
    nc: int

    def forward(self, levels: list[Tensor]) -> Decoded:
        return _decode(self, [convolution(x) for convolution, x in zip(self.m, levels, strict=True)])


class AnchorDecoder(Decoder):
    def decoded(self, branch: Branch, levels: list[Tensor]) -> Decoded:
        decoded = _decode(self.head, branch("m", levels))
        return replace(decoded, prototypes=branch("proto", levels[:1])[0]) if self.described.mask_stride else decoded


def _decode(head: Any, maps: list[Tensor]) -> Decoded:
    rows = by_anchor(maps).reshape(len(maps[0]), -1, maps[0].shape[1] // head.anchors.shape[1]).float()
    origins, strides, sizes = [], [], []
    for level, stride, anchors in zip(maps, head.stride, head.anchors.float(), strict=True):
        grid = cells(*level.shape[2:]).to(rows.device)
        origins.append((grid - 0.5).repeat_interleave(len(anchors), dim=0) * stride)
        strides.append(torch.ones_like(origins[-1]) * stride)
        sizes.append(anchors.repeat(len(grid), 1) * stride)
    box = rows[..., :5].sigmoid()
    centre = box[..., :2] * (2 * torch.cat(strides)) + torch.cat(origins)
    size = box[..., 2:4] * box[..., 2:4] * (4 * torch.cat(sizes))
    corners, extra = to_corners(centre, size), _extra(head, rows)
    if releases.scores_by_objectness(head):
        return Decoded(box[..., 4:], corners, extra=extra)
    return Decoded(rows[..., 5 : 5 + head.nc], corners, lambda logits: logits.sigmoid() * box[..., 4:], extra)


def _extra(head: Any, rows: Tensor) -> tuple[Tensor, ...]:
    return (rows[..., 5 + head.nc :],) if rows.shape[2] > 5 + head.nc else ()


class AnchorBased(HeadKind):
    decoder_class = AnchorDecoder

    def fits(self, head: Any) -> bool:
        return getattr(getattr(head, "anchors", None), "ndim", 0) == 3 and hasattr(head, "nc")

    def describe(self, head: Any) -> Head:
        strides = tuple(map(int, head.stride))
        plain = Head(
            kind="YOLOv5 Detect" if type(head).__name__ in ("AnchorDetect", "Detect") else type(head).__name__,
            strides=strides,
            features=input_channels(getattr(head, "m", None), len(strides)),
            anchors_per_cell=head.anchors.shape[1],
            channels=(("box", 4), ("objectness", 1), ("class", head.nc)),
        )
        if hasattr(head, "proto"):
            stride = getattr(head, "mask_stride", strides[0] // 2)
            return self.extended(plain, "mask", head.nm, task="segment", mask_stride=stride)
        if points := getattr(head, "nkpt", None):
            return self.extended(plain, "keypoint", 3 * points, task="pose", keypoints=(points, 3))
        return plain

    def follow_weights(self, head: Any) -> None:
        if channels := output_channels(head, "m"):
            head.nc = channels // head.anchors.shape[1] - 5

    def read(self, head: Any, result: Any) -> Decoded:
        if isinstance(result, Decoded):
            return result
        # Their rows go anchor by anchor within a level, and ours cell by cell.
        rows, per_cell = result[0].float(), head.anchors.shape[1]
        counts = [it.shape[1:4].numel() for it in result[-1][: len(head.anchors)]]  # YOLOv7 adds auxiliary maps
        levels = [it.unflatten(1, (per_cell, -1)).transpose(1, 2).flatten(1, 2) for it in rows.split(counts, 1)]
        rows = torch.cat(levels, 1)
        scores = rows[..., 4:5] * (1 if releases.scores_by_objectness(head) else rows[..., 5 : 5 + head.nc])
        prototypes = releases.prototypes(result).float() if hasattr(head, "proto") else None
        return Decoded(
            scores, to_corners(rows[..., :2], rows[..., 2:4]), extra=_extra(head, rows), prototypes=prototypes
        )
