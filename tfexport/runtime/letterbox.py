"""Fitting a frame into the network's input and boxes back into the frame, as Ultralytics does."""

import copy
from functools import lru_cache

import cv2
import numpy as np
from numpy.typing import NDArray

from tfexport.artifact.contract import Contract, Preprocessing, Resize
from tfexport.core.errors import BadInput
from tfexport.core.images import Image
from tfexport.runtime import antialiasing
from tfexport.runtime.planes import Picture, Unconverted


class FrameTransform:
    """Where a frame of one size lies in an input of another."""

    def __init__(
        self, frame_height: int, frame_width: int, height: int, width: int, resize: Resize = "letterbox"
    ) -> None:
        ratio = min(height / frame_height, width / frame_width)
        rows, columns = max(round(frame_height * ratio), 1), max(round(frame_width * ratio), 1)
        rows, columns = (height, width) if resize == "stretch" else (rows, columns)
        top, left = (0, 0) if resize == "corner" else ((height - rows) // 2, (width - columns) // 2)
        self.window = slice(top, top + rows), slice(left, left + columns)
        # At an odd whole factor, as from 1080p to 640, bilinear weights are 1 and 0: picking pixels is the same.
        factor = frame_height // rows
        picks = factor % 2 and (frame_height, frame_width) == (rows * factor, columns * factor)
        self.interpolation = cv2.INTER_NEAREST_EXACT if picks else cv2.INTER_LINEAR
        self.size = frame_height, frame_width
        self.offset = np.array([left, top] * 2, np.float32)
        self.gain = np.array([columns / frame_width, rows / frame_height] * 2, np.float32)
        self._limit = np.array([frame_width, frame_height] * 2, np.float32)
        self._in_input: FrameTransform | None = None

    @property
    def in_input(self) -> "FrameTransform":
        """Where the frame lies in the input tensor, before any letterbox in the graph."""
        return self._in_input or self

    def then(self, inner: "FrameTransform") -> "FrameTransform":
        """Where the frame lies once the graph has letterboxed its input again."""
        both = copy.copy(self)
        both.offset, both.gain, both._in_input = self.offset * inner.gain + inner.offset, self.gain * inner.gain, self
        return both

    def to_frame(self, points: NDArray[np.float32]) -> NDArray[np.float32]:
        """A new array of boxes or of points in the frame's pixels, clipped to it."""
        count = points.shape[-1]
        moved = points - self.offset[:count]
        moved /= self.gain[:count]
        return self.clip(moved)

    def clip(self, points: NDArray[np.float32]) -> NDArray[np.float32]:
        np.maximum(points, 0, out=points)
        return np.minimum(points, self._limit[: points.shape[-1]], out=points)


place = lru_cache(maxsize=256)(FrameTransform)


def in_graph(contract: Contract) -> FrameTransform | None:
    """Where the graph puts its input, if it takes whole frames."""
    return contract.frame and place(*contract.frame, contract.height, contract.width, contract.preprocessing.resize)


def takes_planes(contract: Contract) -> bool:
    """Whether its resizing is plain bilinear, which gives the same on Y, U and V as on colours."""
    return contract.channels == 3 and contract.preprocessing.resize != "crop" and not contract.preprocessing.antialias


class Preprocessor:
    """One image of a runner's input, which frames are resized straight into."""

    def __init__(self, pixels: Image, wanted: Preprocessing, inner: FrameTransform | None = None) -> None:
        """`inner` is the graph's own letterbox, if it has one."""
        self._pixels, self._wanted, self._inner = pixels, wanted, inner
        self._transform: FrameTransform | None = None
        self._converted: Image | None = None

    def draw(self, frame: Picture) -> FrameTransform:
        if isinstance(frame, Unconverted):
            window, transform = self._window_for(frame)
            frame.resize_into(window, transform.interpolation)
            return self._seen(transform)
        return self._seen(self._fit(self._with_our_channels(checked(frame))))

    def filled(self) -> FrameTransform:
        """The transform of a frame that is the input itself."""
        return self._seen(place(*self._pixels.shape[:2], *self._pixels.shape[:2]))

    def _seen(self, transform: FrameTransform) -> FrameTransform:
        return transform.then(self._inner) if self._inner else transform

    def _window_for(self, frame: Picture) -> tuple[Image, FrameTransform]:
        transform = place(*frame.shape[:2], *self._pixels.shape[:2], self._wanted.resize)
        if transform is not self._transform:  # a camera's frames leave the border as it is
            self._pad(transform)
            self._transform = transform
        return self._pixels[transform.window], transform

    def _fit(self, frame: Image) -> FrameTransform:
        window, transform = self._window_for(frame)
        if window.shape == frame.shape:
            np.copyto(window, frame)
        elif self._wanted.antialias:
            antialiasing.resize(frame, window)
        else:
            cv2.resize(frame, window.shape[1::-1], dst=window, interpolation=transform.interpolation)
        return transform

    def _pad(self, transform: FrameTransform) -> None:
        if self._pixels[transform.window].shape == self._pixels.shape:
            return
        if isinstance(padding := self._wanted.padding, int):
            self._pixels.fill(padding)
        else:
            self._pixels[:] = np.full(self._pixels.shape[1:], padding, np.uint8)  # whole rows are copied fastest

    def _with_our_channels(self, frame: Image) -> Image:
        given, wanted = frame.shape[2], self._pixels.shape[2]
        if given == wanted:
            return frame
        if {given, wanted} != {1, 3}:
            raise BadInput(
                f"the frame has shape {frame.shape}, but this model takes {wanted} channels.",
                "Pass [height, width, 3] BGR or [height, width] grey: channels last, no alpha."
                if wanted in (1, 3)
                else f"Pass [height, width, {wanted}].",
            )
        shape = (*frame.shape[:2], wanted)
        if self._converted is None or self._converted.shape != shape:
            self._converted = np.empty(shape, np.uint8)
        cv2.cvtColor(frame, cv2.COLOR_GRAY2BGR if given == 1 else cv2.COLOR_BGR2GRAY, dst=self._converted)
        return self._converted


def checked(frame: object) -> Image:
    if not isinstance(frame, np.ndarray):
        hint = " (cv2.imread returns None for a file that it cannot read)" if frame is None else ""
        raise BadInput(
            f"a frame is a NumPy array, a tensor, a Pillow image or a path, not {type(frame).__name__}{hint}.",
            "Pass uint8 BGR pixels, as cv2.imread returns them.",
        )
    if frame.dtype != np.uint8:
        raise BadInput(f"the frame is {frame.dtype}, not uint8.", "Pass unscaled pixels, from 0 to 255, as uint8.")
    if frame.ndim not in (2, 3) or frame.size == 0:
        raise BadInput(
            f"the frame has shape {frame.shape}.",
            "Pass a non-empty [height, width, 3] or [height, width] array, or a list of them.",
        )
    return frame if frame.ndim == 3 else frame[:, :, None]
