"""Gathering items that arrive one by one, from Triton's clients or from cameras, into runs of a static batch."""

import itertools
import threading
import time
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass
from typing import Generic, TypeVar

from tfexport.runtime.workers import WORKERS

T = TypeVar("T")

_PATIENCE = 0.1  # of the last run's time


@dataclass
class _Waiting(Generic[T]):
    kind: Hashable
    item: T
    since: float
    deadline: float


class Batcher(Generic[T]):
    """Calls `run` on other threads with up to `size` items of one kind, oldest first. `run` must not raise.

    A static batch costs the same half empty. So one that is not full waits for its earliest deadline, for the runs in
    progress, and then a little longer, for the clients that those have just answered.
    """

    def __init__(self, run: Callable[[list[T]], None], size: int) -> None:
        self._run, self._size = run, size
        self._waiting: dict[Hashable, _Waiting[T]] = {}  # by sender
        self._unreleased: set[Hashable] = set()
        self._running = 0
        self._last_run = self._last_end = 0.0
        self._closed = False
        self._changed = threading.Condition()
        self._threads = [threading.Thread(target=self._work, name="tfexport-run", daemon=True) for _ in range(WORKERS)]
        for thread in self._threads:
            thread.start()

    def add(self, kind: Hashable, item: T, sender: Hashable = None, wait: float = 0) -> None:
        """The item's deadline is `wait` seconds away.

        A named `sender` has one item waiting: a newer one takes its place in the queue. Once that runs, the sender's
        next one stays until `release`, so its results are in order and never pile up.
        """
        with self._changed:
            if sender in self._waiting:
                self._waiting[sender].item = item
                return
            now = time.perf_counter()
            self._waiting[_Anyone() if sender is None else sender] = _Waiting(kind, item, now, now + wait)
            self._changed.notify()

    def release(self, senders: Iterable[Hashable]) -> None:
        with self._changed:
            self._unreleased.difference_update(senders)
            self._changed.notify()

    def close(self) -> None:
        """Run what is ready, then stop."""
        with self._changed:
            self._closed = True
            self._changed.notify_all()
        for thread in self._threads:
            thread.join()

    def _work(self) -> None:
        while batch := self._take():
            start = time.perf_counter()
            self._run(batch)
            with self._changed:
                self._running -= 1
                self._last_end = time.perf_counter()
                self._last_run = self._last_end - start
            del batch  # it may be long until the next

    def _take(self) -> list[T]:
        with self._changed:
            while len(senders := self._next()) < self._size and not self._closed:
                if (left := self._time_left(senders)) is not None and left <= 0:
                    break
                self._changed.wait(left)
            self._running += bool(senders)
            self._unreleased.update(it for it in senders if not isinstance(it, _Anyone))
            batch = [self._waiting.pop(it).item for it in senders]
            if self._waiting:
                self._changed.notify()
            return batch

    def _next(self) -> list[Hashable]:
        ready = [(sender, it.kind) for sender, it in self._waiting.items() if sender not in self._unreleased]
        return list(itertools.islice((sender for sender, kind in ready if kind == ready[0][1]), self._size))

    def _time_left(self, senders: list[Hashable]) -> float | None:
        if self._running or not senders:
            return None
        patience = max(self._waiting[senders[0]].since, self._last_end) + _PATIENCE * self._last_run
        return max(patience, min(self._waiting[it].deadline for it in senders)) - time.perf_counter()


class _Anyone:
    """Stands for the sender of one item."""
