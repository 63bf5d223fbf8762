"""Generated pictures of every colour, contrast and scale, which wake channels that the calibration images leave quiet.

A channel that answers to a class which those images lack would get a range fitted to its silence, and clip when the
class appears. No labels can say which channels those are, but most of them answer to something here.
"""

from collections.abc import Iterator

import cv2
import numpy as np

from tfexport.artifact.contract import Contract
from tfexport.core.images import Image

_POLYGONS = (12, 12, 40, 40, 120, 120, 400, 400)  # in each picture
PATTERNS = len(_POLYGONS)
_SMALLEST = 3  # pixels


def patterns(contract: Contract) -> Iterator[Image]:
    """In batches. The last repeats pictures to fill its slots."""
    batch, *shape = contract.input_shape
    for first in range(0, PATTERNS, batch):
        yield np.stack([_picture((first + slot) % PATTERNS, *shape) for slot in range(batch)])


def _picture(seed: int, height: int, width: int, channels: int) -> Image:
    """Polygons that cover each other, the largest first, on a grey or a coloured ground."""
    random, owners = np.random.default_rng(seed), np.zeros((height, width), np.int32)
    sizes = np.geomspace(_SMALLEST, max(height, width) / 4, 256)
    for index, size in enumerate(sorted(random.choice(sizes, _POLYGONS[seed]), reverse=True), 1):
        points = random.uniform(0, [width, height]) + random.normal(0, size, (random.integers(3, 9), 2))
        cv2.fillConvexPoly(owners, cv2.convexHull(points.astype(np.int32)), [index])
    colours = random.integers(0, 256, (_POLYGONS[seed] + 1, channels), np.uint8)
    if seed % 2 == 0:
        colours[0] = random.integers(60, 160)
    return np.asarray(colours[owners])
