"""An annotated video: H.264 in MP4, which browsers play, with the source's own timing."""

import contextlib
from fractions import Fraction
from pathlib import Path
from typing import Any

import av
import numpy as np

from tfexport.data.frames import Frame
from tfexport.data.video.planes import planes_of
from tfexport.runtime.drawing import as_picture
from tfexport.runtime.planes import Planes, as_pixels, padded_to_even, turned

_TICKS = 90_000  # in a second
_X264 = "libx264", {"preset": "ultrafast", "crf": "29"}
_NVENC = "h264_nvenc", {"preset": "p2", "rc": "vbr", "cq": "29", "b": "0"}
_LIVE_THREADS = 2  # for each camera, of which there may be many


class VideoFile:
    """It raises OSError if the file cannot be written."""

    def __init__(self, path: Path, first: Frame, gpu: int | None) -> None:
        self.path, self._origin, self._last = path, first.time or 0, -1
        self._duration = round(_TICKS / first.rate)
        self._frame: Any = None
        self.canvas(first)
        if gpu is not None:
            with contextlib.suppress(OSError):  # many cards have no encoder, and the rest limit its sessions
                self._open(first, _NVENC[0], {**_NVENC[1], "gpu": str(gpu)})
                return
        self._open(first, *_X264)

    def _open(self, first: Frame, encoder: str, options: dict[str, str]) -> None:
        self.encoder = encoder
        with _as_os_error():
            self._container = av.open(f"file:{self.path}", "w", "mp4")
            self._stream: Any = self._container.add_stream(encoder, Fraction(first.rate).limit_denominator(1001))
            codec, frame = self._stream.codec_context, self._frame
            codec.width, codec.height, codec.pix_fmt, codec.options = frame.width, frame.height, "yuv420p", options
            codec.colorspace, codec.color_range = frame.colorspace, frame.color_range
            codec.time_base = self._stream.time_base = Fraction(1, _TICKS)
            codec.sample_aspect_ratio = Fraction(first.aspect).limit_denominator(1000)
            codec.thread_type, codec.thread_count = "FRAME", _LIVE_THREADS if first.live else 0
            codec.open()

    def canvas(self, frame: Frame) -> Planes:
        """An upright copy to draw on, which `write` encodes. The decoder still needs its own."""
        picture = frame.picture
        given = picture if isinstance(picture, Planes) else Planes.from_bgr(as_picture(as_pixels(picture)))
        y, u, v = (turned(it, given.turns) for it in (padded_to_even(given.y), given.u, given.v))
        if self._frame is None or (self._frame.height, self._frame.width) != y.shape:
            self._frame = av.VideoFrame(y.shape[1], y.shape[0], "yuv420p")
            self._frame.colorspace, self._frame.color_range = given.colour_space, 1 + given.full_range
            self._frame.time_base = Fraction(1, _TICKS)
        ours = planes_of(self._frame)
        for target, source in zip(ours, (y, u, v), strict=True):
            np.copyto(target, source)
        return Planes(ours[0], ours[1], ours[2], given.colour_space, given.full_range)

    def write(self, frame: Frame) -> None:
        self._frame.pts = self._last = max(round(((frame.time or 0) - self._origin) * _TICKS), self._last + 1)
        self._encode(self._frame)

    def close(self) -> None:
        with _as_os_error(), self._container:
            self._encode(None)

    def _encode(self, frame: Any) -> None:
        with _as_os_error():
            for packet in self._stream.encode(frame):
                packet.duration = self._duration  # it counts for the last one
                self._container.mux(packet)


@contextlib.contextmanager
def _as_os_error() -> Any:
    try:
        yield
    except (av.FFmpegError, ValueError) as error:
        raise OSError(getattr(error, "strerror", None) or "this FFmpeg has no such encoder") from error
