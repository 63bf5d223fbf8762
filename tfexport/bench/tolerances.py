"""How far a result may be from PyTorch's. docs/parity.md and docs/int8.md give the reason for each figure."""

import math
from dataclasses import dataclass

from tfexport.options import Precision

LEAST_SIGNAL = 0.01
SCORE_RATIO = (0.95, 1.05)
ENOUGH_BOXES = 300  # with fewer, one box can move agreement or mAP by whole points


@dataclass(frozen=True)
class Tolerance:
    box_cells: float
    logit: float
    score: float
    other_class: float
    lost_boxes: float  # a share of the reference's boxes; one is always allowed, for a tie between classes
    agreement: float
    map_loss: float
    point_cells: float  # keypoints and corners, which like masks are compared at the best anchors alone
    mask: float
    score_noise: float = 0  # how far rounding may move one box's score, as a share of it

    def score_ratio(self, boxes: int) -> tuple[float, float]:
        """The median of a few boxes is noisy, so its band is wider."""
        noise = round(self.score_noise / math.sqrt(max(boxes, 1)), 2)
        return min(SCORE_RATIO[0], 1 - noise), max(SCORE_RATIO[1], 1 + noise)


_EIGHT_BITS = Tolerance(
    box_cells=6, logit=1, score=1, other_class=0.5, lost_boxes=0.1, agreement=85, map_loss=4,
    point_cells=1, mask=0.25, score_noise=0.35,
)  # fmt: skip
TOLERANCES: dict[Precision, Tolerance] = {
    "fp32": Tolerance(
        box_cells=0.005, logit=0.002, score=0.005, other_class=0.01, lost_boxes=0.002, agreement=99.5, map_loss=0.5,
        point_cells=0.005, mask=0.002,
    ),
    "fp16": Tolerance(
        box_cells=0.15, logit=0.05, score=0.25, other_class=0.05, lost_boxes=0.02, agreement=97, map_loss=2,
        point_cells=0.15, mask=0.05,
    ),
    "int8": _EIGHT_BITS,
    "fp8": _EIGHT_BITS,
}  # fmt: skip
