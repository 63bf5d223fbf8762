"""Overlapping the stages of a stream of frames, in order and in bounded memory."""

import itertools
import queue
import threading
from collections.abc import Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from tfexport.runtime.detections import Detections
from tfexport.runtime.lanes import LANES, Lane, LanePool
from tfexport.runtime.nms import Selection
from tfexport.runtime.sets import PoolSet


def stream(pools: PoolSet, frames: Iterable[Any], selection: Selection) -> Generator[Detections, None, None]:
    """One thread pulls and letterboxes frames; others run the network and NMS; the caller only collects."""
    source = iter(frames)
    held: list[Any] = []  # a frame for another size than the batch that it ended
    batches: queue.SimpleQueue[Future[list[Detections]] | BaseException | None] = queue.SimpleQueue()
    room = threading.Semaphore(LANES + 1)
    stopped = threading.Event()

    def detect(pool: LanePool, lane: Lane) -> list[Detections]:
        try:
            return lane.detect(selection)
        finally:
            pool.give_back(lane)

    def fill_one(workers: ThreadPoolExecutor) -> bool:
        """Send off one batch, and say whether more may follow."""
        for first in [held.pop()] if held else itertools.islice(source, 1):  # no lane waits for a batch to begin
            pool = pools.choose(first)
            lane = pool.take()
            try:
                for frame in itertools.chain([first], source):
                    if pools.choose(frame) is not pool:
                        held.append(frame)
                        return True
                    lane.add(frame)
                    if lane.full or stopped.is_set():
                        return True
            finally:  # frames that came before a bad one still get their results
                if lane.placements:
                    batches.put(workers.submit(detect, pool, lane))
                else:
                    pool.give_back(lane)
        return False

    def read() -> None:
        try:
            with ThreadPoolExecutor(LANES, "tfexport-detect") as workers:
                while room.acquire() and not stopped.is_set() and fill_one(workers):
                    pass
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
