"""From what a check counted to its measures, each with the limit that rounding alone stays within."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from statistics import NormalDist

import numpy as np

from tfexport.artifact.contract import Contract
from tfexport.artifact.manifest import Measure
from tfexport.artifact.quantization import Quantization
from tfexport.core.options import EIGHT_BITS, Precision
from tfexport.data.datasets import Dataset
from tfexport.parity.accumulator import ParityAccumulator
from tfexport.parity.accuracy import ApMeter, TopOneMeter
from tfexport.parity.boxes import Boxes
from tfexport.parity.tolerances import CONFIDENCE, ENOUGH_BOXES, LEAST_SIGNAL, Allowance, Tolerance

REFERENCE_ACCURACY = ("reference mAP", "reference top-1")
_AGREEMENTS = {"boxes": "agreement", "masks": "mask agreement", "keypoints": "keypoint agreement"}
_Z = NormalDist().inv_cdf((1 + CONFIDENCE) / 2)
_GOOD_SCORE = 10  # points above chance
_NEXT_TO_NOTHING = 0.1  # of that
_HIGH_SCORE = 0.75
_LEAST_LABELLED = 5  # images with objects; a sound model can miss everything in fewer


@dataclass(frozen=True)
class Expectations:
    """What an artifact is held to, besides its precision's tolerances."""

    quantization: Quantization | None = None  # its budget, and what its build measured
    recorded_score: float | None = None  # by the checkpoint, on its own validation images
    min_agreement: float | None = None
    precision: Precision | None = None  # the reference's, if that is the coarser


def measures(totals: ParityAccumulator, limit: Tolerance, wanted: Expectations) -> Iterator[Measure]:
    expected, claimed = totals.detections.boxes.expected, totals.detections.boxes.claimed
    yield from _raw(totals, limit.for_one_image() if totals.images == 1 else limit)
    yield from _boxes(expected, claimed, totals.contract, limit)
    yield from _agreements(totals, expected.count, limit, wanted.min_agreement)
    match totals.detections.on_labels:
        case [ApMeter() as before, ApMeter() as after]:
            yield from _mean_ap(before, after, expected.count, limit, wanted.recorded_score)
        case [TopOneMeter() as before, TopOneMeter() as after]:
            yield from _top_one(before, after, len(totals.contract.names), limit, wanted.recorded_score)


def unjudged(totals: ParityAccumulator, limit: Tolerance) -> tuple[str, ...]:
    """In eight bits, sound rounding moves single boxes too far for a class to be judged on a few."""
    if limit.least_boxes == 1 or not totals.contract.trained:
        return ()
    judged = {index for index, boxes in totals.detections.boxes.expected.by_class() if boxes.count >= limit.least_boxes}
    return tuple(name for index, name in enumerate(totals.contract.names) if index not in judged)


def notes(totals: ParityAccumulator, dataset: Dataset) -> Iterator[str]:
    contract = totals.contract
    if not contract.trained:
        yield "The model is untrained, so only its raw outputs were compared."
        return
    if not totals.detections.boxes.expected.count:
        yield "The model finds nothing in these images, so only its raw outputs were compared."
    yield from dataset.notes
    if dataset.stock:
        yield "These are two stock images: --data checks boxes and FP16 range on your own images."
    if dataset.labelled and not totals.detections.on_labels:
        yield f"No mAP: the labels' {len(dataset.names)} classes do not match the model's {len(contract.names)}."


def _raw(totals: ParityAccumulator, limit: Tolerance) -> Iterator[Measure]:
    tensors = totals.tensors
    yield Measure(name="non-finite values", value=tensors.non_finite, at_most=0)
    yield Measure(name="signal", value=tensors.signal(totals.varied), unit="logits", at_least=LEAST_SIGNAL)
    yield Measure(name="box error", value=tensors.box_cells, unit="cells", at_most=limit.box_cells)
    yield Measure(name="largest box error", value=tensors.box_pixels, unit="px")
    yield Measure(name="logit error", value=100 * tensors.logit, unit="%", at_most=100 * limit.logit)
    yield Measure(name="largest score error", value=tensors.score, at_most=limit.score)
    yield Measure(name="changed classes", value=100 * tensors.other_class, unit="%", at_most=100 * limit.other_class)
    if totals.contract.head.top_k:
        yield Measure(name="unmatched queries", value=100 * tensors.unshared, unit="%", at_most=100 * limit.unmatched)
    yield from totals.extras.measures(limit)


