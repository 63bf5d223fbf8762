"""How each kind of model wants its frames fitted: letterboxed, or for a classifier cropped."""

from typing import Any

import cv2
import numpy as np

from tfexport.contract import Contract
from tfexport.images import Image
from tfexport.runtime.letterbox import Canvas, Placement, place


def canvas_for(contract: Contract, pixels: Image) -> Canvas:
    if contract.classifies:
        return CentreCrop(pixels)
    return Canvas(pixels, place(*contract.frame, contract.height, contract.width) if contract.frame else None)


class CentreCrop(Canvas):
    """Ultralytics' geometry. Its Pillow filter is matched to about a grey level, at a fraction of the time."""

    def _fit(self, frame: Image) -> Placement:
        (rows, columns), (height, width) = frame.shape[:2], self._pixels.shape[:2]
        scaled = [height, width]  # only a square input keeps the frame's proportions
        if height == width:
            scaled = [height * side // min(rows, columns) for side in (rows, columns)]
        top, left = round((scaled[0] - height) / 2), round((scaled[1] - width) / 2)
        # Shrinking must average: halve while that is cheap, and end on a triangle filter from twice the size.
        fine = 2 if rows > 1.25 * scaled[0] or columns > 1.25 * scaled[1] else 1
        source: Any = frame
        while source.shape[0] >= 4 * scaled[0] and source.shape[1] >= 4 * scaled[1]:
            source = cv2.resize(source, (source.shape[1] // 2, source.shape[0] // 2))
        source = cv2.resize(source, (fine * scaled[1], fine * scaled[0]))
        source = source[fine * top : fine * (top + height), fine * left : fine * (left + width)]
        if fine == 2:
            source = cv2.resize(cv2.GaussianBlur(source, (3, 3), 0), (width, height))
        np.copyto(self._pixels, source.reshape(self._pixels.shape))
        whole = Placement(rows, columns, rows, columns)
        whole.gain = np.array([width / columns, height / rows] * 2, np.float32)  # its answer is for all of the frame
        return whole
