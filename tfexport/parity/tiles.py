"""Checking with `--tile`: parity on the tiles that the network will see, and accuracy after they are merged."""

from collections.abc import Iterator
from dataclasses import replace
from functools import lru_cache, partial

from tfexport.artifact.contract import Contract
from tfexport.artifact.manifest import Check, Measure
from tfexport.core.images import Image, image_size
from tfexport.core.progress import Progress
from tfexport.data.datasets import Dataset
from tfexport.data.feed import read_frame
from tfexport.parity.accuracy import LABEL_MEASURES, label_meter
from tfexport.parity.agreement import POSTPROCESS
from tfexport.parity.comparison import label_measures
from tfexport.runtime import tiled
from tfexport.runtime.runner import Runner
from tfexport.runtime.tiles import Tiling, Window, view
from tfexport.runtime.workers import Worker


def as_tiles(dataset: Dataset, tiling: Tiling, contract: Contract) -> Dataset:
    """Without labels, which are for whole pictures."""

    @lru_cache(maxsize=1)
    def picture(index: int) -> Image:
        return read_frame(dataset.samples[index], contract)

    def tile(index: int, window: Window) -> Image:
        return view(picture(index), window)

    tiles = [
        replace(sample, labels=None, tile=partial(tile, index, window))
        for index, sample in enumerate(dataset.samples)
        for window in tiling.windows(*image_size(sample.path))
    ]
    return replace(dataset, samples=tiles)


def with_tiled_accuracy(check: Check, runner: Runner, dataset: Dataset, tiling: Tiling, progress: Progress) -> Check:
    """Its mAP becomes that of the merged tiles. A failure stays."""
    kept = [it for it in check.measures if it.name not in LABEL_MEASURES or not it.passed]
    return check.model_copy(update={"measures": (*kept, *_accuracy(runner, dataset, tiling, progress))})


def _accuracy(runner: Runner, dataset: Dataset, tiling: Tiling, progress: Progress) -> Iterator[Measure]:
    if not (meter := label_meter(runner.contract, dataset)):
        return
    worker = Worker(runner)
    for done, sample in enumerate(dataset.samples):
        progress("Measuring accuracy in tiles", done, len(dataset.samples))
        meter.add_labelled(
            sample, tiled.on_one_worker(worker, read_frame(sample, runner.contract), tiling, POSTPROCESS)
        )
    yield from meter.measures()
    whole = label_measures(runner, dataset, progress)
    yield from (Measure(name="mAP without tiles", value=it.value) for it in whole if it.name == "mAP")
