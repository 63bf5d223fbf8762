"""A dataset's images as network inputs, a batch at a time."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from tfexport.artifact.contract import Contract
from tfexport.core.images import Image, read_for_model, read_image
from tfexport.core.prefetch import ahead
from tfexport.data.datasets import Sample
from tfexport.runtime.letterbox import FrameTransform
from tfexport.runtime.preprocessing import BatchFiller


@dataclass(frozen=True)
class Entry:
    sample: Sample
    transform: FrameTransform


@dataclass(frozen=True)
class Batch:
    pixels: Image
    entries: list[Entry]  # in a short batch, these repeat to fill the spare slots


def read_frame(sample: Sample, contract: Contract) -> Image:
    if sample.tile:
        return sample.tile()
    if sample.stand_in and contract.channels not in (1, 3):  # no photograph is multispectral, so it fills every band
        return np.repeat(read_image(sample.path, grey=True)[:, :, None], contract.channels, axis=2)
    return read_for_model(sample.path, contract.channels)


def batches(samples: Sequence[Sample], contract: Contract) -> Iterator[Batch]:
    """The next batch is decoded while the caller works on this one."""
    groups = (samples[start : start + contract.batch] for start in range(0, len(samples), contract.batch))
    return (batch.result() for _, batch in ahead(partial(_batch, contract), groups, workers=1))


def _batch(contract: Contract, samples: Sequence[Sample]) -> Batch:
    filler = BatchFiller(contract, pixels := np.empty(contract.input_shape, np.uint8))
    for sample in samples:
        filler.add(read_frame(sample, contract))
    entries = list(map(Entry, samples, filler.take()))
    for slot in range(len(entries), contract.batch):
        pixels[slot] = pixels[slot % len(entries)]
    return Batch(pixels, entries)


def pixels_of(samples: Sequence[Sample], contract: Contract) -> Iterator[Image]:
    return (batch.pixels for batch in batches(samples, contract))
