"""Instance masks, computed only inside each box and straight at the frame's resolution."""

import math
from collections.abc import Iterable

import cv2
import numpy as np
from numpy.typing import NDArray

from tfexport.runtime.letterbox import FrameTransform

Patch = NDArray[np.bool_]


def window(xyxy: NDArray[np.float32]) -> tuple[slice, slice]:
    """The rows and columns of the frame that a box's patch covers."""
    left, top, right, bottom = map(math.ceil, xyxy.tolist())
    return slice(top, max(bottom, top)), slice(left, max(right, left))


def patch(
    coefficients: NDArray[np.float32],
    prototypes: NDArray[np.float32],
    stride: int,
    xyxy: NDArray[np.float32],
    transform: FrameTransform,
) -> Patch:
    rows, columns = window(xyxy)
    size = columns.stop - columns.start, rows.stop - rows.start
    if not all(size):
        return np.zeros(size[::-1], np.bool_)
    (gain_x, gain_y), (offset_x, offset_y) = transform.gain[:2].tolist(), transform.offset[:2].tolist()
    step_x, start_x, cells_x = _cells_under(columns, gain_x / stride, offset_x / stride)
    step_y, start_y, cells_y = _cells_under(rows, gain_y / stride, offset_y / stride)
    logits = prototypes[cells_y, cells_x] @ coefficients
    to_cells = np.array([[step_x, 0, start_x], [0, step_y, start_y]])
    flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
    return cv2.warpAffine(logits, to_cells, size, flags=flags, borderMode=cv2.BORDER_REPLICATE) > 0


def _cells_under(pixels: slice, step: float, offset: float) -> tuple[float, float, slice]:
    """Cells for each pixel, where the first pixel's centre lies among the cells needed, and those cells."""
    first, last = ((pixel + 0.5) * step + offset - 0.5 for pixel in (pixels.start, pixels.stop - 1))
    start = max(math.floor(first), 0)
    return step, first - start, slice(start, math.floor(last) + 2)


def outlines(mask: Patch, xyxy: NDArray[np.float32]) -> list[NDArray[np.int32]]:
    """Each part's outer boundary as [points, 2] in the frame, the largest first."""
    rows, columns = window(xyxy)
    found = cv2.findContours(
        mask.view(np.uint8), cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE, offset=(columns.start, rows.start)
    )[0]
    return [np.asarray(it[:, 0], np.int32) for it in sorted(found, key=cv2.contourArea, reverse=True)]


def as_polygon(mask: Patch, xyxy: NDArray[np.float32]) -> NDArray[np.int32]:
    """One ring of at least three points: each further part hangs on the first by a seam of no area."""
    parts = outlines(mask, xyxy)
    return np.concatenate([points for part in parts for points in (part, part[:1], parts[0][:1])])


def united(patches: Iterable[Patch], boxes: NDArray[np.float32], around: NDArray[np.float32]) -> Patch:
    """One patch for the box that lies `around` theirs."""
    rows, columns = window(around)
    whole = np.zeros((rows.stop - rows.start, columns.stop - columns.start), np.bool_)
    for part, box in zip(patches, boxes, strict=True):
        top, left = (own.start - outer.start for own, outer in zip(window(box), (rows, columns), strict=True))
        whole[top : top + part.shape[0], left : left + part.shape[1]] |= part
    return whole
