"""Large JPEG files, without the BGR pixels that the network never sees."""

import contextlib
import io
from dataclasses import dataclass
from typing import Any

import cv2
import numpy as np
from PIL import ExifTags
from PIL.JpegImagePlugin import JpegImageFile

from tfexport.core.images import Image, decode_image
from tfexport.data.frames import MOST_FRAME_PIXELS, Reading
from tfexport.data.video.planes import planes_of
from tfexport.runtime.planes import Planes, Unconverted

_LARGE = 3  # times the network's input; below it, OpenCV is as fast
_REDUCED = {8: cv2.IMREAD_REDUCED_COLOR_8, 4: cv2.IMREAD_REDUCED_COLOR_4, 2: cv2.IMREAD_REDUCED_COLOR_2}
_TURNS = {1: 0, 3: 2, 6: 3, 8: 1}  # by EXIF orientation; the others are mirrored


@dataclass(frozen=True, eq=False)
class _Reduced(Unconverted):
    small: Image
    size: tuple[int, int]
    data: bytes

    @property
    def shape(self) -> tuple[int, int, int]:
        return (*self.size, 3)

    def bgr(self) -> Image:
        return decode_image(self.data, "a JPEG file")

    def resize_into(self, pixels: Image, interpolation: int) -> None:
        cv2.resize(self.small, pixels.shape[1::-1], dst=pixels)


def decode_jpeg(data: bytes, reading: Reading) -> Unconverted | None:
    """None for a small, unusual or damaged file, which OpenCV then reads or refuses."""
    try:
        header = JpegImageFile(io.BytesIO(data))
        turns = _TURNS.get(header.getexif().get(ExifTags.Base.Orientation, 1))
    except (OSError, SyntaxError, ValueError):
        return None
    if turns is None or header.mode != "RGB" or header.width * header.height > MOST_FRAME_PIXELS:
        return None
    size = header.size if turns % 2 else header.size[::-1]
    if reading.reduce_jpeg and (flag := next((it for by, it in _REDUCED.items() if reading.shrinks(*size, by)), 0)):
        small: Any = cv2.imdecode(np.frombuffer(data, np.uint8), flag)
        return None if small is None else _Reduced(small, size, data)
    wanted = reading.shrinks(*size, _LARGE) and not header.info.get("progressive")
    return _as_planes(data, header.size, turns) if wanted else None


def _as_planes(data: bytes, size: tuple[int, int], turns: int) -> Planes | None:
    import av

    decoder = av.CodecContext.create("mjpeg", "r")
    decoder.options = {"err_detect": "explode", "max_pixels": str(MOST_FRAME_PIXELS)}
    decoder.thread_count = 1  # several files are decoded at once
    with contextlib.suppress(av.FFmpegError):
        for frame in decoder.decode(av.Packet(data)):
            if frame.format.name in ("yuvj420p", "yuvj422p", "yuvj444p") and (frame.width, frame.height) == size:
                y, u, v = planes_of(frame)
                return Planes(y, u, v, full_range=True, turns=turns, chroma_filter=cv2.INTER_LINEAR)
    return None
