"""Many cameras and addresses at once on one detector, each at its own pace."""

import contextlib
import queue
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path

from tfexport.core.errors import BadInput
from tfexport.core.keywords import CallKeywords
from tfexport.data.cameras import Connection
from tfexport.data.frames import Frame, Input, Reading
from tfexport.data.reading import read_frames
from tfexport.data.results import Camera, Result, in_order
from tfexport.runtime.batching import Batcher
from tfexport.runtime.detections import Detections
from tfexport.runtime.detector import Detector

_LONGEST_WAIT = 0.05  # seconds, for other cameras to fill a batch
_SHARE_OF_A_FRAME = 0.7  # nor so long that the camera's next frame would replace it
_POLL_SECONDS = _SLOW_SECONDS = 0.1
_CLOSING_SECONDS = 1

_Batch = list[tuple[Frame, Detections]]


class LiveSources:
    """Any files among the inputs are read meanwhile, with no frame dropped."""

    def __init__(
        self,
        detector: Detector,
        inputs: Sequence[Input],
        reading: Reading,
        options: CallKeywords,
        unreadable: Callable[[BadInput], None],
    ) -> None:
        self._detector, self._options, self._unreadable = detector, options, unreadable
        self._stopped = threading.Event()
        self._ready: queue.SimpleQueue[_Batch | tuple[Result, threading.Event] | Exception] = queue.SimpleQueue()
        self._connections = {
            it.source: Connection(it, reading, self._stopped) for it in inputs if not isinstance(it.origin, Path)
        }
        self._size = min(detector.contract.batch, len(self._connections))
        self._batcher = Batcher(self._detect, self._size)
        self._threads = {
            self._start(partial(it.run, self._offer, self._hand_on)): it for it in self._connections.values()
        } | {self._start(partial(self._read_files, inputs, reading)): None}

    @property
    def cameras(self) -> list[Camera]:
        return [it.camera for it in self._connections.values() if not it.recorded]

    @property
    def reads_files(self) -> bool:
        return any(thread.is_alive() and (it is None or it.recorded) for thread, it in self._threads.items())

    def results(self) -> Iterator[Result | None]:
        """None now and then while nothing comes. It ends when all that remain are cameras that never answered."""
        held, slow = deque[str](), False
        while True:
            over = not any(thread.is_alive() and not (it and it.hopeless) for thread, it in self._threads.items())
            # For a slow caller, nothing is detected ahead, or it would be stale. The cameras then take turns.
            self._release(held, len(held) if not slow else self._size * self._ready.empty())
            try:
                ready = self._ready.get(not over, _POLL_SECONDS)
            except queue.Empty:
                if over:
                    return
                yield None
                continue
            if isinstance(ready, Exception):
                raise ready
            if isinstance(ready, tuple):
                ready[1].set()
                yield ready[0]
                continue
            held.extend(frame.input.source for frame, _ in ready)
            self._release(held, 0 if slow else len(held))
            start = time.monotonic()
            yield from (self._counted(frame, found) for frame, found in ready)
            slow = time.monotonic() - start > _SLOW_SECONDS

    def _release(self, held: deque[str], count: int) -> None:
        if sources := [held.popleft() for _ in range(min(count, len(held)))]:
            self._batcher.release(sources)

    def close(self) -> None:
        """A camera that is away now is reported. One that hangs in a read is left to its time limit."""
        for fault in [it.fault for it in self.cameras if it.fault]:
            self._unreadable(fault)
        self._stopped.set()
        self._batcher.close()
        deadline = time.monotonic() + _CLOSING_SECONDS
        for thread in self._threads:
            thread.join(max(deadline - time.monotonic(), 0))

    def _start(self, work: Callable[[], None]) -> threading.Thread:
        def guarded() -> None:
            try:
                work()
            except Exception as error:
                self._ready.put(error)

        (thread := threading.Thread(target=guarded, name="tfexport-source", daemon=True)).start()
        return thread

    def _read_files(self, inputs: Sequence[Input], reading: Reading) -> None:
        self._hand_on(read_frames([it for it in inputs if isinstance(it.origin, Path)], reading, self._unreadable))

    def _hand_on(self, frames: Iterator[Frame]) -> None:
        """A recording's results, each once the one before has been taken."""

        def readable() -> Iterator[Frame]:
            try:
                yield from frames
            except BadInput as error:
                self._unreadable(error)

        with contextlib.closing(in_order(self._detector, readable(), self._options)) as results:
            for result in results:
                self._ready.put((result, taken := threading.Event()))
                while not taken.wait(_POLL_SECONDS):
                    if self._stopped.is_set():
                        return

    def _offer(self, frame: Frame) -> None:
        decoding = max(time.time() - (frame.time or 0), 0)  # the wait counts from its arrival
        self._batcher.add(
            None, frame, frame.input.source, min(_LONGEST_WAIT, _SHARE_OF_A_FRAME / frame.rate) - decoding
        )

    def _detect(self, frames: list[Frame]) -> None:
        if self._stopped.is_set():
            return
        try:
            found = self._detector([it.picture for it in frames], **self._options)
            self._ready.put(list(zip(frames, found, strict=True)))
        except Exception as error:
            self._ready.put(error)

    def _counted(self, frame: Frame, found: Detections) -> Result:
        camera = self._connections[frame.input.source].camera
        dropped = frame.index - camera.frames - camera.dropped
        camera.frames, camera.dropped = camera.frames + 1, camera.dropped + dropped
        return Result(frame, found, dropped)
