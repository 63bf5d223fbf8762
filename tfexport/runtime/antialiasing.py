"""Pillow's bilinear filter, which widens as it shrinks. OpenCV's does not, and is three times as fast."""

from functools import lru_cache
from typing import Any

import cv2
import numpy as np

from tfexport.core.images import Image

_WIDEST_STEP = 0.5  # the variance of the blur 1 2 1


def shrink(frame: Any, target: Image) -> None:
    """A blur as wide as the filter is beyond OpenCV's, then OpenCV's. It is a grey level or so from Pillow."""
    rows, columns = target.shape[:2]
    while frame.shape[0] >= 4 * rows and frame.shape[1] >= 4 * columns:  # a wide blur of so many pixels is slow
        frame = cv2.resize(frame, (frame.shape[1] // 2, frame.shape[0] // 2))
    across, down = _blur(frame.shape[1], columns), _blur(frame.shape[0], rows)
    if len(across) + len(down) > 2:
        frame = cv2.sepFilter2D(frame, -1, across, down, borderType=cv2.BORDER_REFLECT)
    cv2.resize(frame, (columns, rows), dst=target)


def filter_taps(given: int, wanted: int) -> tuple[Any, Any]:
    """Which lines each output line reads, and their weights: both [taps, wanted]."""
    centres, reach = _centres(given, wanted), max(given / wanted, 1)
    taps = np.floor(centres - reach).astype(int) + 1 + np.arange(int(np.ceil(2 * reach)))[:, None]
    weights = np.maximum(1 - np.abs(taps - centres) / reach, 0) * (taps >= 0) * (taps < given)
    return taps.clip(0, given - 1), (weights / weights.sum(axis=0)).astype(np.float32)


def _centres(given: int, wanted: int) -> Any:
    return (np.arange(wanted) + 0.5) * given / wanted - 0.5


@lru_cache(maxsize=256)
def _blur(given: int, wanted: int) -> Any:
    kernel: Any = np.ones(1, np.float32)
    if given <= wanted:
        return kernel
    (taps, weights), phase = filter_taps(given, wanted), _centres(given, wanted) % 1
    spread = (weights * (taps - (weights * taps).sum(axis=0)) ** 2).sum(axis=0)
    variance = float(np.mean(spread - phase * (1 - phase)))
    while variance > 1e-3:
        step = min(variance, _WIDEST_STEP)
        kernel, variance = np.convolve(kernel, [step / 2, 1 - step, step / 2]), variance - step
    return kernel.astype(np.float32)
