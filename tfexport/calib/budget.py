"""Measuring the loss on images kept out of calibration, and returning layers to FP16 until it fits the budget."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

from tfexport.bench.boxes import CONFIDENT
from tfexport.bench.tolerances import SCORE_RATIO
from tfexport.calib import agreement
from tfexport.calib.subject import Scales, Subject
from tfexport.datasets import Dataset, Sample
from tfexport.errors import CheckFailed
from tfexport.quantization import Loss, Sensitivity
from tfexport.runtime.detections import Detections

LEAST_IMAGES = 10
LEAST_BOXES = 20
LEAST_SHARE = 0.1  # with less, the engine is an FP16 one in all but name
_NAMED = 8


@dataclass(frozen=True)
class Fold:
    samples: Sequence[Sample]
    scales: Scales  # from other images


class Judge:
    """Pools the detections of all folds, each made with scales that never saw its images."""

    def __init__(self, subject: Subject, dataset: Dataset, folds: Sequence[Fold]) -> None:
        self._subject, self._folds = subject, folds
        self._dataset = replace(dataset, samples=[sample for fold in folds for sample in fold.samples])
        runner = subject.runner({})
        self._executed = runner.backend
        self._expected = agreement.detect(runner, self._dataset.samples, subject.progress, "Running the reference")
        self._tried: dict[frozenset[str], agreement.Pairs] = {}
        self.boxes = sum(len(it.above(CONFIDENT)) for it in self._expected)

    def meets(self, layers: Collection[str], max_loss: float) -> bool:
        pairs = self._pairs(layers)
        return agreement.points_lost(pairs) <= max_loss and _keeps_scores(agreement.box_errors(pairs).score_ratio)

    def loss(self, layers: Collection[str]) -> Loss:
        pairs = self._pairs(layers)
        points, margin, errors = agreement.points_lost(pairs), agreement.margin(pairs), agreement.box_errors(pairs)
        before, after = (
            agreement.mean_ap(self._dataset, self._subject.contract, it) for it in zip(*pairs, strict=True)
        )
        return Loss(
            points=points,
            low=max(points - margin, 0),
            high=min(points + margin, 100),
            images=len(pairs),
            folds=len(self._folds),
            boxes=self.boxes,
            score_ratio=errors.score_ratio,
            score_drift=errors.score_drift,
            reference_map=before,
            map=after,
            executed=self._executed,
        )

    def _pairs(self, layers: Collection[str]) -> agreement.Pairs:
        if (key := frozenset(layers)) not in self._tried:
            found: list[Detections] = []

            def progress(stage: str, done: int = 0, total: int | None = None) -> None:
                self._subject.progress(stage, len(found) + done, len(self._expected))

            for fold in self._folds:
                runner = self._subject.runner({name: fold.scales[name] for name in layers})
                found += agreement.detect(runner, fold.samples, progress, f"Measuring with {len(key)} layers quantized")
            self._tried[key] = list(zip(self._expected, found, strict=True))
        return self._tried[key]


def clearly_over(loss: Loss, max_loss: float) -> bool:
    return loss.low > max_loss or not _keeps_scores(loss.score_ratio)


def layers_to_return(judge: Judge, sensitivity: Sequence[Sensitivity], max_loss: float) -> list[str]:
    """Independent errors add in squares, so the most squared error per multiply-add goes first. Bisection stops it."""
    order = sorted(sensitivity, key=lambda it: -(it.error**2) / it.share)
    names = [it.layer for it in order]
    failing = 0
    meeting = max((n for n in range(len(order)) if sum(it.share for it in order[n:]) >= LEAST_SHARE), default=0)
    if not meeting or not judge.meets(names[meeting:], max_loss):
        share = sum(it.share for it in order[meeting:])
        worst = ", ".join(f"{it.layer} ({it.error:.1%})" for it in sensitivity[:_NAMED])
        raise CheckFailed(
            f"no choice of layers meets --max-loss {max_loss:g}. Even with only {share:.0%} of the multiply-adds "
            f"quantized, {describe(judge.loss(names[meeting:]))}.\n"
            f"The most sensitive layers, by output error: {worst}.",
            "Raise --max-loss, calibrate on more images, or use --fp16. Nothing was written.",
        )
    while meeting - failing > 1:
        middle = (failing + meeting) // 2
        failing, meeting = (failing, middle) if judge.meets(names[middle:], max_loss) else (middle, meeting)
    return names[:meeting]


def describe(loss: Loss) -> str:
    text = f"{loss.points:.1f} points of agreement are lost ({loss.low:.1f} to {loss.high:.1f})"
    if _keeps_scores(loss.score_ratio):
        return text
    return f"{text}, and the score ratio is {loss.score_ratio or 0:.3f} ({SCORE_RATIO[0]} to {SCORE_RATIO[1]} passes)"


def _keeps_scores(ratio: float | None) -> bool:
    """Agreement sees only the order of scores."""
    return ratio is not None and SCORE_RATIO[0] <= ratio <= SCORE_RATIO[1]
