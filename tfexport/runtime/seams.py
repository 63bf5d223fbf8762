"""Merging what was found in a picture's tiles.

Two boxes from different tiles are one object if they agree in the part of the picture that both tiles show. So the
pieces of a cut object join, while a child in front of an adult stays apart.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from tfexport.core.options import NmsOptions
from tfexport.runtime import masks, oriented
from tfexport.runtime.detections import Detections
from tfexport.runtime.tiles import Window

Boxes = NDArray[np.float32]
Indices = NDArray[np.intp]

_SAME = 0.6  # IoU in the shared part
_EDGE = 0.01  # of a tile's side: a box that ends this near an inner edge was cut by it
_UNCONFIRMED = 0.5  # times the score of a cut box that the next tile, which sees more of it, does not find


def merge(parts: Sequence[Detections], windows: Sequence[Window], postprocess: NmsOptions) -> Detections:
    """The last window is the whole picture."""
    if len(parts) == 1:
        return parts[0]
    view = np.repeat(np.arange(len(parts)), [len(it) for it in parts])
    views = np.array(windows, np.float32)
    found = _in_picture(parts, views[view, :2])
    cut = _is_cut(found.xyxy, views[view], views[-1])
    first, second = _neighbours(found, view, views, postprocess.agnostic)
    shared = _intersection(views[view[first]], views[view[second]])
    alike = _iou(_intersection(found.xyxy[first], shared), _intersection(found.xyxy[second], shared))
    if found.xywhr is not None:
        corners = oriented.corners(found.xywhr)
        for pair in (alike > _SAME / 2).nonzero()[0]:
            alike[pair] = _turned_iou(corners[first[pair]], corners[second[pair]], shared[pair])
    order = (-alike).argsort(kind="stable")[: np.count_nonzero(alike > _SAME)]
    groups = _groups(view.tolist(), first[order].tolist(), second[order].tolist())
    merged = _one_for_each(groups, found, cut.tolist(), (view < len(parts) - 1).tolist())
    ranked = (-merged.confidence).argsort(kind="stable")
    return merged[ranked[merged.confidence[ranked] > postprocess.conf]]


def _one_for_each(groups: list[list[int]], found: Detections, cut: list[bool], in_tile: list[bool]) -> Detections:
    """The best score, with the box of the view that shows the object whole and largest."""
    scores = found.confidence.tolist()
    leaders = [max(group, key=lambda it: (not cut[it], in_tile[it], scores[it])) for group in groups]
    merged = found[leaders]
    for place, (group, leader) in enumerate(zip(groups, leaders, strict=True)):
        if len(group) > 1:
            merged.confidence[place] = max(scores[it] for it in group)
            if cut[leader]:
                _join(found[group], merged, place)
        elif cut[leader]:
            merged.confidence[place] *= _UNCONFIRMED
    return merged


def _in_picture(parts: Sequence[Detections], origins: Boxes) -> Detections:
    found = Detections.joined(parts)
    moved = found.xyxy + (offsets := np.tile(origins, 2))
    # A mask starts at its box's corner, rounded up, and float32 may have lost the fraction that decides it.
    lost = np.ceil(moved) < np.ceil(found.xyxy) + offsets
    moved[lost] = np.nextafter(moved[lost], np.float32(np.inf))
    if found.keypoints is not None:
        found.keypoints[..., :2] += origins[:, None]
    if found.xywhr is not None:
        found.xywhr[:, :2] += origins
    return replace(found, xyxy=moved, frame_size=parts[-1].frame_size, tile_size=parts[0].frame_size)


def _is_cut(boxes: Boxes, tiles: Boxes, picture: Boxes) -> Any:
    near = np.abs(boxes - tiles) <= _EDGE * np.tile(tiles[:, 2:] - tiles[:, :2], 2)
    return (near & (tiles != picture)).any(axis=1)


def _neighbours(found: Detections, view: Indices, views: Boxes, agnostic: bool) -> tuple[Indices, Indices]:
    """The pairs of boxes of one class that touch, from different views."""
    boxes, classes = found.xyxy, found.class_id * (not agnostic)
    starts, pairs = np.searchsorted(view, np.arange(len(views) + 1)), [np.empty((2, 0), np.intp)]
    for index in np.unique(view[view < len(views) - 1]):
        own = slice(starts[index], starts[index + 1])
        later = index + 1 + _touch(views[index], views[index + 1 :]).nonzero()[0]
        others = np.concatenate([np.arange(starts[it], starts[it + 1]) for it in later])
        others = others[_touch(views[index], boxes[others])]
        ours, theirs = ((classes[own, None] == classes[others]) & _touch(boxes[own, None], boxes[others])).nonzero()
        pairs.append(np.array([ours + own.start, others[theirs]]))
    first, second = np.hstack(pairs)
    return first, second


def _groups(view: list[int], first: list[int], second: list[int]) -> list[list[int]]:
    """Joins the pairs in order. Two boxes of one view are two objects."""
    group_of = [{it: index} for index, it in enumerate(view)]  # each group's box in each of its views
    for one, other in zip(first, second, strict=True):
        small, large = sorted((group_of[one], group_of[other]), key=len)
        if large.keys().isdisjoint(small.keys()):
            large.update(small)
            for index in small.values():
                group_of[index] = large
    return [list(it.values()) for it in {id(it): it for it in group_of}.values()]


def _join(pieces: Detections, merged: Detections, place: int) -> None:
    """No view shows this object whole."""
    box = merged.xyxy[place]
    box[:2], box[2:] = pieces.xyxy[:, :2].min(axis=0), pieces.xyxy[:, 2:].max(axis=0)
    if pieces.mask_patches is not None and merged.mask_patches is not None:
        merged.mask_patches[place] = masks.united(pieces.mask_patches, pieces.xyxy, box)
    if pieces.xywhr is not None and merged.xywhr is not None:
        centre, sides, degrees = cv2.minAreaRect(oriented.corners(pieces.xywhr).reshape(-1, 2))
        merged.xywhr[place] = *centre, *sides, np.radians(degrees)
    if pieces.keypoints is not None and merged.keypoints is not None and pieces.keypoints.shape[2] == 3:
        clearest = pieces.keypoints[..., 2].argmax(axis=0)
        merged.keypoints[place] = pieces.keypoints[clearest, np.arange(len(clearest))]


def _touch(a: Boxes, b: Boxes) -> Any:
    return (a[..., 0] <= b[..., 2]) & (b[..., 0] <= a[..., 2]) & (a[..., 1] <= b[..., 3]) & (b[..., 1] <= a[..., 3])


def _intersection(a: Boxes, b: Boxes) -> Boxes:
    return np.hstack([np.maximum(a[:, :2], b[:, :2]), np.minimum(a[:, 2:], b[:, 2:])])


def _iou(a: Boxes, b: Boxes) -> Any:
    one, other, both = ((it[:, 2:] - it[:, :2]).clip(0).prod(axis=1) for it in (a, b, _intersection(a, b)))
    return both / np.maximum(one + other - both, 1e-6)


def _turned_iou(a: Any, b: Any, shared: Boxes) -> float:
    """The upright boxes of ships that lie side by side overlap, though the ships do not."""
    part = shared[[0, 1, 2, 1, 2, 3, 0, 3]].reshape(4, 2)
    (one, a), (other, b) = cv2.intersectConvexConvex(a, part), cv2.intersectConvexConvex(b, part)
    both = cv2.intersectConvexConvex(a, b)[0] if one > 0 and other > 0 else 0
    return both / max(one + other - both, 1e-6)
