"""What a detector finds in one frame."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from tfexport.core.errors import BadInput
from tfexport.core.images import Image
from tfexport.runtime import drawing, inputs, masks, oriented
from tfexport.runtime.letterbox import checked
from tfexport.runtime.to_supervision import to_supervision

_FOR_EACH = ("xyxy", "confidence", "class_id", "keypoints", "xywhr", "mask_patches")
_OF_ULTRALYTICS = {"boxes": "xyxy, confidence and class_id", "obb": "xywhr", "probs": "probabilities"}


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
    names: Sequence[str] = field(default=(), repr=False)  # of all the model's classes
    channels: int = field(default=3, repr=False)  # of the frames that the model takes
    tile_size: tuple[int, int] | None = field(default=None, repr=False)  # if it was found in tiles

    if not TYPE_CHECKING:

        def __getattr__(self, name):
            """Code for Ultralytics' results asks with `hasattr`, and would take an AttributeError for no boxes."""
            if name in _OF_ULTRALYTICS:
                raise BadInput(
                    f"this is tfexport's result for one frame, not Ultralytics', and has no `{name}`.",
                    f"Read {_OF_ULTRALYTICS[name]}. For supervision, call its to_supervision().",
                )
            return object.__getattribute__(self, name)

    @classmethod
    def joined(cls, parts: Sequence["Detections"]) -> "Detections":
        """All of theirs, in the order given."""
        present = (name for name in _FOR_EACH if getattr(parts[0], name) is not None)
        columns: dict[str, Any] = {name: np.concatenate([getattr(it, name) for it in parts]) for name in present}
        return replace(parts[0], **columns)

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

    def plot(self, frame: Any) -> Image:
        """A BGR copy of the frame that it is for, with all that was found drawn in."""
        pixels = checked(inputs.as_frame(frame, self.channels))
        if pixels.shape[:2] != self.frame_size:
            raise BadInput(
                f"the result is for a frame of {self.frame_size} pixels, and this one has {pixels.shape[:2]}.",
                "Pass the frame that the detector was given.",
            )
        drawing.draw(picture := drawing.as_picture(pixels).copy(), self)
        return picture

    def to_supervision(self) -> Any:
        """As `supervision.Detections`, with `class_name` and any `xyxyxyxy` or `keypoints` in its `data`."""
        return to_supervision(self)

    def as_dicts(self, names: Sequence[str] | None = None) -> list[dict[str, Any]]:
        """One mapping for each detection, ready for JSON."""
        classes, names = self.class_id.tolist(), names or self.names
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
