"""Fitting frames into a batch as the contract says: letterboxed, stretched or cropped."""

from functools import lru_cache
from typing import Any

import cv2
import numpy as np

from tfexport.artifact.contract import Contract
from tfexport.core.images import Image
from tfexport.runtime.letterbox import FrameTransform, Preprocessor, in_graph

_BLUR = 0.6  # with the steps on either side of it, as wide as Pillow's filter
_LONGEST = 8  # times the short side; more of a thin strip would be enlarged only to be cut off


def preprocessor_for(contract: Contract, pixels: Image) -> Preprocessor:
    kind = CentreCrop if contract.preprocessing.resize == "crop" else Preprocessor
    return kind(pixels, contract.preprocessing, in_graph(contract))


class BatchFiller:
    """Fits frames into the slots of a batch, one after another."""

    def __init__(self, contract: Contract, pixels: Image) -> None:
        self._slots = [preprocessor_for(contract, image) for image in pixels]
        self.transforms: list[FrameTransform] = []

    @property
    def full(self) -> bool:
        return len(self.transforms) == len(self._slots)

    def add(self, frame: Image, in_place: bool = False) -> None:
        """A frame that is `in_place` has the input's size, and reaches the network by another way."""
        slot = self._slots[len(self.transforms)]
        self.transforms.append(slot.filled() if in_place else slot.draw(frame))

    def take(self) -> list[FrameTransform]:
        """Those of the frames so far. The next frame starts a new batch."""
        transforms, self.transforms = self.transforms, []
        return transforms


class CentreCrop(Preprocessor):
    """torchvision's Resize and CenterCrop. Pillow's filters are matched to a grey level or two."""

    def _fit(self, frame: Image) -> FrameTransform:
        (rows, columns), (height, width) = frame.shape[:2], self._pixels.shape[:2]
        whole = FrameTransform(rows, columns, rows, columns)
        whole.gain = np.array([width / columns, height / rows] * 2, np.float32)  # the answer is for all of the frame
        scaled = self._wanted.before_crop or (height, width)
        if isinstance(scaled, int):
            side = min(rows, columns)
            spare_rows, spare_columns = (max(it - _LONGEST * side, 0) // 2 for it in (rows, columns))
            frame = frame[spare_rows : rows - spare_rows, spare_columns : columns - spare_columns]
            scaled = scaled * frame.shape[0] // side, scaled * frame.shape[1] // side
        top, left = round((scaled[0] - height) / 2), round((scaled[1] - width) / 2)
        window = _FILTERS[self._wanted.interpolation](frame, scaled, top, left, height, width)
        np.copyto(self._pixels, window.reshape(self._pixels.shape))
        return whole


def _bilinear(image: Any, size: tuple[int, int], top: int, left: int, height: int, width: int) -> Any:
    """A window of the image at another size. Shrinking halves while it can, and ends on a triangle filter."""
    while True:
        halved = [
            given // 2 if given >= 4 * wanted else given for given, wanted in zip(image.shape, size, strict=False)
        ]
        if halved == list(image.shape[:2]):
            break
        image = cv2.resize(image, halved[::-1])
    y, x = (2 if given > 1.25 * wanted else 1 for given, wanted in zip(image.shape, size, strict=False))
    image = cv2.resize(image, (x * size[1], y * size[0]))[y * top : y * (top + height), x * left : x * (left + width)]
    return cv2.resize(cv2.GaussianBlur(image, (2 * x - 1, 2 * y - 1), _BLUR), (width, height))


def _opencv(image: Any, size: tuple[int, int], top: int, left: int, height: int, width: int) -> Any:
    """The window is cut first, and then resized with no antialiasing."""
    scale = min(image.shape[0] / size[0], image.shape[1] / size[1])
    rows, columns = round(height * scale), round(width * scale)
    y, x = (image.shape[0] - rows) // 2, (image.shape[1] - columns) // 2
    return cv2.resize(image[y : y + rows, x : x + columns], (width, height))


def _nearest(image: Any, size: tuple[int, int], top: int, left: int, height: int, width: int) -> Any:
    rows, columns = (
        _centres(given, wanted, first, count).astype(int)
        for given, wanted, first, count in zip(image.shape, size, (top, left), (height, width), strict=False)
    )
    return image[rows[:, None], columns]


def _bicubic(image: Any, size: tuple[int, int], top: int, left: int, height: int, width: int) -> Any:
    """OpenCV's is sharper and does not antialias. As in Pillow, columns come first and each pass is rounded."""
    for axis, first, count in ((1, left, width), (0, top, height)):
        taps, weights = _cubic_taps(image.shape[axis], size[axis], first, count)
        lines = np.ascontiguousarray(image.swapaxes(0, axis))
        total = sum(lines[tap] * weight[:, None, None] for tap, weight in zip(taps, weights, strict=True))
        image = np.rint(total).clip(0, 255).astype(np.uint8).swapaxes(0, axis)
    return image


@lru_cache(maxsize=64)
def _cubic_taps(given: int, wanted: int, first: int, count: int) -> tuple[Any, Any]:
    """Which lines each output line reads, and their weights: both [taps, count]."""
    centres, stretch = _centres(given, wanted, first, count), max(given / wanted, 1)
    taps = np.floor(centres - 2 * stretch + 0.5).astype(int) + np.arange(int(4 * stretch) + 1)[:, None]
    x = np.abs(taps + 0.5 - centres) / stretch
    weights = np.where(x < 1, (1.5 * x - 2.5) * x * x + 1, ((2.5 - 0.5 * x) * x - 4) * x + 2)
    weights *= (x < 2) & (taps >= 0) & (taps < given)
    return taps.clip(0, given - 1), (weights / weights.sum(axis=0)).astype(np.float32)


def _centres(given: int, wanted: int, first: int, count: int) -> Any:
    """Of the output's lines, in the input's."""
    return (np.arange(first, first + count) + 0.5) * (given / wanted)


_FILTERS = {"bilinear": _bilinear, "bicubic": _bicubic, "nearest": _nearest, "opencv": _opencv}
