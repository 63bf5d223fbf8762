"""Opening an address, and a live stream's frames as they arrive."""

import base64
import contextlib
import shutil
import ssl
import string
import tempfile
import threading
import time
from collections import deque
from collections.abc import Generator, Iterator
from http.client import HTTPException
from typing import Any
from urllib.parse import quote, unquote_to_bytes, urlsplit
from urllib.request import Request, urlopen

import av

from tfexport.core.errors import BadInput, summary
from tfexport.data.addresses import Address
from tfexport.data.video.decoding import Decoder

_OPEN_SECONDS, _SILENT_SECONDS = 15, 5
_BEHIND_SECONDS = 0.5
_MOST_BACKLOG = 2000  # packets, for a stream whose key frames are not marked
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


@contextlib.contextmanager
def downloaded(address: Address) -> Iterator[Any]:
    """The video, from a temporary copy."""
    parts = urlsplit(address.url)
    account, _, host = parts.netloc.rpartition("@")
    request = Request(quote(parts._replace(netloc=host).geturl(), safe=string.punctuation))
    if account:
        request.add_unredirected_header(
            "Authorization", f"Basic {base64.b64encode(unquote_to_bytes(account)).decode()}"
        )
    with tempfile.TemporaryFile() as copy:
        try:
            with urlopen(request, timeout=_OPEN_SECONDS) as response:
                shutil.copyfileobj(response, copy)
            copy.seek(0)
            container = av.open(copy, "r")
        except (OSError, HTTPException, av.FFmpegError) as error:
            raise BadInput(f"{address} cannot be read: {summary(error)}.", "Download it, and pass the file.") from None
        with container:
            yield container


def is_recording(container: Any, address: Address) -> bool:
    """A file has a size or an index, and a finished playlist has a length."""
    kind = container.format.name
    if not address.scheme.startswith("http") or kind == "mpjpeg":
        return False
    if kind in ("hls", "dash"):
        return bool(container.duration)
    return bool(address.is_image or container.size > 0 or any(it.frames for it in container.streams.video))


def live_frames(container: Any, decoder: Decoder, stopped: threading.Event) -> Generator[Arrival, None, None]:
    """It ends with the stream."""
    backlog = _Backlog(container, decoder.stream, stopped)
    try:
        skipped = 0
        while (next_up := backlog.take()) is not None:
            packet, arrived, passed = next_up
            skipped += passed
            for frame in decoder.decode(packet):
                yield frame, arrived, skipped
                skipped = 0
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
                for packet in container.demux(stream):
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


def _reason(error: Any) -> str:
    return "it does not answer" if isinstance(error, av.ExitError) else str(error.strerror)
