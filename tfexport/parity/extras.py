"""How far masks, keypoints, angles and the graph's own NMS are from what they should be."""

from collections import defaultdict
from collections.abc import Iterator

import numpy as np

from tfexport.artifact.contract import Contract
from tfexport.artifact.manifest import Measure
from tfexport.parity.tensors import NOMINAL_CELL, best_anchors, finite
from tfexport.parity.tolerances import Tolerance
from tfexport.runtime.layouts import Prediction, Rows
from tfexport.runtime.letterbox import in_graph
from tfexport.runtime.nms import PostprocessOptions


class ExtraErrors:
    """Running means over the reference's best anchors, so they need no detections. NaN carries through and fails."""

    def __init__(self, contract: Contract) -> None:
        self._contract, self._images = contract, 0
        self._sums: dict[str, float] = defaultdict(float)
        self._visibility = np.zeros(1)  # each keypoint's, summed over the images
        self._strides = np.full(contract.anchors, NOMINAL_CELL)
        for level in contract.levels:
            self._strides[level.anchors] = level.stride

    def add(self, reference: Prediction, candidate: Prediction) -> None:
        self._images += 1
        head = self._contract.head
        if self._contract.nms:
            self._sums["overflow"] += candidate.selected is None
            self._sums["nms"] += candidate.selected is not None and not self._is_greedy(candidate)
        if not head.extra:
            return
        best = best_anchors(finite(reference.candidates))
        ours, theirs = (it.candidates[best] for it in (reference, candidate))
        error = np.abs(theirs[:, 6:] - ours[:, 6:])
        if head.keypoints:
            points = error.reshape(len(best), *head.keypoints)
            self._add_distance(points[..., :2].max(axis=2) / self._strides[best, None])
            self._visibility = self._visibility + points[..., 2:].mean(axis=0)
        elif head.task == "obb":  # as far as the turn moves a corner
            self._add_distance(error[:, 0] * np.hypot(*(ours[:, 2:4] - ours[:, :2]).T) / 2 / self._strides[best])
        elif reference.prototypes is not None and candidate.prototypes is not None:
            expected = reference.prototypes.reshape(-1, head.extra) @ ours[:, 6:].T
            found = candidate.prototypes.reshape(-1, head.extra) @ theirs[:, 6:].T
            self._sums["mask"] += float(np.linalg.norm(found - expected) / (np.linalg.norm(expected) + 1e-20))

    def _add_distance(self, cells: np.ndarray) -> None:
        self._sums["distance"] += float(np.quantile(cells, 0.95))

    def _is_greedy(self, prediction: Prediction) -> bool:
        contract, nms, selected = self._contract, self._contract.nms, prediction.selected
        assert nms and selected is not None
        expected = PostprocessOptions(nms.conf, nms.iou, nms.max_det, nms.agnostic)(
            prediction.candidates, contract.head
        )
        if transform := in_graph(contract):
            expected[:, :4] = transform.to_frame(expected[:, :4])
        if len(expected) != len(selected):
            return False
        cut = expected[-1, 4] if len(expected) == nms.max_det else -1  # a tie for the last place may go either way
        first, second = (_sorted(rows[rows[:, 4] > cut]) for rows in (expected, selected))
        return first.shape == second.shape and np.allclose(first, second, rtol=0, atol=0.01)

    def measures(self, limit: Tolerance) -> Iterator[Measure]:
        head, mean = self._contract.head, {name: total / self._images for name, total in self._sums.items()}
        if "distance" in mean:
            name = "keypoint error" if head.keypoints else "angle error"
            yield Measure(name=name, value=mean["distance"], unit="cells", at_most=limit.point_cells)
        if head.keypoints and head.keypoints[1] == 3:
            worst = float(self._visibility.max()) / self._images
            yield Measure(name="visibility error", value=worst, at_most=limit.visibility)
        if "mask" in mean:
            yield Measure(name="mask error", value=100 * mean["mask"], unit="%", at_most=100 * limit.mask)
        if self._contract.nms:
            yield Measure(name="images with other NMS", value=self._sums["nms"], at_most=0)
            yield Measure(name="images past NMS's limits", value=self._sums["overflow"])


def _sorted(rows: Rows) -> Rows:
    """In an order that does not depend on how ties were broken."""
    return rows[np.lexsort(rows.T)]
