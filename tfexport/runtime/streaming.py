"""Overlapping the stages of a stream of frames, in order and in bounded memory."""

import queue
import threading
from collections.abc import Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from tfexport.runtime.detections import Detections
from tfexport.runtime.nms import PostprocessOptions
from tfexport.runtime.sets import MultiSizePool
from tfexport.runtime.workers import WORKERS, RunnerPool

_STALL_SECONDS = 0.25


class _Batch:
    """It runs when it is full, or when its source stalls: the worker that it holds may be needed by others."""

    def __init__(self, pool: RunnerPool, first: Any) -> None:
        self.pool, self._worker = pool, pool.take()
        self._changed, self.open = threading.Condition(), True
        try:
            self.add(first)
        except BaseException:
            pool.give_back(self._worker)
            raise

    def add(self, frame: Any) -> bool:
        """False if it comes too late."""
        with self._changed:
            if not self.open:
                return False
            self._worker.add(frame)
            self.open = not self._worker.batch.full
            self._changed.notify()
            return True

    def close(self) -> None:
        with self._changed:
            self.open = False
            self._changed.notify()

    def detect(self, postprocess: PostprocessOptions) -> list[Detections]:
        try:
            with self._changed:
                while self.open and self._changed.wait(_STALL_SECONDS):
                    pass
                self.open = False
            return self._worker.detect(postprocess)
        finally:
            self.pool.give_back(self._worker)


def stream(
    pools: MultiSizePool, frames: Iterable[Any], postprocess: PostprocessOptions
) -> Generator[Detections, None, None]:
    """One thread pulls and letterboxes frames; others run the network and NMS; the caller only collects."""
    source = iter(frames)
    batches: queue.SimpleQueue[Future[list[Detections]] | BaseException | None] = queue.SimpleQueue()
    room = threading.Semaphore(WORKERS)
    stopped = threading.Event()

    def fill(threads: ThreadPoolExecutor) -> None:
        batch = None
        try:
            for frame in source:  # no worker is held until a frame comes
                pool = pools.choose(frame)
                if not (batch and batch.pool is pool and batch.add(frame)):
                    if batch:
                        batch.close()
                        room.acquire()
                    if stopped.is_set():
                        return
                    batch = _Batch(pool, frame)
                    batches.put(threads.submit(batch.detect, postprocess))
                if not batch.open:
                    batch = None
                    room.acquire()
                if stopped.is_set():
                    return
        finally:  # frames that came before a bad one still get their results
            if batch:
                batch.close()

    def read() -> None:
        try:
            with ThreadPoolExecutor(WORKERS, "tfexport-detect") as threads:
                fill(threads)
            batches.put(None)
        except BaseException as error:
            batches.put(error)

    reader = threading.Thread(target=read, name="tfexport-read", daemon=True)
    reader.start()
    try:
        while (batch := batches.get()) is not None:
            if isinstance(batch, BaseException):
                raise batch
            yield from batch.result()
            room.release()
    finally:
        stopped.set()
        room.release()
        # The caller may release its camera next, so let a read finish; but a stalled one must not hang it.
        reader.join(timeout=2)
