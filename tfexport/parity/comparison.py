"""The parity check: the same tensors through two runners, compared raw and as final boxes."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import cv2

from tfexport.artifact.manifest import Check, Measure
from tfexport.core.images import Image
from tfexport.core.progress import Progress, silent
from tfexport.data.datasets import Dataset, Sample
from tfexport.data.feed import Entry, batches
from tfexport.parity import gate
from tfexport.parity.accumulator import Example, ParityAccumulator
from tfexport.parity.accuracy import label_meter
from tfexport.parity.agreement import Findings
from tfexport.parity.foreign import comparable
from tfexport.parity.gate import Expectations
from tfexport.parity.matching import RowMatcher, matcher_for
from tfexport.parity.tolerances import tolerance
from tfexport.runtime.layouts import Prediction, prediction
from tfexport.runtime.runner import Runner

_OTHER_SCENE = 8  # grey levels, on average


@dataclass(frozen=True)
class Comparison:
    check: Check
    worst: list[Example]  # worst first


def compare(
    reference: Runner,
    candidate: Runner,
    dataset: Dataset,
    progress: Progress = silent,
    wanted: Expectations | None = None,
    match_rows: RowMatcher | None = None,
) -> Comparison:
    """PyTorch as the `reference` runs one image at a time, so a graph that mixes up the images of a batch is caught."""
    contract = candidate.contract
    totals, first = ParityAccumulator(contract, dataset, match_rows or matcher_for(contract.head)), None
    for batch in batches(dataset.samples, contract):
        progress(f"Checking {candidate.backend}", totals.images, len(dataset.samples))
        candidate.input[:] = batch.pixels
        outputs = candidate.run()
        for slot, entry in enumerate(batch.entries):
            first = batch.pixels[0] if first is None else first
            totals.varied = totals.varied or _differ(first, batch.pixels[slot])
            if (own := slot % len(reference.input)) == 0:
                reference.input[:] = batch.pixels[slot : slot + len(reference.input)]
                expected = reference.run()
            slots = range(slot, contract.batch, len(batch.entries))
            by_slot = {it: comparable(prediction(contract, outputs, it), contract, reference.contract) for it in slots}
            truth = comparable(prediction(reference.contract, expected, own), reference.contract, contract)
            totals.add(entry, truth, by_slot)
    wanted = wanted or Expectations()
    limit = tolerance(wanted.precision or contract.precision, wanted.quantization, contract.head)
    check = Check(
        executed=candidate.backend,
        reference=reference.backend,
        images=totals.images,
        measures=tuple(gate.measures(totals, limit, wanted)),
        notes=tuple(gate.notes(totals, dataset)),
        unjudged=gate.unjudged(totals, limit),
    )
    return Comparison(check, totals.worst)


def _differ(one: Image, other: Image) -> bool:
    """Two frames of a still scene do not, and a sound model may answer both alike."""
    return cv2.norm(one.ravel(), other.ravel(), cv2.NORM_L1) > _OTHER_SCENE * one.size


def predictions(runner: Runner, samples: Sequence[Sample]) -> Iterator[tuple[Entry, Prediction]]:
    """Each is valid until the next is asked for."""
    for batch in batches(samples, runner.contract):
        runner.input[:] = batch.pixels
        outputs = runner.run()
        for slot, entry in enumerate(batch.entries):
            yield entry, prediction(runner.contract, outputs, slot)


def label_measures(runner: Runner, dataset: Dataset, progress: Progress) -> Iterator[Measure]:
    """With no reference. Nothing, unless the labels are of the model's classes."""
    if meter := label_meter(runner.contract, dataset):
        for done, (entry, predicted) in enumerate(predictions(runner, dataset.samples)):
            progress("Measuring accuracy", done, len(dataset.samples))
            meter.add_labelled(entry.sample, Findings.of(runner.contract, predicted, entry.transform, True).boxes)
        yield from meter.measures()
