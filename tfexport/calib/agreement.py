"""How much of the reference's detections a quantized graph keeps."""

import math
from collections.abc import Sequence

import numpy as np

from tfexport.bench.accuracy import ApMeter, as_truth, visible
from tfexport.bench.boxes import CONFIDENT, BoxErrors
from tfexport.bench.feed import read_frame
from tfexport.bench.tally import SELECTION
from tfexport.contract import Contract
from tfexport.datasets import Dataset, Sample
from tfexport.progress import Progress
from tfexport.runtime.detections import Detections
from tfexport.runtime.detector import Detector
from tfexport.runtime.runner import Runner

Pairs = Sequence[tuple[Detections, Detections]]  # for each image, the reference's and the candidate's

_RESAMPLES = 24
_T_95 = 2.07  # Student's t for that many


def detect(runner: Runner, samples: Sequence[Sample], progress: Progress, stage: str) -> list[Detections]:
    """Boxes alone: masks would make memory grow with the images."""
    found = []
    with Detector(runner) as detector:
        frames = (read_frame(sample, runner.contract) for sample in samples)
        for it in detector.stream(frames, conf=SELECTION.conf):
            found.append(Detections(it.xyxy, it.confidence, it.class_id, it.frame_size))
            progress(stage, len(found), len(samples))
    return found


def points_lost(pairs: Pairs) -> float:
    """100 minus agreement; NaN if the reference has no confident box."""
    meter = ApMeter(SELECTION.max_det)
    for reference, candidate in pairs:
        meter.add(as_truth(visible(reference).above(CONFIDENT)), visible(candidate))
    return 100 - meter.result().overall


def margin(pairs: Pairs) -> float:
    """Half of a 95% interval, from a bootstrap over images.

    Only its spread is used: a resample lacks some rare classes, which shifts its mean over classes.
    """
    random = np.random.default_rng(0)
    resamples = random.integers(len(pairs), size=(_RESAMPLES, len(pairs)))
    return _T_95 * float(np.nanstd([points_lost([pairs[index] for index in it]) for it in resamples], ddof=1))


def box_errors(pairs: Pairs) -> BoxErrors:
    errors = BoxErrors()
    for pair in pairs:
        errors.add(*pair)
    return errors


def mean_ap(dataset: Dataset, contract: Contract, found: Sequence[Detections]) -> float | None:
    """None without labels of the model's classes."""
    classes = dataset.classes_in(contract.names) if dataset.labelled else None
    if classes is None:
        return None
    meter = ApMeter()
    for sample, detections in zip(dataset.samples, found, strict=True):
        meter.add_labelled(sample, classes, detections)
    overall = meter.result().overall
    return None if math.isnan(overall) else overall
