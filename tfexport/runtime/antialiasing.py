"""Pillow's bilinear filter, which widens as it shrinks. OpenCV has none such, and Pillow's own is slower.

A blur before OpenCV's resize comes within a third of a grey level, and that costs DETR over two points of agreement.
"""

from functools import lru_cache
from typing import Any

import cv2
import numpy as np

from tfexport.core.images import Image

_BITS = 8  # of a weight, so that a weighted sum of pixels fits 16
_IN_THE_CACHE = 2**16  # numbers


def resize(frame: Any, target: Image) -> None:
    """As in Pillow, columns come first and each pass is rounded."""
    rows, columns = target.shape[:2]
    while frame.shape[0] >= 4 * rows and frame.shape[1] >= 4 * columns:  # a wide filter over so many pixels is slow
        frame = cv2.resize(frame, (frame.shape[1] // 2, frame.shape[0] // 2))
    _resize_rows(_with_columns(frame, columns), target)


def filter_taps(given: int, wanted: int) -> tuple[Any, Any]:
    """Which lines each output line reads, and their weights: both [taps, wanted]."""
    centres, reach = (np.arange(wanted) + 0.5) * given / wanted - 0.5, max(given / wanted, 1)
    taps = np.floor(centres - reach).astype(int) + 1 + np.arange(int(np.ceil(2 * reach)))[:, None]
    weights = np.maximum(1 - np.abs(taps - centres) / reach, 0) * (taps >= 0) * (taps < given)
    return taps.clip(0, given - 1), (weights / weights.sum(axis=0)).astype(np.float32)


def _with_columns(image: Any, wanted: int) -> Any:
    rows, given = image.shape[:2]
    if given <= wanted:
        return image if given == wanted else cv2.resize(image, (wanted, rows), interpolation=cv2.INTER_LINEAR_EXACT)
    if given % wanted == 0:  # as from most cameras: all columns have the same weights
        step, odd = given // wanted, given // wanted % 2
        kernel = 1 - np.abs(np.arange(2 * step - odd) - step + (1 + odd) / 2) / step
        blurred = cv2.filter2D(image, -1, kernel[None] / step, anchor=(step // 2, 0), borderType=cv2.BORDER_REFLECT)
        return cv2.resize(blurred, (wanted, rows), interpolation=cv2.INTER_NEAREST)
    turned = np.empty((wanted, rows, *image.shape[2:]), np.uint8)
    _resize_rows(cv2.transpose(image), turned)
    return cv2.transpose(turned)


def _resize_rows(image: Any, target: Image) -> None:
    if len(image) <= len(target):
        cv2.resize(image, target.shape[1::-1], dst=target, interpolation=cv2.INTER_LINEAR_EXACT)
        return
    lines, (taps, weights) = image.reshape(len(image), -1), _in_integers(len(image), len(target))
    step = max(_IN_THE_CACHE // lines.shape[1], 1)
    for start in range(0, len(target), step):
        part = slice(start, start + step)
        terms = lines[taps[:, part]].astype(np.uint16)
        terms *= weights[:, part, None]
        total = terms.sum(axis=0, dtype=np.uint16, initial=1 << _BITS - 1)
        total >>= _BITS
        target[part] = total.reshape(-1, *target.shape[1:])


@lru_cache(maxsize=256)
def _in_integers(given: int, wanted: int) -> tuple[Any, Any]:
    """Each line's weights add up exactly, so a flat area stays as it is."""
    taps, weights = filter_taps(given, wanted)
    return taps, np.diff(np.rint(weights.cumsum(axis=0) * 2**_BITS), axis=0, prepend=0).astype(np.uint16)
