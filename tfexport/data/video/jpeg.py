"""Large JPEG files as planes: enlarging and converting their colours is a third or more of decoding them."""

import contextlib
import io

import cv2
from PIL import ExifTags
from PIL.JpegImagePlugin import JpegImageFile

from tfexport.data.frames import MOST_FRAME_PIXELS, Reading
from tfexport.data.video.planes import planes_of
from tfexport.runtime.planes import Planes

_LARGE = 3  # times the network's input; below it, OpenCV is as fast
_TURNS = {1: 0, 3: 2, 6: 3, 8: 1}  # by EXIF orientation; the others are mirrored


def decode_jpeg(data: bytes, reading: Reading) -> Planes | None:
    """None for a small, unusual or damaged file, which OpenCV then reads or refuses."""
    try:
        header = JpegImageFile(io.BytesIO(data))
        turns = _TURNS.get(header.getexif().get(ExifTags.Base.Orientation, 1))
    except (OSError, SyntaxError, ValueError):
        return None
    if turns is None or header.mode != "RGB" or header.info.get("progressive"):
        return None
    height, width = header.size if turns % 2 else header.size[::-1]
    return _decode(data, header.size, turns) if reading.as_planes(height, width, _LARGE) else None


def _decode(data: bytes, size: tuple[int, int], turns: int) -> Planes | None:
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
