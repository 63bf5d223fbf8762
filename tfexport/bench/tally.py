"""What a parity check counts image by image, and the measures that it makes of that."""

import heapq
import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from tfexport.bench.accuracy import ApMeter, MaskApMeter, MeanAp, as_truth, visible
from tfexport.bench.boxes import CONFIDENT, BoxErrors
from tfexport.bench.extras import ExtraErrors
from tfexport.bench.feed import Entry
from tfexport.bench.tensors import Output, TensorErrors, finite
from tfexport.bench.tolerances import ENOUGH_BOXES, LEAST_SIGNAL, Tolerance
from tfexport.contract import Contract
from tfexport.datasets import Dataset, Sample
from tfexport.manifest import Measure
from tfexport.runtime.decoding import decode
from tfexport.runtime.detections import Detections
from tfexport.runtime.layouts import Prediction
from tfexport.runtime.letterbox import place
from tfexport.runtime.nms import Selection

SELECTION = Selection(conf=0.01)
_WORST_KEPT = 4


@dataclass(frozen=True)
class Example:
    badness: float
    sample: Sample
    reference: Detections
    candidate: Detections
    slot: int  # the batch slot that it did worst in
    output: Output  # the candidate's, there


class Tally:
    def __init__(self, contract: Contract, dataset: Dataset) -> None:
        self.images = 0
        self.varied = False  # whether any two images differ
        self._contract = self._without_masks = contract
        if contract.head.mask_stride:
            self._without_masks = contract.model_copy(
                update={"head": contract.head.model_copy(update={"task": "detect"})}
            )
        self.tensors, self.boxes, self.extras = TensorErrors(contract), BoxErrors(), ExtraErrors(contract)
        self.agreement = ApMeter(SELECTION.max_det)
        self.mask_agreement = MaskApMeter(SELECTION.max_det) if contract.head.mask_stride else None
        self.worst: list[Example] = []
        self._classes = dataset.classes_in(contract.names) if dataset.labelled and contract.trained else None
        self.label_meters = [] if self._classes is None else [ApMeter(), ApMeter()]

    def add(self, entry: Entry, expected: Prediction, twins: dict[int, Prediction]) -> None:
        """`twins` come from each slot of the batch that held this image."""
        self.images += 1
        errors = [self.tensors.add(expected.candidates, it.candidates) for it in twins.values()]
        for twin in twins.values():
            self.extras.add(expected, twin)
        slot, worst = list(twins.items())[int(np.argmax(errors))]
        contract, both = self._contract, [Prediction(finite(it.candidates), it.prototypes) for it in (expected, worst)]
        pair = [decode(self._without_masks, it, entry.placement, SELECTION) for it in both]
        badness = self.boxes.add(*pair) + max(errors)
        if len(self.worst) < _WORST_KEPT or badness > self.worst[-1].badness:
            ours, theirs = (decode(contract, it, entry.placement, Selection(CONFIDENT)) for it in both)
            example = Example(badness, entry.sample, ours, theirs, slot, worst.candidates.copy())
            self.worst = heapq.nlargest(_WORST_KEPT, [*self.worst, example], key=lambda it: it.badness)
        self.agreement.add(as_truth(visible(pair[0]).above(CONFIDENT)), visible(pair[1]))
        if self.mask_agreement:
            # In the network's pixels: hundreds of faint masks on a 4K frame would take seconds.
            same = place(contract.height, contract.width, contract.height, contract.width)
            truth = decode(contract, both[0], same, Selection(CONFIDENT))
            self.mask_agreement.add_masks(truth, decode(contract, both[1], same, SELECTION))
        if self._classes is not None:
            for meter, detections in zip(self.label_meters, pair, strict=True):
                meter.add_labelled(entry.sample, self._classes, detections)


def measures(tally: Tally, accuracy: list[MeanAp], limit: Tolerance, min_agreement: float | None) -> Iterator[Measure]:
    tensors, boxes = tally.tensors, tally.boxes
    yield Measure(name="non-finite values", value=tensors.non_finite, at_most=0)
    yield Measure(name="signal", value=tensors.signal(tally.varied), unit="logits", at_least=LEAST_SIGNAL)
    yield Measure(name="box error", value=tensors.box_cells, unit="cells", at_most=limit.box_cells)
    yield Measure(name="largest box error", value=tensors.box_pixels, unit="px")
    yield Measure(name="logit error", value=100 * tensors.logit, unit="%", at_most=100 * limit.logit)
    yield Measure(name="largest score error", value=tensors.score, at_most=limit.score)
    yield Measure(name="changed classes", value=100 * tensors.other_class, unit="%", at_most=100 * limit.other_class)
    yield from tally.extras.measures(limit)

    allowed = max(1, math.floor(limit.lost_boxes * boxes.boxes))
    enough = boxes.boxes >= ENOUGH_BOXES
    yield Measure(name="reference boxes", value=boxes.boxes)
    yield Measure(name="missed boxes", value=boxes.missed, at_most=allowed)
    yield Measure(name="extra boxes", value=boxes.extra, at_most=allowed)
    if boxes.score_ratio is not None:
        yield Measure(name="moved boxes", value=boxes.moved)
        yield Measure(name="score drift", value=boxes.score_drift)
        least, most = limit.score_ratio(boxes.boxes)
        yield Measure(name="score ratio", value=boxes.score_ratio, at_least=least, at_most=most)
    if boxes.boxes or min_agreement is not None:
        floor = min_agreement if min_agreement is not None else limit.agreement if enough else None
        yield Measure(name="agreement", value=tally.agreement.result().overall, at_least=floor)
        if tally.mask_agreement:
            yield Measure(name="mask agreement", value=tally.mask_agreement.result().overall, at_least=floor)
    if accuracy and not math.isnan(accuracy[0].overall):
        before = accuracy[0].overall
        yield Measure(name="reference mAP", value=before)
        yield from by_size(accuracy[1], round(before - limit.map_loss, 2) if enough else None)


def by_size(accuracy: MeanAp, at_least: float | None) -> Iterator[Measure]:
    for size in ("overall", "small", "medium", "large"):
        if not math.isnan(score := getattr(accuracy, size)):
            whole = size == "overall"
            yield Measure(name="mAP" if whole else f"mAP {size}", value=score, at_least=at_least if whole else None)


def notes(tally: Tally, contract: Contract, dataset: Dataset) -> Iterator[str]:
    if not contract.trained:
        yield "The model is untrained, so only its raw outputs were compared."
    elif not tally.boxes.boxes:
        yield "The model finds nothing in these images, so only its raw outputs were compared."
    if contract.trained:
        yield from dataset.notes
    if contract.trained and dataset.stock:
        yield "These are two stock photographs: --data checks boxes and FP16 range on your own images."
    if contract.trained and dataset.labelled and not tally.label_meters:
        yield f"No mAP: the labels' {len(dataset.names)} classes do not match the model's {len(contract.names)}."
