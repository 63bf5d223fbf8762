"""What a detector finds in one frame."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tfexport.runtime import masks, oriented

_FOR_EACH = ("xyxy", "confidence", "class_id", "keypoints", "xywhr", "mask_patches")


@dataclass(frozen=True, eq=False)
class Detections:
    """In the frame's own pixels, best first. What the model's head does not predict is None."""

    xyxy: NDArray[np.float32]  # for an oriented box, the upright one around it; for a classifier, the frame
    confidence: NDArray[np.float32]
    class_id: NDArray[np.int64]
    frame_size: tuple[int, int] = (0, 0)  # height and width
    keypoints: NDArray[np.float32] | None = None  # [found, keypoints, 2 or 3]: x, y and visibility
    xywhr: NDArray[np.float32] | None = None  # centre, size, and clockwise angle in radians
    mask_patches: NDArray[np.object_] | None = None  # for each, a boolean array from its box's corner, rounded up
    probabilities: NDArray[np.float32] | None = None  # a classifier's, for every class

    def __len__(self) -> int:
        return len(self.confidence)

    def __getitem__(self, kept: Any) -> "Detections":
        """Those chosen by a position, a slice, a mask or a list of positions."""
        kept = [kept] if isinstance(kept, int | np.integer) else kept
        return replace(self, **{name: it[kept] for name in _FOR_EACH if (it := getattr(self, name)) is not None})

    def above(self, confidence: float) -> "Detections":
        return self[self.confidence >= confidence]

    @cached_property
    def masks(self) -> NDArray[np.bool_] | None:
        """[found, height, width]. The patches hold the same in far less memory."""
        if self.mask_patches is None:
            return None
        whole = np.zeros((len(self), *self.frame_size), np.bool_)
        for mask, patch, box in zip(whole, self.mask_patches, self.xyxy, strict=True):
            mask[masks.window(box)] = patch
        return whole

    def as_dicts(self, names: Sequence[str]) -> list[dict[str, Any]]:
        """One mapping for each detection, ready for JSON."""
        classes = self.class_id.tolist()
        columns: dict[str, Any] = {"name": [names[it] for it in classes], "class_id": classes}
        columns.update(confidence=_rounded(self.confidence, 5), xyxy=_rounded(self.xyxy, 2))
        if self.keypoints is not None:
            columns["keypoints"] = _rounded(self.keypoints, 3)
        if self.xywhr is not None:
            columns.update(xywhr=_rounded(self.xywhr, 4), corners=_rounded(oriented.corners(self.xywhr), 2))
        if self.mask_patches is not None:
            parts = map(masks.outlines, self.mask_patches, self.xyxy)
            columns["polygons"] = [[outline.tolist() for outline in outlines] for outlines in parts]
        return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]


def _rounded(array: NDArray[np.float32], digits: int) -> Any:
    return array.astype(float).round(digits).tolist()
