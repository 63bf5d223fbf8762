"""A picture as video and JPEG decoders give it, so that only what the network sees is converted to BGR."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import cache
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from tfexport.core.images import Image

BT601 = 6
# Red's and blue's shares of the luma, by H.273's number for the colour space. 2 is "unspecified".
LUMA_SHARES = {1: (0.2126, 0.0722), 2: (0.299, 0.114), 5: (0.299, 0.114), BT601: (0.299, 0.114), 9: (0.2627, 0.0593)}
_TURNS = {1: cv2.ROTATE_90_COUNTERCLOCKWISE, 2: cv2.ROTATE_180, 3: cv2.ROTATE_90_CLOCKWISE}


class Unconverted(ABC):
    """A colour picture that can be resized for less than it takes to get all of its pixels."""

    @property
    @abstractmethod
    def shape(self) -> tuple[int, int, int]: ...

    @abstractmethod
    def bgr(self) -> Image: ...

    @abstractmethod
    def resize_into(self, pixels: Image, interpolation: int) -> None: ...


@dataclass(frozen=True, eq=False)
class Planes(Unconverted):
    """8-bit Y, U and V. The last two may be smaller."""

    y: Image
    u: Image
    v: Image
    colour_space: int = BT601
    full_range: bool = False
    turns: int = 0  # quarter turns anticlockwise that make it upright
    chroma_filter: int = cv2.INTER_NEAREST_EXACT  # as its own decoder enlarges U and V

    @classmethod
    def from_bgr(cls, pixels: Image) -> "Planes":
        even = padded_to_even(pixels)
        height, width = even.shape[:2]
        stacked: Any = cv2.cvtColor(even, cv2.COLOR_BGR2YUV_I420)
        return cls(stacked[:height], *stacked[height:].reshape(2, height // 2, width // 2))

    @property
    def shape(self) -> tuple[int, int, int]:
        height, width = self.y.shape
        return (width, height, 3) if self.turns % 2 else (height, width, 3)

    def bgr(self) -> Image:
        self.resize_into(pixels := np.empty(self.shape, np.uint8), cv2.INTER_LINEAR)
        return pixels

    def resize_into(self, pixels: Image, interpolation: int) -> None:
        size = pixels.shape[:2] if self.turns % 2 else pixels.shape[1::-1]
        filters = (self.y, interpolation), (self.u, self.chroma_filter), (self.v, self.chroma_filter)
        merged = cv2.merge([turned(_resized(it, size[0], size[1], how), self.turns) for it, how in filters])
        cv2.transform(merged, _to_bgr(self.colour_space, self.full_range), dst=pixels)

    def colour(self, bgr: tuple[int, int, int]) -> list[int]:
        """Its Y, U and V in this picture."""
        return _to_yuv(bgr, self.colour_space, self.full_range)


Picture = Image | Unconverted


def as_pixels(picture: Picture) -> Image:
    return picture.bgr() if isinstance(picture, Unconverted) else picture


def turned(pixels: Any, turns: int) -> Any:
    return cv2.rotate(pixels, _TURNS[turns]) if turns else pixels


def padded_to_even(pixels: Any) -> Any:
    below, right = (side % 2 for side in pixels.shape[:2])
    return cv2.copyMakeBorder(pixels, 0, below, 0, right, cv2.BORDER_REPLICATE) if below or right else pixels


def _resized(plane: Image, width: int, height: int, interpolation: int) -> Any:
    if plane.shape == (height, width):
        return plane
    # From 1080p to 640, whole pixels are picked out of each three. OpenCV splits channels three times as fast.
    if interpolation == cv2.INTER_NEAREST_EXACT and 2 * plane.shape[1] in (6 * width, 3 * width):
        rows = plane[(2 * np.arange(height) + 1) * len(plane) // (2 * height)]
        first, second, third = cv2.split(rows.reshape(height, -1, 3))
        return second if second.shape[1] == width else cv2.merge([first, third]).reshape(height, width)
    return cv2.resize(plane, (width, height), interpolation=interpolation)


@cache
def _to_bgr(colour_space: int, full_range: bool) -> NDArray[np.float64]:
    """[3, 4]: a matrix and an offset."""
    red, blue = LUMA_SHARES[colour_space]
    green, u, v = 1 - red - blue, 2 * (1 - blue), 2 * (1 - red)
    matrix = np.array([[1, u, 0], [1, -u * blue / green, -v * red / green], [1, 0, v]])
    matrix *= 1 if full_range else [255 / 219, 255 / 224, 255 / 224]
    return np.column_stack([matrix, -matrix @ [0 if full_range else 16, 128, 128]])


@cache
def _to_yuv(bgr: tuple[int, int, int], colour_space: int, full_range: bool) -> list[int]:
    affine = _to_bgr(colour_space, full_range)
    return [round(it) for it in np.linalg.solve(affine[:, :3], bgr - affine[:, 3]).clip(0, 255)]
