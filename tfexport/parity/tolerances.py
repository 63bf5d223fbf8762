"""How far a result may be from PyTorch's. docs/parity.md gives the reason for each figure."""

import math
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from tfexport.artifact.contract import Head
from tfexport.artifact.quantization import Quantization
from tfexport.core.options import DEFAULT_MAX_LOSS, EIGHT_BITS, Precision

LEAST_SIGNAL = 0.01
SCORE_RATIO = (0.95, 1.05)
ENOUGH_BOXES = 300  # with fewer, one box can move agreement or mAP by whole points
CONFIDENCE = 0.999  # of the intervals that a gate allows


class Allowance(NamedTuple):
    """For a median over boxes: what rounding does to all of them alike, and what it may do to one.

    Most boxes hardly move and a few move far. A median soon sheds those few, so their part falls with the count itself.
    """

    bias: float
    noise: float

    def at(self, boxes: float) -> float:
        return self.bias + self.noise / boxes


@dataclass(frozen=True)
class Tolerance:
    # Of raw outputs:
    box_cells: float
    logit: float
    score: float
    other_class: float
    point_cells: float  # keypoints and corners, which like masks are compared at the best anchors alone
    visibility: float
    mask: float
    # Of confident boxes:
    box_logits: float  # a box whose score falls by more is missed
    lost_boxes: float  # the share that may be
    class_logits: Allowance
    scatter: Allowance
    iou_lost: Allowance
    least_boxes: int  # for a class to be judged
    score_noise: float  # the logarithm of the factor by which rounding may change one box's score
    loss: float  # in points of agreement
    box_spread: float  # the standard deviation of one box's loss
    map_loss: float
    unmatched: float = 1  # the share of the best queries that only one side's top-k may pick

    def score_ratio(self, boxes: float) -> tuple[float, float]:
        """The median of a few boxes is noisy, so its band is wider."""
        factor = math.exp(self.score_noise / boxes)
        return min(SCORE_RATIO[0], round(1 / factor, 2)), max(SCORE_RATIO[1], round(factor, 2))

    def for_one_image(self) -> "Tolerance":
        """A flat area rounds alike all over, and one image may be little else. Two already average that out."""
        averaged = ("box_cells", "logit", "mask", "point_cells", "visibility")
        return replace(self, **{name: 2 * getattr(self, name) for name in averaged})

    def most_lost(self, boxes: int) -> int:
        """That share, and what chance adds to it."""
        expected = self.lost_boxes * boxes
        return math.floor(expected + 3 * math.sqrt(expected) + 1) if expected else 0


_FP32 = Tolerance(
    box_cells=0.005, logit=0.002, score=0.005, other_class=0.01, point_cells=0.005, visibility=0.002, mask=0.002,
    box_logits=0.1, lost_boxes=0, class_logits=Allowance(0.01, 0.02), iou_lost=Allowance(0.001, 0.002), least_boxes=1,
    scatter=Allowance(0.01, 0.02), score_noise=0, loss=0.5, box_spread=15, map_loss=0.5,
)  # fmt: skip
_FP16 = Tolerance(
    box_cells=0.15, logit=0.05, score=0.25, other_class=0.05, point_cells=0.15, visibility=0.03, mask=0.05,
    box_logits=1, lost_boxes=2e-4, class_logits=Allowance(0.15, 0.85), iou_lost=Allowance(0.01, 0.05), least_boxes=1,
    scatter=Allowance(0.1, 0.9), score_noise=0.3, loss=3, box_spread=15, map_loss=2,
)  # fmt: skip
_EIGHT_BITS = Tolerance(
    box_cells=6, logit=1, score=1, other_class=0.5, point_cells=1, visibility=0.15, mask=0.25,
    box_logits=3, lost_boxes=0.02, class_logits=Allowance(0.45, 3), iou_lost=Allowance(0.05, 0.45), least_boxes=5,
    scatter=Allowance(0.27, 3), score_noise=1.5, loss=DEFAULT_MAX_LOSS, box_spread=20, map_loss=4,
)  # fmt: skip


# Queries compete for an object, so rounding can hand one to another, or change which a top-k picks.
_OF_QUERIES: dict[Precision, dict[str, Any]] = {
    "fp32": {"unmatched": 0.02},
    "fp16": {"logit": 0.1, "score": 0.6, "other_class": 0.1, "lost_boxes": 0.005, "unmatched": 0.15},
}


def tolerance(precision: Precision, built: Quantization | None = None, head: Head | None = None) -> Tolerance:
    usual = _for_precision(precision, built)
    return replace(usual, **_OF_QUERIES.get(precision, {})) if head and head.queries and head.nms_free else usual


def _for_precision(precision: Precision, built: Quantization | None) -> Tolerance:
    """In eight bits, a large budget buys more noise everywhere. So does a model that its build measured as noisy."""
    if precision not in EIGHT_BITS:
        return _FP32 if precision == "fp32" else _FP16
    usual = _EIGHT_BITS
    if built is None:
        return usual
    more = max(built.max_loss / usual.loss, 1)
    root = math.sqrt(more)  # a loss counts boxes past a threshold, so it grows faster than their errors
    scatter, iou_lost = (built.loss.score_scatter, built.loss.overlap_lost) if built.loss else (0, 0)
    return replace(
        usual,
        loss=built.max_loss,
        map_loss=usual.map_loss * more,
        lost_boxes=usual.lost_boxes * more,
        class_logits=Allowance(max(root * usual.class_logits.bias, 3 * scatter), root * usual.class_logits.noise),
        scatter=Allowance(max(root * usual.scatter.bias, 2 * scatter), root * usual.scatter.noise),
        iou_lost=Allowance(max(more * usual.iou_lost.bias, 2 * iou_lost), root * usual.iou_lost.noise),
    )
