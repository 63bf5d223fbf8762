"""How each kind of model wants its frames fitted: letterboxed, or for a classifier cropped."""

from typing import Any

import cv2
import numpy as np

from tfexport.contract import Contract
from tfexport.images import Image
from tfexport.runtime.letterbox import Canvas, Placement, place

_BLUR = 0.6  # with the steps on either side of it, as wide as Pillow's filter
_LONGEST = 8  # times the short side; more of a thin strip would be enlarged only to be cut off


def canvas_for(contract: Contract, pixels: Image) -> Canvas:
    if contract.classifies:
        return CentreCrop(pixels)
    return Canvas(pixels, place(*contract.frame, contract.height, contract.width) if contract.frame else None)


class CentreCrop(Canvas):
    """Ultralytics' geometry. Its Pillow filter is matched to a grey level or two, at a fraction of the time."""

    def _fit(self, frame: Image) -> Placement:
        (rows, columns), (height, width) = frame.shape[:2], self._pixels.shape[:2]
        whole = Placement(rows, columns, rows, columns)
        whole.gain = np.array([width / columns, height / rows] * 2, np.float32)  # the answer is for all of the frame
        scaled = height, width
        if height == width:  # only a square input keeps the frame's proportions
            side = min(rows, columns)
            spare_rows, spare_columns = (max(it - _LONGEST * side, 0) // 2 for it in (rows, columns))
            frame = frame[spare_rows : rows - spare_rows, spare_columns : columns - spare_columns]
            scaled = height * frame.shape[0] // side, width * frame.shape[1] // side
        top, left = round((scaled[0] - height) / 2), round((scaled[1] - width) / 2)
        np.copyto(self._pixels, _resized(frame, scaled, top, left, height, width).reshape(self._pixels.shape))
        return whole


def _resized(image: Any, size: tuple[int, int], top: int, left: int, height: int, width: int) -> Any:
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
