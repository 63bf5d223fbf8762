"""The one check that `build`, `verify` and `bench` make: compare with the original and, on a failure, find out why."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import onnx_ir as ir

from tfexport.artifact.contract import Contract
from tfexport.artifact.manifest import Check, Measure
from tfexport.core.errors import BadInput
from tfexport.core.images import Image
from tfexport.core.progress import Progress
from tfexport.data.datasets import Dataset, Sample
from tfexport.data.feed import batches
from tfexport.graph.precision import SAFE_PEAK
from tfexport.graph.ranges import FP16_MAX
from tfexport.models.original import Original
from tfexport.parity.accumulator import Example
from tfexport.parity.comparison import compare
from tfexport.parity.diagnosis import diagnose
from tfexport.parity.divergence import module_errors
from tfexport.parity.gate import REFERENCE_ACCURACY, Expectations
from tfexport.parity.overflow import OverflowWatch
from tfexport.parity.references import open_reference
from tfexport.runtime.runner import Runner

_RANGE_SAMPLE = 16  # one image in this many shows whether any tensor is near FP16's limit


@dataclass(frozen=True)
class Diagnosis:
    check: Check
    worst: list[Example]
    module_errors: dict[str, float]  # on the worst image; measured after a failure, or when asked for


def check_against(
    model: Original,
    candidate: Runner,
    graph: Callable[[], ir.Model] | None,
    dataset: Dataset,
    progress: Progress,
    wanted: Expectations,
    trace_modules: bool = False,
) -> Diagnosis:
    """`graph` gives the candidate's, for a module to be blamed."""
    contract = candidate.contract
    comparison = compare(open_reference(model, contract), candidate, dataset, progress, wanted)
    check, worst, errors = comparison.check, comparison.worst[0], dict[str, float]()
    if not check["reference boxes"] and contract.trained:
        check = check.model_copy(update={"notes": (*check.notes, *_size_note(model, contract))})
    if any(it.name in REFERENCE_ACCURACY for it in check.failures):
        return Diagnosis(_blame_the_reference(check, model, contract), comparison.worst, errors)
    if check.failures or trace_modules:
        progress("Comparing module by module")
        pixels = next(batches([worst.sample], contract)).pixels
        errors = module_errors(graph(), contract, model, pixels, worst.slot) if graph else {}
        if check.failures:
            check = diagnose(check, model, contract, pixels[0], worst.output, errors)
    return Diagnosis(check, comparison.worst, errors)


def _blame_the_reference(check: Check, model: Original, contract: Contract) -> Check:
    """Matching a reference that does not work proves nothing."""
    sentences = [
        f"In PyTorch itself, {model.source.name} finds next to nothing here, "
        f"though it recorded a score of {model.recorded_score:.1f} in training.",
        *_size_note(model, contract),
        "Check that the labels are of these images and classes. If it was trained with edited layers, pass --import.",
    ]
    return check.model_copy(update={"cause": " ".join(sentences)})


def _size_note(model: Original, contract: Contract) -> Iterator[str]:
    with contextlib.suppress(BadInput):  # its record is no size
        if (own := model.training_size) and max(own.height, own.width) != max(contract.height, contract.width):
            yield f"It was trained at {own}, and this is {contract.size}: leave --imgsz out."


def check_range(check: Check, graph: ir.Model, contract: Contract, dataset: Dataset, progress: Progress) -> Check:
    """Add the largest FP16 value. A Sigmoid can hide an overflow, and other measures do not say where one is."""

    def pixels(samples: Sequence[Sample]) -> Iterator[Image]:
        for index, batch in enumerate(batches(samples, contract)):
            progress("Measuring FP16 range", index * contract.batch, len(samples))
            yield batch.pixels

    samples, watch = dataset.samples, OverflowWatch(graph, contract)
    peak = watch.observe(pixels(samples[:: max(min(_RANGE_SAMPLE, len(samples) // 4), 1)]))
    if SAFE_PEAK / 4 < peak.value <= FP16_MAX:
        peak = watch.observe(pixels(samples))
    measure = Measure(name="largest FP16 value", value=peak.value, at_most=FP16_MAX)
    changes: dict[str, object] = {"measures": (*check.measures, measure)}
    if not measure.passed:
        changes["module"] = peak.module
        changes["cause"] = (
            f"{peak.module} overflows FP16: it reaches {peak.value:.3g}, past {FP16_MAX:.0f}. "
            "Build again with these images as --data, and it is kept in FP32."
        )
    return check.model_copy(update=changes)
