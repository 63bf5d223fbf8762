"""One camera or address, kept open: it connects, hands on its frames, and connects again."""

import contextlib
import itertools
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

import cv2

from tfexport.core.errors import BadInput
from tfexport.core.images import MOST_IMAGE_BYTES, require_bands
from tfexport.data.addresses import Address, Device
from tfexport.data.downloads import downloaded
from tfexport.data.frames import Frame, Input, Reading
from tfexport.data.reading import decode_picture
from tfexport.data.results import Camera
from tfexport.data.video import network, recordings
from tfexport.data.video.decoding import Decoder, frame_rate

_FIRST_PAUSE, _LONGEST_PAUSE = 0.25, 4  # seconds before the next try
_AWAY_SECONDS = 5


class Connection:
    def __init__(self, item: Input, reading: Reading, stopped: threading.Event) -> None:
        self._item, self._reading, self._stopped = item, reading, stopped
        self._camera, self._last_frame = Camera(item.source), time.monotonic()
        self._fault: BadInput | None = None
        self.received = 0  # frames, dropped ones included
        self.recorded = not item.moving  # whether it has turned out to be a file

    @property
    def camera(self) -> Camera:
        silent = time.monotonic() - self._last_frame > _AWAY_SECONDS
        if not self._stopped.is_set():  # afterwards, it stays as it was
            self._camera.fault = self._fault or (self._no_frames() if silent else None)
        return self._camera

    @property
    def hopeless(self) -> bool:
        """Whether it has failed and never gave a frame."""
        return self._fault is not None and not (self.received or self.recorded)

    def run(self, live: Callable[[Frame], None], recording: Callable[[Iterator[Frame]], None]) -> None:
        """Until it is stopped. A recording is read once."""
        pause = _FIRST_PAUSE
        while not self._stopped.is_set():
            before, fault = self.received, None
            try:
                for count, frame in enumerate(self._frames(recording)):
                    self._camera.reconnections += bool(before and not count)
                    self._fault, self._last_frame, pause = None, time.monotonic(), _FIRST_PAUSE
                    live(frame)
            except BadInput as error:
                fault = error
            if self.received == before and not (self.recorded or self._stopped.is_set()):
                self._fault = fault or self._no_frames()
            if self.recorded or (isinstance(fault, network.Refused) and not self.received):
                return
            self._stopped.wait(pause)
            pause = min(2 * pause, _LONGEST_PAUSE)

    def _no_frames(self) -> BadInput:
        return BadInput(f"camera {self._item.source} gives no frames.", "Check that it is connected and not in use.")

    def _frames(self, recording: Callable[[Iterator[Frame]], None]) -> Iterator[Frame]:
        origin = self._item.origin
        if isinstance(origin, Device):
            yield from self._from_device(origin)
            return
        assert isinstance(origin, Address)
        if origin.is_image:
            recording(self._from_image(origin))
            return
        with network.connect(origin) as container:
            if not self.received and network.is_recording(container, origin):
                self.recorded = True
                recording(self._from_recording(container, origin))
                return
            decoder = Decoder(container, self._item.source, self._reading, live=True)
            with contextlib.closing(network.live_frames(container, decoder, self._stopped)) as frames:
                for frame, arrived, skipped in frames:
                    yield self._numbered(decoder.picture(frame), arrived, decoder.rate, skipped, decoder.aspect)

    def _from_recording(self, container: Any, address: Address) -> Iterator[Frame]:
        frames = recordings.frames_of(container, self._item, self._reading)
        try:
            first = next(frames)
        except BadInput:  # an MP4 with its index at the end, from a server that cannot seek
            with downloaded(address) as copy:
                yield from recordings.from_opened(copy, self._item, self._reading)
        else:
            yield from itertools.chain([first], frames)

    def _from_image(self, address: Address) -> Iterator[Frame]:
        with downloaded(address, MOST_IMAGE_BYTES) as copy:
            picture = decode_picture(copy.read(), self._item.source, self._reading)
        yield Frame(self._item, picture)

    def _from_device(self, device: Device) -> Iterator[Frame]:
        """OpenCV knows each system's way to its cameras, and PyAV's wheels do not."""
        capture = cv2.VideoCapture(device.name)
        try:
            rate = frame_rate(capture.get(cv2.CAP_PROP_FPS))
            while not self._stopped.is_set() and (read := capture.read())[0]:
                require_bands(f"camera {device}", read[1], self._reading.channels)
                self._reading.decoders.add("OpenCV on the CPU")
                yield self._numbered(read[1], time.time(), rate)
        finally:
            capture.release()

    def _numbered(self, picture: Any, arrived: float, rate: float, skipped: int = 0, aspect: float = 1) -> Frame:
        self.received += skipped + 1
        return Frame(self._item, picture, self.received - 1, round(arrived, 3), rate, 0, True, aspect)
