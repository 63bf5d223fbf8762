"""Large labelled pictures, made by laying out a dataset's photographs."""

import itertools

import cv2
import numpy as np

from tfexport.core.images import read_image
from tfexport.data.labels import Labels


def walls(samples, side, height=2160, width=3840):
    """Endless pictures with their labels. Each photograph is scaled so that its longer side is `side`."""
    photographs = itertools.cycle(samples)
    while True:
        wall, parts = np.full((height, width, 3), 114, np.uint8), []
        for top, left in itertools.product(range(0, height - side + 1, side), range(0, width - side + 1, side)):
            image = read_image((sample := next(photographs)).path)
            labels, scale = sample.labels(*image.shape[:2]), side / max(image.shape)
            image = cv2.resize(
                image, None, fx=scale, fy=scale, interpolation=cv2.INTER_AREA if scale < 1 else cv2.INTER_CUBIC
            )
            wall[top : top + len(image), left : left + image.shape[1]] = image
            parts.append(
                (labels.xywh * scale + [left, top, 0, 0], labels.area * scale**2, labels.crowd, labels.class_id)
            )
        yield wall, Labels(*map(np.concatenate, zip(*parts, strict=True)))


def panning(samples, height):
    """A 16:9 camera that pans along a wall of the photographs."""
    width = height * 16 // 9
    wall, _ = next(walls(samples, height // 2, height, 4 * width))
    return (wall[:, left : left + width] for left in range(0, 3 * width, height // 180))


def twelve_megapixels(samples):
    """Enlarged, with a sensor's noise, so that their files are as large as a phone's."""
    noise = np.random.default_rng(0).normal(0, 3, (3000, 4000, 1)).astype(np.int16)
    for sample in samples:
        large = cv2.resize(read_image(sample.path), (4000, 3000), interpolation=cv2.INTER_CUBIC)
        yield (large + noise).clip(0, 255).astype(np.uint8)
