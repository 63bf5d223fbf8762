"""How final boxes differ from the reference's."""

from array import array

import numpy as np
from numpy.typing import NDArray

from tfexport.runtime.detections import Detections

CONFIDENT = 0.25
_FOUND_IOU = 0.5
_STILL_IOU = 0.9
_TIE = 1e-3


def iou_matrix(a: NDArray[np.float32], b: NDArray[np.float32]) -> NDArray[np.float32]:
    # Half a pixel of margin gives boxes that were clipped to nothing an overlap with their twins.
    margin = np.array([-0.5, -0.5, 0.5, 0.5], np.float32)
    first, second = (a + margin)[:, None], (b + margin)[None]
    sides = np.minimum(first[..., 2:], second[..., 2:]) - np.maximum(first[..., :2], second[..., :2])
    shared = sides.clip(0).prod(axis=2)
    areas = [np.abs(it[..., 2:] - it[..., :2]).prod(axis=2) for it in (first, second)]
    overlap: NDArray[np.float32] = shared / np.maximum(areas[0] + areas[1] - shared, 1e-6)
    return np.nan_to_num(overlap)


class BoxErrors:
    """Running counts. A confident box is sought among all of the other side's, so 0.251 against 0.249 is no miss."""

    def __init__(self) -> None:
        self.boxes = self.missed = self.extra = self.moved = 0
        self.score_drift = 0.0
        self._ratios = array("f")

    def add(self, reference: Detections, candidate: Detections) -> float:
        """Count one image, and return how bad it is, for ranking."""
        expected, claimed = reference.above(CONFIDENT), candidate.above(CONFIDENT)
        overlap, partner = _best_match(expected, candidate)
        found = overlap >= _FOUND_IOU
        missed, extra = int((~found).sum()), int((_best_match(claimed, reference)[0] < _FOUND_IOU).sum())
        self.boxes += len(expected)
        self.missed += missed
        self.extra += extra
        self.moved += int((found & (overlap < _STILL_IOU)).sum())
        scores, theirs = expected.confidence[found], candidate.confidence[partner[found]]
        self._ratios.extend(theirs / scores)
        drift = float(np.abs(theirs - scores).max(initial=0))
        self.score_drift = max(self.score_drift, drift)
        return missed + extra + float((1 - overlap[found]).sum()) + drift

    @property
    def score_ratio(self) -> float | None:
        return float(np.median(self._ratios)) if self._ratios else None


def _best_match(these: Detections, among: Detections) -> tuple[NDArray[np.float32], NDArray[np.intp]]:
    if not len(among):
        return np.zeros(len(these), np.float32), np.zeros(len(these), np.intp)
    overlap = iou_matrix(these.xyxy, among.xyxy) * (these.class_id[:, None] == among.class_id)
    best = overlap.max(axis=1)
    # Boxes that were clipped to the same rectangle tie, and only their scores tell them apart.
    gap = np.abs(these.confidence[:, None] - among.confidence)
    return best, np.where(overlap >= best[:, None] - _TIE, gap, np.inf).argmin(axis=1)
