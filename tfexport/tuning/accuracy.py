"""A candidate's accuracy, on the half of the images that chooses or on the half that confirms."""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace

import numpy as np

from tfexport.artifact.contract import Contract
from tfexport.core.errors import BadInput
from tfexport.core.options import Size
from tfexport.core.progress import Progress
from tfexport.data.datasets import Dataset, Sample
from tfexport.parity.accuracy import label_meter
from tfexport.parity.agreement import Agreements, Findings
from tfexport.parity.comparison import predictions
from tfexport.runtime.layouts import Prediction
from tfexport.runtime.runner import Runner
from tfexport.tuning.halves import Half

_MASK_SIDE = 640
_NO_ANCHORS = Prediction(np.empty((0, 6), np.float32))


def metric_for(contracts: Mapping[str, Contract], dataset: Dataset) -> str:
    (first, reference), *_ = contracts.items()
    for name, contract in contracts.items():
        if not contract.trained:
            raise BadInput(
                f"{name} is untrained, so it has no accuracy to keep.", "`tfexport bench` times such models."
            )
        if contract.head.task != reference.head.task:
            raise BadInput(f"{name} is for another task than {first}.", "Tune each alone.")
    if all(label_meter(it, dataset) for it in contracts.values()):
        return "top-1" if reference.classifies else "mAP"
    if other := next((name for name, it in contracts.items() if it.names != reference.names), None):
        raise BadInput(
            f"{other} has other classes than {first}, so their boxes cannot agree.",
            "Give --data labels that suit both, or tune each alone.",
        )
    return "agreement"


class Judge:
    """With labels, by mAP or top-1. Without, by agreement with the reference, on what loses most."""

    def __init__(
        self, images: Mapping[Half, Dataset], metric: str, reference: Callable[[], Runner], progress: Progress
    ) -> None:
        self.images, self.metric, self.reference, self._progress = images, metric, reference, progress
        self._expected: dict[Half, list[Findings]] = {}

    def score(self, runner: Runner, half: Half, name: str) -> float:
        if self.metric == "agreement":
            score = self._agreement(runner, half, name)
        else:
            meter = label_meter(runner.contract, self.images[half])
            assert meter
            for sample, found in self._findings(runner, half, name, as_truth=True):
                meter.add_labelled(sample, found.boxes)
            score = meter.score
        if math.isnan(score):
            raise BadInput(
                "half of the images in --data show nothing: no label, or no object that the model is sure of.",
                "Give more images of what it is to find, and the --imgsz that it was trained at.",
            )
        return score

    def _agreement(self, runner: Runner, half: Half, name: str) -> float:
        if half not in self._expected:
            with self.reference() as reference:
                self._expected[half] = [it for _, it in self._findings(reference, half, "the reference", as_truth=True)]
        agreements = Agreements()
        for expected, (_, found) in zip(self._expected[half], self._findings(runner, half, name), strict=True):
            agreements.add(expected, found)
        return 100 - max((it.points for it in agreements.losses().values()), default=math.nan)

    def _findings(
        self, runner: Runner, half: Half, name: str, as_truth: bool = False
    ) -> Iterator[tuple[Sample, Findings]]:
        samples = self.images[half].samples
        for done, (entry, predicted) in enumerate(predictions(runner, samples)):
            self._progress(f"{'Measuring' if half == 'choosing' else 'Confirming'} {name}", done, len(samples))
            frame = Size(*entry.transform.size)
            canvas = Size(_MASK_SIDE, _MASK_SIDE).fitted_to(frame, 1)  # the same for every input size
            found = Findings.of(runner.contract, predicted, entry.transform, as_truth, canvas)
            yield entry.sample, replace(found, prediction=_NO_ANCHORS)  # the reference's are kept for every image
