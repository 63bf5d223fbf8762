"""The images of a search. One half chooses the winner, and the other confirms it."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Literal

import numpy as np

from tfexport.core.errors import BadInput
from tfexport.core.files import digest
from tfexport.core.images import image_size
from tfexport.data.datasets import Dataset

Half = Literal["choosing", "confirming"]

LEAST_IMAGES = 4
MOST_IMAGES = 2000


def halves(dataset: Dataset) -> dict[Half, Dataset]:
    if len(dataset.samples) < LEAST_IMAGES:
        raise BadInput(
            f"--data has too few images to choose on some and confirm on others: {len(dataset.samples)}.",
            f"Give at least {LEAST_IMAGES}, and a few hundred for figures that hold.",
        )
    drawn = [dataset.samples[it] for it in np.random.default_rng(0).permutation(len(dataset.samples))[:MOST_IMAGES]]
    return {"choosing": replace(dataset, samples=drawn[::2]), "confirming": replace(dataset, samples=drawn[1::2])}


def first(dataset: Dataset, count: int) -> Dataset:
    return replace(dataset, samples=dataset.samples[:count])


def stamps(images: Mapping[Half, Dataset]) -> list[object]:
    """They change with any image or label."""
    found: list[object] = []
    for sample in (it for half in images.values() for it in half.samples):
        found += [sample.path, sample.path.stat().st_mtime_ns]
        if sample.labels:
            labels = sample.labels(*image_size(sample.path))
            found.append(digest(labels.xywh.tobytes() + labels.class_id.tobytes()))
    return found
