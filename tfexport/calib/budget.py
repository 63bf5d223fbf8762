"""Measuring the loss on images kept out of calibration, and finding the remedies with which it fits the budget."""

import bisect
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

from tfexport.artifact.quantization import Loss
from tfexport.calib.recipe import Recipe
from tfexport.calib.remedies import Remedies
from tfexport.calib.simulator import Simulator
from tfexport.data.datasets import Dataset, Sample
from tfexport.data.feed import Entry
from tfexport.parity.accuracy import ApMeter
from tfexport.parity.agreement import Findings
from tfexport.parity.comparison import predictions
from tfexport.parity.detections import DetectionMeter
from tfexport.parity.matching import matcher_for
from tfexport.parity.tolerances import tolerance
from tfexport.runtime.layouts import Prediction
from tfexport.runtime.runner import Runner

_CONFIDENCE = 0.95
_ENOUGH_BOXES = 30
_LIMIT = tolerance("int8")


@dataclass(frozen=True)
class Fold:
    samples: Sequence[Sample]
    recipe: Recipe  # from other images


class LossEvaluator:
    """Pools the detections of all folds, each made with scales that never saw its images."""

    def __init__(self, simulator: Simulator, dataset: Dataset, folds: Sequence[Fold]) -> None:
        self._simulator, self._folds = simulator, folds
        self._dataset = replace(dataset, samples=[sample for fold in folds for sample in fold.samples])
        runner = simulator.runner({})
        self._executed = runner.backend
        results = self._predictions([(runner, self._dataset.samples)], "Running the reference")
        self._expected = [Findings.of(simulator.contract, it, entry.transform, as_truth=True) for entry, it in results]
        self._tried: dict[frozenset[object], Loss] = {}
        self.boxes = sum(len(found.truth) for found in self._expected)

    def meets(self, remedies: Remedies, max_loss: float) -> bool:
        loss = self.loss(remedies)
        return loss.points <= max_loss and _keeps_scores(loss)

    def loss(self, remedies: Remedies) -> Loss:
        if (key := frozenset(remedies.items())) not in self._tried:
            self._tried[key] = self._measure(remedies)
        return self._tried[key]

    def _measure(self, remedies: Remedies) -> Loss:
        contract, simulator = self._simulator.contract, self._simulator
        runs = ((simulator.runner(fold.recipe.scales(remedies)), fold.samples) for fold in self._folds)
        meter, match_rows = DetectionMeter(contract, self._dataset), matcher_for(contract.head)
        results = self._predictions(
            runs, f"Measuring the loss with {len(remedies)} remedies" if remedies else "Measuring the loss"
        )
        for truth, (entry, predicted) in zip(self._expected, results, strict=True):
            predicted = predicted._replace(candidates=match_rows(truth.prediction.candidates, predicted.candidates))
            meter.add(entry.sample, truth, Findings.of(contract, predicted, entry.transform))
        meters = [it for it in meter.on_labels if isinstance(it, ApMeter)]
        kind, loss = max(meter.agreements.losses().items(), key=lambda it: it[1].points)
        margin, boxes = loss.margin(_CONFIDENCE, _LIMIT.box_spread), meter.boxes.expected
        before, after = [None if math.isnan(score := it.score) else score for it in meters] or [None, None]
        return Loss(
            of=kind,
            points=loss.points,
            low=max(loss.points - margin, 0),
            high=min(loss.points + margin, 100),
            images=len(self._expected),
            folds=len(self._folds),
            boxes=self.boxes,
            score_ratio=boxes.score_ratio,
            score_band=_LIMIT.score_ratio(boxes.independent),
            score_drift=boxes.score_drift,
            score_scatter=boxes.score_scatter,
            overlap_lost=boxes.iou_lost,
            reference_map=before,
            map=after,
            executed=self._executed,
        )

    def _predictions(
        self, runs: Iterable[tuple[Runner, Sequence[Sample]]], stage: str
    ) -> Iterator[tuple[Entry, Prediction]]:
        for done, result in enumerate(it for runner, samples in runs for it in predictions(runner, samples)):
            self._simulator.progress(stage, done, len(self._dataset.samples))
            yield result


def clearly_over(loss: Loss, max_loss: float) -> bool:
    return loss.low > max_loss or not _keeps_scores(loss)


def needs_remedies(loss: Loss, max_loss: float) -> bool:
    """On a handful of boxes, one of them decides the estimate, so then the whole interval must be over."""
    return clearly_over(loss, max_loss) or (loss.points > max_loss and loss.boxes >= _ENOUGH_BOXES)


def fewest_remedies(evaluator: LossEvaluator, order: Sequence[Remedies], max_loss: float) -> Remedies | None:
    """By bisection. None if even all of them miss the budget."""
    if not order or not evaluator.meets(order[-1], max_loss):
        return None
    return order[bisect.bisect_left(order, True, hi=len(order) - 1, key=lambda it: evaluator.meets(it, max_loss))]


def describe(loss: Loss) -> str:
    text = f"{loss.points:.1f} points of agreement on {loss.of} are lost ({loss.low:.1f} to {loss.high:.1f})"
    if _keeps_scores(loss):
        return text
    least, most = loss.score_band
    return f"{text}, and the score ratio is {loss.score_ratio or 0:.3f} ({least} to {most} passes)"


def _keeps_scores(loss: Loss) -> bool:
    """Agreement sees only the order of scores."""
    least, most = loss.score_band
    return loss.score_ratio is not None and least <= loss.score_ratio <= most
