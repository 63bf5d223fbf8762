"""The parity check: the same tensors through two runners, compared raw and as final boxes."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from tfexport.bench.accuracy import ApMeter
from tfexport.bench.feed import batches, read_frame
from tfexport.bench.tally import SELECTION, Example, Tally, by_size, measures, notes
from tfexport.bench.tolerances import TOLERANCES
from tfexport.datasets import Dataset
from tfexport.manifest import Check, Measure
from tfexport.progress import Progress, silent
from tfexport.runtime.lanes import Lane
from tfexport.runtime.layouts import prediction
from tfexport.runtime.runner import Runner


@dataclass(frozen=True)
class Comparison:
    check: Check
    worst: list[Example]  # worst first


def compare(
    reference: Runner,
    candidate: Runner,
    dataset: Dataset,
    progress: Progress = silent,
    min_agreement: float | None = None,
) -> Comparison:
    """PyTorch as the `reference` runs one image at a time, so a graph that mixes up the images of a batch is caught."""
    contract = candidate.contract
    tally, first = Tally(contract, dataset), None
    for batch in batches(dataset.samples, contract):
        progress(f"Checking {candidate.backend}", tally.images, len(dataset.samples))
        candidate.input[:] = batch.pixels
        outputs = candidate.run()
        for slot, entry in enumerate(batch.entries):
            first = batch.pixels[0] if first is None else first
            tally.varied = tally.varied or not np.array_equal(first, batch.pixels[slot])
            if (own := slot % len(reference.input)) == 0:
                reference.input[:] = batch.pixels[slot : slot + len(reference.input)]
                expected = reference.run()
            twins = {it: prediction(contract, outputs, it) for it in range(slot, contract.batch, len(batch.entries))}
            tally.add(entry, prediction(reference.contract, expected, own), twins)
    accuracy = [meter.result() for meter in tally.label_meters]
    check = Check(
        executed=candidate.backend,
        reference=reference.backend,
        images=tally.images,
        measures=tuple(measures(tally, accuracy, TOLERANCES[contract.precision], min_agreement)),
        notes=tuple(notes(tally, contract, dataset)),
    )
    return Comparison(check, tally.worst)


def map_measures(runner: Runner, dataset: Dataset, progress: Progress) -> Iterator[Measure]:
    """With no reference. Nothing, unless the labels are of the model's classes."""
    contract, meter = runner.contract, ApMeter()
    classes = dataset.classes_in(contract.names) if dataset.labelled and contract.trained else None
    if classes is None:
        return
    lane = Lane(runner)
    for index in range(0, len(dataset.samples), contract.batch):
        progress("Measuring mAP", index, len(dataset.samples))
        samples = dataset.samples[index : index + contract.batch]
        for sample in samples:
            lane.add(read_frame(sample, contract))
        for sample, found in zip(samples, lane.detect(SELECTION), strict=True):
            meter.add_labelled(sample, classes, found)
    yield from by_size(meter.result(), None)
