"""From every anchor's best guess to final boxes: a threshold, then greedy non-maximum suppression."""

from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Integral, Real

import cv2
import numpy as np
from numpy.typing import NDArray

from tfexport.errors import BadInput
from tfexport.runtime.detections import Detections
from tfexport.runtime.letterbox import Placement

_CLASS_SPACING = 1e6  # pixels; boxes of different classes are moved this far apart so that they never meet


@dataclass(frozen=True)
class Selection:
    """Which boxes to keep. The defaults are Ultralytics'."""

    conf: float = 0.25
    iou: float = 0.7
    classes: Sequence[int] | None = None
    max_det: int = 300
    agnostic: bool = False

    def __post_init__(self) -> None:
        for name, value in (("conf", self.conf), ("iou", self.iou)):
            if not (isinstance(value, float | Real) and 0 <= value <= 1):
                raise BadInput(f"{name} is {value!r}.", "Use a number from 0 to 1.")
        if not (isinstance(self.max_det, int | Integral) and self.max_det >= 1):
            raise BadInput(f"max_det is {self.max_det!r}.", "Use a whole number from 1 up.")

    def __call__(self, output: NDArray[np.float32], placement: Placement) -> Detections:
        """Select from one image's [anchors, 6] output. The result shares no memory with it."""
        rows = output[(output[:, 4] > self.conf).nonzero()[0]]
        if self.classes is not None:
            rows = rows[np.isin(rows[:, 5], self.classes)]
        if len(rows) > 1:
            rows = self._suppress(rows[(-rows[:, 4]).argsort(kind="stable")])
        return Detections(placement.to_frame(rows[:, :4]), rows[:, 4].copy(), rows[:, 5].astype(np.int64))

    def _suppress(self, ranked: NDArray[np.float32]) -> NDArray[np.float32]:
        # Only better boxes decide a box's fate, so once a prefix yields max_det the rest cannot matter.
        count = 2 * self.max_det
        while True:
            best = ranked[:count]
            xywh = best[:, :4].astype(np.float64)
            xywh[:, 2:] -= xywh[:, :2]
            if not self.agnostic:
                xywh[:, 0] += best[:, 5].astype(np.float64) * _CLASS_SPACING
            kept = cv2.dnn.NMSBoxes(xywh, best[:, 4], 0.0, self.iou)  # type: ignore[arg-type]
            if len(kept) >= self.max_det or count >= len(ranked):
                return best[kept[: self.max_det]]
            count *= 2
