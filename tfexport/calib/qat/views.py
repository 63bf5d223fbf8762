"""New network inputs from few images. The teacher labels whatever it is shown, so any change is fair."""

from collections.abc import Iterator, Sequence

import cv2
import numpy as np

from tfexport.artifact.contract import Contract
from tfexport.calib.patterns import patterns
from tfexport.core.images import Image
from tfexport.data.datasets import Sample
from tfexport.data.feed import pixels_of

_MOSAICS = 0.5
_ZOOM = 0.5  # the most, as a logarithm
_PATTERNS = 0.02  # they keep awake the channels that the images leave quiet


def views(samples: Sequence[Sample], contract: Contract) -> Iterator[Image]:
    """Without end, in batches. The same images give the same views."""
    random, single = np.random.default_rng(0), contract.model_copy(update={"batch": 1})
    generated = [np.asarray(it[0]) for it in patterns(single)]

    def one() -> Image:
        if random.random() < _PATTERNS:
            return generated[random.integers(len(generated))]
        sample = samples[int(random.integers(len(samples)))]
        return _changed(next(pixels_of([sample], single))[0], random)

    def view() -> Image:
        result = one().copy()
        if random.random() < _MOSAICS:
            row, column = (int(side * random.uniform(0.3, 0.7)) for side in result.shape[:2])
            result[row:], result[:, column:] = one()[row:], one()[:, column:]
        return result

    while True:
        yield np.stack([view() for _ in range(contract.batch)])


def _changed(image: Image, random: np.random.Generator) -> Image:
    """Zoomed, moved, perhaps mirrored, and under other light."""
    size = np.array(image.shape[1::-1])
    zoom = np.exp(random.uniform(-_ZOOM, _ZOOM)) * np.array([random.choice([-1, 1]), 1])
    shift = size * (0.5 - zoom / 2 + random.uniform(-0.15, 0.15, 2))
    matrix, light = np.column_stack([np.diag(zoom), shift]), np.exp(random.uniform(-0.3, 0.2))
    planes = []
    for plane in cv2.split(image):
        moved = cv2.warpAffine(plane, matrix, tuple(size.tolist()), borderMode=cv2.BORDER_REFLECT)
        planes.append(cv2.convertScaleAbs(moved, alpha=light * np.exp(random.uniform(-0.05, 0.05))))
    return np.dstack(planes)
