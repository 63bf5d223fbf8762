"""Agreement: COCO's mAP50-95, with the reference's confident detections as the truth. The loss is 100 less that."""

import math
from dataclasses import dataclass
from statistics import NormalDist
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tfexport.artifact.contract import Contract
from tfexport.core.options import Size
from tfexport.parity import overlap
from tfexport.parity.tables import GrowingTable
from tfexport.parity.tensors import finite
from tfexport.runtime.decoding import decode
from tfexport.runtime.detections import Detections
from tfexport.runtime.layouts import Prediction
from tfexport.runtime.letterbox import FrameTransform, place
from tfexport.runtime.nms import PostprocessOptions

CONFIDENT = 0.25
POSTPROCESS = PostprocessOptions(conf=0.01)
_THRESHOLDS = np.linspace(0.5, 0.95, 10)
_RECALLS = np.linspace(0, 1, 101)
_GROUPS = 32  # of images, for the jackknife

Table = NDArray[Any]


@dataclass(frozen=True)
class Findings:
    """One image's detections, down to a confidence of 0.01."""

    prediction: Prediction  # that they were made from, without its masks' prototypes
    boxes: Detections  # in the frame's pixels, with any keypoints and angles
    masks: Detections | None  # on a smaller canvas: hundreds of faint masks on a 4K frame would take seconds

    @classmethod
    def of(
        cls,
        contract: Contract,
        prediction: Prediction,
        transform: FrameTransform,
        as_truth: bool = False,
        canvas: Size | None = None,
    ) -> "Findings":
        """Masks are drawn for a frame of the size `canvas`. By default that is the network's input."""
        prediction = prediction._replace(candidates=finite(prediction.candidates), selected=None)
        kept = prediction._replace(candidates=prediction.candidates.copy(), prototypes=None)
        if not contract.head.mask_stride:
            return cls(kept, decode(contract, prediction, transform, POSTPROCESS), None)
        plain = contract.model_copy(update={"head": contract.head.model_copy(update={"task": "detect"})})
        canvas = canvas or contract.size
        whole = place(canvas.height, canvas.width, contract.height, contract.width)
        masks = decode(contract, prediction, whole, PostprocessOptions(CONFIDENT) if as_truth else POSTPROCESS)
        return cls(kept, decode(plain, prediction, transform, POSTPROCESS), masks)

    @property
    def truth(self) -> Detections:
        return _visible(self.boxes).above(CONFIDENT)


@dataclass(frozen=True)
class Estimate:
    """A loss in points, and how far other images of the same kind might move it."""

    points: float
    error: float  # its standard error, from how the images differ
    boxes: float  # as many boxes of one class would weigh alike; a rare class's count for more

    def margin(self, confidence: float, box_spread: float) -> float:
        """Half the interval. A few images can agree by chance, so one box's known spread is added to what they show.

        A box mostly loses nothing, and now and then everything. The last term is Cornish and Fisher's for that skew.
        """
        z = NormalDist().inv_cdf((1 + confidence) / 2)
        return z * math.hypot(self.error, box_spread / math.sqrt(self.boxes)) + (z * z - 1) / 6 * 100 / self.boxes


class Agreements:
    """One meter for boxes, and one for masks or keypoints if the head has them."""

    def __init__(self) -> None:
        self._meters = {
            "boxes": AgreementMeter(overlap.of_boxes),
            "masks": AgreementMeter(overlap.of_masks),
            "keypoints": AgreementMeter(overlap.of_keypoints),
        }

    def add(self, reference: Findings, candidate: Findings) -> None:
        pair = reference.truth, _visible(candidate.boxes)
        self._meters["boxes"].add(*pair)
        if reference.boxes.keypoints is not None:
            self._meters["keypoints"].add(*pair)
        if reference.masks is not None and candidate.masks is not None:
            self._meters["masks"].add(reference.masks.above(CONFIDENT), candidate.masks)

    def losses(self) -> dict[str, Estimate]:
        """Of each kind that the reference found any of."""
        return {kind: loss for kind, meter in self._meters.items() if (loss := meter.loss())}


class AgreementMeter:
    """Matches each image as it comes, and keeps a few numbers for each detection."""

    def __init__(self, overlaps: overlap.Overlap) -> None:
        self._overlaps, self._with_truth = overlaps, 0
        self._truth = GrowingTable(np.int64, 2)  # group, class
        self._found = GrowingTable(np.float64, 3)  # group, class, score
        self._hits = GrowingTable(np.bool_, len(_THRESHOLDS))  # at each threshold

    def add(self, truth: Detections, found: Detections) -> None:
        group = self._with_truth % _GROUPS  # an image with no truth joins the next one's
        self._with_truth += bool(len(truth))
        self._truth.append(np.column_stack([np.full(len(truth), group), truth.class_id]))
        self._found.append(np.column_stack([np.full(len(found), group), found.class_id, found.confidence]))
        self._hits.append(_match(self._overlaps(truth, found)))

    def loss(self) -> Estimate | None:
        if not self._with_truth:
            return None
        truth, found, hits = (it.rows() for it in (self._truth, self._found, self._hits))
        groups = min(self._with_truth, _GROUPS)
        left_out = np.arange(-1, groups if groups > 1 else 0)[:, None]  # the first row leaves out nothing
        classes, counts = np.unique(truth[:, 1], return_counts=True)
        precisions = np.empty((len(classes), len(left_out)))
        for row, class_id in zip(precisions, classes, strict=True):
            (ranked,) = (found[:, 1] == class_id).nonzero()
            ranked = ranked[(-found[ranked, 2]).argsort(kind="stable")]
            ranked = ranked[: hits[ranked].any(axis=1).nonzero()[0].max(initial=-1) + 1]  # later ones change nothing
            objects = (truth[truth[:, 1] == class_id, 0] != left_out).sum(axis=1)
            for index, kept in enumerate(found[ranked, 0] != left_out):
                row[index] = _average_precision(hits[ranked[kept]], objects[index])
        points, *others = 100 - 100 * np.nanmean(precisions, axis=0)
        error = math.sqrt((groups - 1) * np.var(others)) if others else 0.0
        return Estimate(float(points), error, len(classes) ** 2 / float((1 / counts).sum()))


def _match(overlaps: Table) -> Table:
    """[found, thresholds]. Best first, each takes the free truth that it overlaps most."""
    hits = np.zeros((overlaps.shape[1], len(_THRESHOLDS)), np.bool_)
    free = np.ones((len(_THRESHOLDS), len(overlaps)), np.bool_)
    for index in (overlaps >= _THRESHOLDS[0]).any(axis=0).nonzero()[0]:
        offers = overlaps[:, index] * free
        hit = hits[index] = offers.max(axis=1) >= _THRESHOLDS
        free[hit, offers.argmax(axis=1)[hit]] = False
    return hits


def _average_precision(hits: Table, objects: int) -> float:
    if not objects or not len(hits):
        return 0.0 if objects else math.nan
    right = hits.cumsum(axis=0)
    best = np.zeros((len(hits) + 1, len(_THRESHOLDS)))  # the last row: a recall that is never reached
    best[-2::-1] = np.maximum.accumulate((right / np.arange(1, len(hits) + 1)[:, None])[::-1])
    reached = [np.searchsorted(recall, _RECALLS) for recall in right.T / objects]
    return float(np.take_along_axis(best.T, np.array(reached), axis=1).mean())


def _visible(detections: Detections) -> Detections:
    """A box in the letterbox's border is clipped to nothing, and would not overlap even itself."""
    return detections[(detections.xyxy[:, 2:] > detections.xyxy[:, :2]).all(axis=1)]
