"""PyAV's frames as arrays, with no copy."""

from typing import Any

import numpy as np

from tfexport.core.images import Image


def planes_of(frame: Any) -> list[Image]:
    """Y, U and V of an 8-bit frame."""
    rows = [np.frombuffer(it, np.uint8)[: it.height * it.line_size].reshape(it.height, -1) for it in frame.planes]
    if frame.format.name == "nv12":  # as NVDEC gives it
        pairs = rows[1][:, : 2 * frame.planes[1].width]
        return [rows[0][:, : frame.width], pairs[:, ::2], pairs[:, 1::2]]
    return [array[:, : it.width] for array, it in zip(rows, frame.planes, strict=True)]