def _boxes(expected: Boxes, claimed: Boxes, contract: Contract, limit: Tolerance) -> Iterator[Measure]:
    names = contract.names

    def name(index: int) -> str:
        return names[index] if 0 <= index < len(names) else f"class {index}"

    def by_class(*sides: Boxes) -> list[tuple[str, Boxes]]:
        return [(name(index), boxes) for side in sides for index, boxes in side.by_class()]

    def worst_of(
        title: str, unit: str, groups: list[tuple[str, Boxes]], error: Callable[[Boxes], float], allowance: Allowance
    ) -> Iterator[Measure]:
        """The group that is nearest to its limit, or furthest past it."""
        judged = [
            (error(boxes), round(allowance.at(boxes.independent), 4), group)
            for group, boxes in groups
            if boxes.count >= limit.least_boxes
        ]
        judged.sort(key=lambda it: -it[0] / it[1])
        for value, most, _ in judged[:1]:
            failed = [group for it, allowed, group in judged if not it <= allowed]
            yield Measure(name=title, value=value, unit=unit, at_most=most, classes=tuple(dict.fromkeys(failed)))

    yield Measure(name="reference boxes", value=expected.count)
    for title, side in (("missed boxes", expected), ("extra boxes", claimed)):
        lost, most = side.lost(limit.box_logits), limit.most_lost(expected.count)
        worst = sorted(lost.by_class(), key=lambda it: -it[1].count) if lost.count > most else []
        yield Measure(name=title, value=lost.count, at_most=most, classes=tuple(name(index) for index, _ in worst))
    if expected.count:
        yield Measure(name="score drift", value=expected.score_drift)
        least, highest = limit.score_ratio(expected.independent)
        yield Measure(name="score ratio", value=expected.score_ratio, at_least=least, at_most=highest)
        allowed = round(limit.scatter.at(expected.independent), 4)
        yield Measure(name="score scatter", value=expected.score_scatter, unit="logits", at_most=allowed)
        allowed = round(limit.iou_lost.at(expected.independent), 4)
        yield Measure(name="overlap lost", value=expected.iou_lost, at_most=allowed)
    yield from worst_of("class score error", "logits", by_class(expected, claimed), _logit_error, limit.class_logits)
    # A fault in one level, or a ceiling on the scores, touches too few of any class's boxes to move its median.
    groups = [(f"stride {it.stride}", ("anchor", it.anchors.start, it.anchors.stop)) for it in contract.levels]
    groups.append((f"scores from {_HIGH_SCORE}", ("score", _HIGH_SCORE, math.inf)))
    parts = [(group, side.where(*bounds)) for side in (expected, claimed) for group, bounds in groups]
    yield from worst_of("group score error", "logits", parts, _logit_error, limit.class_logits)
    small = limit.iou_lost._replace(bias=2 * limit.iou_lost.bias)  # a class may be all small objects
    yield from worst_of("class overlap lost", "", by_class(expected), lambda it: it.iou_lost, small)


def _logit_error(boxes: Boxes) -> float:
    return abs(float(np.median(boxes.logit_lost)))


def _agreements(
    totals: ParityAccumulator, boxes: int, limit: Tolerance, min_agreement: float | None
) -> Iterator[Measure]:
    """It fails when the whole interval of the loss is above the budget. Enough boxes in floats need no interval."""
    losses = totals.detections.agreements.losses()
    for kind, loss in losses.items():
        exact = boxes >= ENOUGH_BOXES and totals.contract.precision not in EIGHT_BITS
        floor = max(round(100 - limit.loss - (0 if exact else loss.margin(CONFIDENCE, limit.box_spread)), 1), 0)
        at_least = floor if min_agreement is None else min_agreement
        yield Measure(name=_AGREEMENTS[kind], value=100 - loss.points, at_least=at_least)
    if not losses and min_agreement is not None:
        yield Measure(name="agreement", value=math.nan, at_least=min_agreement)


def _mean_ap(
    before: ApMeter, after: ApMeter, boxes: int, limit: Tolerance, recorded: float | None
) -> Iterator[Measure]:
    if math.isnan(score := before.score):
        return
    least = None
    if recorded is not None:
        yield Measure(name="recorded mAP", value=recorded)
        if recorded >= _GOOD_SCORE and before.images_with_objects >= _LEAST_LABELLED:
            least = round(_NEXT_TO_NOTHING * recorded, 2)
    yield Measure(name=REFERENCE_ACCURACY[0], value=score, at_least=least)
    yield from after.measures(round(score - limit.map_loss, 2) if boxes >= ENOUGH_BOXES else None)


def _top_one(
    before: TopOneMeter, after: TopOneMeter, classes: int, limit: Tolerance, recorded: float | None
) -> Iterator[Measure]:
    images, least = len(before.right), None
    if recorded is not None:
        yield Measure(name="recorded top-1", value=recorded)
        # Where one label dominates, a sound model hardly beats always naming it. It still beats a blind guess.
        chance = before.chance if recorded >= before.chance + _GOOD_SCORE else 100 / classes
        if recorded >= chance + _GOOD_SCORE and images >= _LEAST_LABELLED:
            by_luck = recorded - _Z * 50 / math.sqrt(images)  # these images may just be hard ones
            least = round(max(min(chance + _NEXT_TO_NOTHING * (recorded - chance), by_luck), 0), 2)
    yield Measure(name=REFERENCE_ACCURACY[1], value=before.score, at_least=least)
    # Rounding flips near ties either way, so only an excess of losses over gains counts.
    flipped = np.count_nonzero(np.not_equal(before.right, after.right))
    yield from after.measures(round(max(before.score - limit.map_loss - 100 * _Z * flipped**0.5 / images, 0), 2))
