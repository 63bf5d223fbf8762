"""From one video stream's packets to upright pictures: on NVDEC if it agrees with the CPU, or else on the CPU."""

from collections import deque
from typing import Any

import av
import numpy as np
from av.codec.hwaccel import HWAccel
from av.video.reformatter import VideoReformatter

from tfexport.core.errors import BadInput, Unavailable
from tfexport.core.images import require_bands
from tfexport.data.frames import MOST_FRAME_PIXELS, Reading
from tfexport.data.video.planes import planes_of
from tfexport.runtime.planes import LUMA_SHARES, Picture, Planes, turned

_PLANAR = ("yuv420p", "yuvj420p", "nv12")
_ON_NVDEC = ("av1", "h264", "hevc", "vp9")  # their decoders are exact, so the two can be compared
_FULL_RANGE = 2
_HDR = (16, 18)  # PQ and HLG, as phones record
_TO_SDR = {"dst_color_trc": 1, "dst_color_primaries": 1}  # BT.709
_MOST_TRIAL_PACKETS = 300
_USUAL_RATE = 30.0


class Decoder:
    def __init__(self, container: Any, name: str, reading: Reading, live: bool = False) -> None:
        self.stream = container.streams.best("video")
        if self.stream is None or self.stream.codec_context is None:
            raise BadInput(f"{name} has no video in a codec that FFmpeg knows.", "Convert it to H.264.")
        self._name, self._reading, self._codec = name, reading, self.stream.codec_context
        self._require_within_limit(self._codec)
        self.rate = frame_rate(self.stream.guessed_rate)
        self.faults = 0  # packets and frames with errors, from the first good frame on
        self._codec.thread_type = "SLICE" if live else "AUTO"  # each thread that takes whole frames delays them by one
        self._codec.thread_count = 1 if live else 0
        self._reformatter, self._trial = VideoReformatter(), deque[Any](maxlen=_MOST_TRIAL_PACKETS)
        self._turns = 0
        self._first: Any = None  # from the CPU: PyAV 17 drops the rotation and the colour space of NVDEC's frames

    def decode(self, packet: Any) -> list[Any]:
        try:
            frames = self._codec.decode(packet)
        except av.FFmpegError:
            self.faults += self._first is not None  # a recording may begin between key frames
            return []
        if self._first is None:
            self._trial.append(packet)
            if frames:
                self._first, self._turns = frames[0], round(frames[0].rotation / 90) % 4
                frames = self._choose_decoder(frames)
        self.faults += sum(it.is_corrupt for it in frames)
        return list(frames)

    @property
    def aspect(self) -> float:
        """An upright pixel's width over its height."""
        stored = float(self.stream.sample_aspect_ratio or 1)
        return 1 / stored if self._turns % 2 else stored

    def picture(self, frame: Any) -> Picture:
        self._require_within_limit(frame)
        first, turns = self._first, self._turns
        size = (frame.width, frame.height) if turns % 2 else (frame.height, frame.width)
        hdr = first.color_trc in _HDR
        if (
            frame.format.name in _PLANAR
            and first.colorspace in LUMA_SHARES
            and not hdr
            and self._reading.shrinks(*size, 2)
        ):
            y, u, v = planes_of(frame)
            return Planes(y, u, v, first.colorspace, first.color_range == _FULL_RANGE, turns)
        for name in ("colorspace", "color_range", "color_trc", "color_primaries"):
            setattr(frame, name, getattr(first, name))
        try:
            converted = self._reformatter.reformat(frame, format="bgr24", **(_TO_SDR if hdr else {"threads": 1}))
        except av.FFmpegError as error:
            cause = f"the {frame.format.name} frames of {self._name} cannot be converted: {error.strerror}."
            raise BadInput(cause, "Convert it to 8-bit H.264.") from None
        pixels: Picture = turned(converted.to_ndarray(), turns)
        require_bands(self._name, np.asarray(pixels), self._reading.channels)
        return pixels

    def _choose_decoder(self, frames: list[Any]) -> list[Any]:
        codec, where = self._codec.codec.canonical_name, "the CPU"
        wanted = self._reading.gpu is not None and codec in _ON_NVDEC and self._first.format.name in _PLANAR
        if wanted and (tried := self._try_nvdec(codec)):
            (self._codec, frames), where = tried, "NVDEC"
        self._trial.clear()
        self._reading.decoders.add(f"{codec} on {where}")
        return frames

    def _try_nvdec(self, codec: str) -> tuple[Any, list[Any]] | None:
        assert self._reading.gpu is not None
        try:
            decoder = nvdec(codec, self._reading.gpu)
            decoder.extradata = self._codec.extradata
            frames = [frame for packet in self._trial for frame in decoder.decode(packet)]
        except (av.FFmpegError, RuntimeError, ValueError, Unavailable):
            return None
        same = frames and frames[0].format.name == "nv12" and frames[0].pts == self._first.pts
        same = same and all(map(np.array_equal, planes_of(frames[0]), planes_of(self._first)))
        return (decoder, frames) if same else None

    def _require_within_limit(self, it: Any) -> None:
        if it.height * it.width > MOST_FRAME_PIXELS:
            raise BadInput(
                f"the frames of {self._name} are {it.height}x{it.width}, "
                f"past the limit of {MOST_FRAME_PIXELS:,} pixels.",
                "Scale the video down.",
            )


def frame_rate(stated: Any) -> float:
    """Cameras may state none, or their clock's."""
    return float(stated) if stated and 0 < float(stated) <= 1000 else _USUAL_RATE


def nvdec(codec: str, gpu: int) -> Any:
    from tfexport.runtime import cuda

    with cuda.using(gpu):  # or each video takes a context of its own, of some hundred megabytes
        hardware = HWAccel("cuda", allow_software_fallback=False, options={"current_ctx": "1"})
        return av.CodecContext.create(codec, "r", hwaccel=hardware)
