"""Opening an address, and a live stream's frames as they arrive."""

import contextlib
import math
import ssl
import threading
import time
from collections import deque
from collections.abc import Generator, Iterator
from typing import Any

import av

from tfexport.core.errors import BadInput
from tfexport.data.addresses import Address
from tfexport.data.video.decoding import Decoder

_OPEN_SECONDS, _SILENT_SECONDS = 15, 5
_BEHIND_SECONDS = 0.5
_LONGEST_STEP = 2  # seconds; beyond it, the timestamps have jumped
_MOST_BACKLOG = 2000  # packets, for a stream whose key frames are not marked
_UNDECODABLE_SECONDS = 30  # longer than any camera goes without a key frame
_PLAYLISTS = ("dash", "hls")
_PROTOCOLS = "crypto,http,httpproxy,https,rtmp,rtmps,rtp,tcp,tls,udp"  # a playlist must not name a local file


Arrival = tuple[Any, float, int]  # a packet or a frame, its time, and how many before it were skipped


class Refused(BadInput):
    """Cameras lock an account after a few wrong passwords."""


def connect(address: Address) -> Any:
    """No error keeps FFmpeg's own, whose text has the password."""
    options = {"protocol_whitelist": _PROTOCOLS, "rtsp_flags": "prefer_tcp", "allowed_media_types": "video"}
    options |= {"tls_verify": "1", "fpsprobesize": "3"}
    if certificates := ssl.get_default_verify_paths().cafile:
        options["ca_file"] = certificates
    try:
        return av.open(address.url, options=options, timeout=(_OPEN_SECONDS, _SILENT_SECONDS))
    except av.FFmpegError as error:
        refused, reason = isinstance(error, av.HTTPUnauthorizedError | av.HTTPForbiddenError), _reason(error)
    if refused:
        raise Refused(f"{address} cannot be opened: {reason}.", "Check the user name and the password.")
    secure = address.scheme.endswith("s")
    remedy = "Check the address and the network." + secure * " SSL_CERT_FILE can name a certificate to trust."
    raise BadInput(f"{address} cannot be opened: {reason}.", remedy)


def is_recording(container: Any, address: Address) -> bool:
    """A file has a size, an index or a length, and a finished playlist has a length."""
    kind = container.format.name
    if not address.scheme.startswith("http") or kind == "mpjpeg":
        return False
    if kind in _PLAYLISTS:
        return bool(container.duration)
    has_length = kind.startswith(("matroska", "flv")) and container.duration
    return bool(has_length or (container.size or 0) > 0 or any(it.frames for it in container.streams.video))


def live_frames(container: Any, decoder: Decoder, stopped: threading.Event) -> Generator[Arrival, None, None]:
    """It ends with the stream."""
    backlog = _Backlog(container, decoder.stream, stopped)
    try:
        skipped, last = 0, time.monotonic()
        while (next_up := backlog.take()) is not None and time.monotonic() - last < _UNDECODABLE_SECONDS:
            packet, arrived, passed = next_up
            skipped += passed
            for frame in decoder.decode(packet):
                yield frame, arrived, skipped
                skipped, last = 0, time.monotonic()
    finally:
        backlog.close()


class _Backlog:
    """Takes packets off the network at once. If decoding falls behind, it skips to the newest key frame."""

    def __init__(self, container: Any, stream: Any, stopped: threading.Event) -> None:
        self._packets = deque[tuple[Any, float]]()
        self._skipped, self._ended = 0, False
        self._changed = threading.Condition()
        self._thread = threading.Thread(
            target=self._receive, args=(container, stream, stopped), name="tfexport-receive", daemon=True
        )
        self._thread.start()

    def take(self) -> Arrival | None:
        with self._changed:
            self._changed.wait_for(lambda: self._packets or self._ended)
            skipped, self._skipped = self._skipped, 0
            return (*self._packets.popleft(), skipped) if self._packets else None

    def close(self) -> None:
        self._ended = True
        self._thread.join()  # the container must outlive its last read

    def _receive(self, container: Any, stream: Any, stopped: threading.Event) -> None:
        try:
            with contextlib.suppress(av.FFmpegError, IndexError):
                packets = container.demux(stream)
                for packet in _paced(packets, stopped) if container.format.name in _PLAYLISTS else packets:
                    if self._ended or stopped.is_set():
                        break
                    if packet.size:
                        self._add(packet, time.time())
        finally:
            with self._changed:
                self._ended = True
                self._changed.notify()

    def _add(self, packet: Any, now: float) -> None:
        with self._changed:
            behind = self._packets and now - self._packets[0][1] > _BEHIND_SECONDS
            if (behind and packet.is_keyframe) or len(self._packets) >= _MOST_BACKLOG:
                self._skipped += len(self._packets)
                self._packets.clear()
            self._packets.append((packet, now))
            self._changed.notify()


def _paced(packets: Iterator[Any], stopped: threading.Event) -> Iterator[Any]:
    """A playlist comes seconds at a time, of which only the last frame would be the newest."""
    start = -math.inf
    for packet in packets:
        if packet.dts is not None:
            seconds, now = float(packet.dts * packet.time_base), time.monotonic()
            start = start if abs(start + seconds - now) < _LONGEST_STEP else now - seconds
            stopped.wait(start + seconds - now)
        yield packet


def _reason(error: Any) -> str:
    return "it does not answer" if isinstance(error, av.ExitError) else str(error.strerror)
