"""Every frame of a video that has an end, with its own time, and an error if any is missing."""

import contextlib
import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

import av

from tfexport.core.errors import BadInput
from tfexport.core.files import reading as reading_file
from tfexport.core.files import require_file
from tfexport.data.frames import Frame, Input, Reading
from tfexport.data.video.decoding import Decoder

_STATE_THEIR_LENGTH = ("avi", "flv", "matroska", "mov")  # for other containers, FFmpeg estimates it
_SLACK_SECONDS = 0.5
_REMEDY = "Copy it again, or convert it to H.264."


def from_file(item: Input, reading: Reading) -> Iterator[Frame]:
    require_file(path := Path(item.source))
    with reading_file(path):
        path.open("rb").close()
    yield from from_opened(f"file:{path}", item, reading)  # or a name with a colon is a protocol


def from_opened(file: str | IO[bytes], item: Input, reading: Reading) -> Iterator[Frame]:
    try:
        container = av.open(file, "r")
    except av.FFmpegError as error:
        raise BadInput(f"{item.source} is damaged, or not a video: {error.strerror}.", _REMEDY) from error
    with container:
        yield from frames_of(container, item, reading)


def frames_of(container: Any, item: Input, reading: Reading) -> Iterator[Frame]:
    decoder, packets = Decoder(container, item.source, reading), _Packets(container)
    stream, count = decoder.stream, 0
    clock = _Clock(float(stream.time_base), decoder.rate, by_dts=container.format.name == "avi")
    total = round(packets.stated_seconds(stream) * decoder.rate)
    for packet in itertools.chain(packets.of(stream), [None]):
        for frame in decoder.decode(packet):
            yield Frame(
                item, decoder.picture(frame), count, clock.time(frame), decoder.rate, total, aspect=decoder.aspect
            )
            count += 1
    stated = packets.stated_seconds(stream)
    if not count:
        fault = "no frame could be decoded"
    elif stated - packets.seconds > max(_SLACK_SECONDS, 2 / decoder.rate, 2 * packets.longest_gap):
        fault = f"it ends after {packets.seconds:.1f} of its {stated:.1f} seconds"
    elif packets.error and not stated:  # a server that states no size ends by hanging up
        fault = f"reading stopped after {count} frames ({packets.error})"
    elif decoder.faults:
        fault = f"{count} frames were read, with errors in {decoder.faults}"
    else:
        return
    raise BadInput(f"{item.source} is damaged: {fault}.", _REMEDY)


class _Packets:
    """Notes how far any stream reaches, since the sound may be longer than the picture."""

    def __init__(self, container: Any) -> None:
        self._container = container
        self.seconds = self.longest_gap = 0.0
        self.error: str | None = None

    def of(self, stream: Any) -> Iterator[Any]:
        bases = {it.index: float(it.time_base or 0) for it in self._container.streams}
        start = min((self._container.start_time or 0) / av.time_base, 0)
        try:
            with contextlib.suppress(IndexError):  # PyAV, when a stream appears in mid-file
                for packet in self._container.demux():
                    if (stamp := packet.dts if packet.pts is None else packet.pts) is not None:
                        end = (stamp + (packet.duration or 0)) * bases[packet.stream_index] - start
                        self.longest_gap = max(self.longest_gap, end - self.seconds) if self.seconds else 0
                        self.seconds = max(self.seconds, end)
                    if packet.size and packet.stream_index == stream.index:
                        yield packet
        except av.FFmpegError as error:
            self.error = error.strerror

    def stated_seconds(self, stream: Any) -> float:
        kind = self._container.format.name.partition(",")[0]
        if kind == "avi":  # FFmpeg shortens the duration of a cut file, but not its count
            return float(stream.frames * stream.time_base)
        return float((self._container.duration or 0) / av.time_base) if kind in _STATE_THEIR_LENGTH else 0


class _Clock:
    """Seconds from the first frame. Where timestamps are missing or start again, it goes on at the frame rate."""

    def __init__(self, base: float, rate: float, by_dts: bool) -> None:
        self._base, self._step, self._by_dts = base, 1 / rate, by_dts  # AVI stores no presentation times
        self._last, self._origin = -self._step, float("inf")

    def time(self, frame: Any) -> float:
        stamp = frame.dts if self._by_dts else frame.pts
        if stamp is not None and stamp * self._base - self._origin > self._last:
            self._last = stamp * self._base - self._origin
        else:
            self._last += self._step
            self._origin = self._origin if stamp is None else stamp * self._base - self._last
        return round(self._last, 6)
