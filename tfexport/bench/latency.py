"""Timing runners in turns, so that drift in clocks and load falls on all of them alike."""

import itertools
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np

from tfexport.bench.results import Latency, Ratio
from tfexport.core.images import Image
from tfexport.runtime import tiled
from tfexport.runtime.nms import PostprocessOptions
from tfexport.runtime.runner import Runner
from tfexport.runtime.tiles import Tiling
from tfexport.runtime.workers import Worker

LEAST_ROUNDS = 8
_WARM_UP_SECONDS = 0.2  # as trtexec
_TURN_SECONDS = 0.03  # a fast runner goes on for this long, to be timed with warm caches
_RESAMPLES = 2000

Turns = list[list[float]]  # milliseconds, for each round


@dataclass
class Timings:
    network: Turns = field(default_factory=list)
    frame_to_boxes: Turns = field(default_factory=list)


def time_in_turns(
    runners: Sequence[Runner],
    frames: Sequence[Sequence[Image]],
    seconds: float,
    after_round: Callable[[float], None],
    tilings: Sequence[Tiling | None] = (),
) -> list[Timings]:
    """`frames` are each runner's photographs. In tiles, frame to boxes is for one of them, not for a batch."""
    workers, timings = [Worker(runner) for runner in runners], [Timings() for _ in runners]
    tilings = tilings or [None] * len(runners)
    for worker, photographs, tiling in zip(workers, frames, tilings, strict=True):
        _turn(worker, photographs, tiling, 0, _WARM_UP_SECONDS)
    order, start = np.random.default_rng(0), time.perf_counter()
    for round_number in itertools.count():
        elapsed = time.perf_counter() - start
        if not workers or (elapsed >= seconds and round_number >= LEAST_ROUNDS):
            break
        for index in order.permutation(len(workers)):  # nobody always follows the same neighbour
            network, whole = _turn(workers[index], frames[index], tilings[index], round_number, _TURN_SECONDS)
            timings[index].network.append(network)
            timings[index].frame_to_boxes.append(whole)
        after_round(elapsed)
    return timings


def _turn(
    worker: Worker, frames: Sequence[Image], tiling: Tiling | None, first: int, seconds: float
) -> tuple[list[float], list[float]]:
    network: list[float] = []
    whole: list[float] = []
    postprocess, end = PostprocessOptions(), time.perf_counter() + seconds
    while not whole or time.perf_counter() < end:
        start = time.perf_counter()
        if tiling:
            tiled.on_one_worker(worker, frames[first % len(frames)], tiling, postprocess)
        else:
            while not worker.batch.full:
                worker.add(frames[(first + len(worker.batch.transforms)) % len(frames)])
            worker.detect(postprocess)
        whole.append((time.perf_counter() - start) * 1e3)
        network.append(worker.runner.time_network())
    return network, whole


def summarize(turns: Turns, batch: int, against: tuple[str, Turns] | None) -> Latency:
    samples = np.concatenate(turns)
    p90, p99 = np.percentile(samples, [90, 99], method="inverted_cdf")  # real samples, as trtexec reports
    return Latency(
        median=float(np.median(samples)),
        p90=p90,
        p99=p99,
        images_per_second=batch * 1e3 / samples.mean(),
        samples=len(samples),
        quantiles=np.percentile(samples, range(0, 101, 5)).round(4).tolist(),
        ratio=_ratio(turns, *against) if against else None,
    )


def _ratio(turns: Turns, name: str, base: Turns) -> Ratio:
    """The median over rounds of this turn against the same round's base turn, with a bootstrap over rounds."""
    ratios = np.array([np.median(ours) / np.median(theirs) for ours, theirs in zip(turns, base, strict=True)])
    random = np.random.default_rng(0)
    low, high = np.percentile([np.median(random.choice(ratios, len(ratios))) for _ in range(_RESAMPLES)], [2.5, 97.5])
    return Ratio(to=name, value=float(np.median(ratios)), low=low, high=high)
