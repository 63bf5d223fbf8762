"""Ctrl-C, raised only where Python can unwind.

Inside an import, it aborts PyTorch or comes out as another error. In a callback from TensorRT, it is lost.
"""

import _thread
import contextlib
import os
import signal
import sys
import threading
import time
import traceback
from collections.abc import Iterator
from types import FrameType
from typing import Any

from tfexport.errors import Interrupted

_UNSAFE_MODULES = ("importlib._bootstrap", "tfexport.engines.builder")  # the builder stops through `check`
_UNSAFE_FUNCTIONS = (("tfexport.store", "_commit"),)  # a moment's work, which leaves a mixed set if cut short
_RETRY_SECONDS = 0.02
_ECHO_SECONDS = 0.5  # wrappers such as `timeout` send the signal twice


class Interrupt:
    def __init__(self) -> None:
        self.pressed_at: float | None = None
        self._retrying = self._raised = self._over = False

    def check(self) -> None:
        """A safe point. It also raises again what another library swallowed."""
        if self.pressed_at is not None:
            self._raised = True
            raise KeyboardInterrupt

    def settle(self) -> None:
        """At a job's end: one that was put off until now still counts, and one that the job dealt with does not."""
        if not self._raised:
            self.check()

    def _handle(self, number: int, frame: FrameType | None) -> None:
        retried, self._retrying = self._retrying, False
        if self.pressed_at is None:
            self.pressed_at = time.monotonic()
        elif not retried:
            if time.monotonic() - self.pressed_at > _ECHO_SECONDS:
                os._exit(Interrupted.exit_code)  # the user insists, and every writer survives a kill
            return
        if self._raised or self._over:
            return
        if _is_unsafe(frame):
            _thread.start_new_thread(self._retry, ())  # `threading` takes locks that the stopped code may hold
        else:
            self.check()

    def _retry(self) -> None:
        time.sleep(_RETRY_SECONDS)
        if not self._over:
            self._retrying = True
            _thread.interrupt_main()

    def _unraisable(self, report: Any) -> None:
        if issubclass(report.exc_type, KeyboardInterrupt):  # it fell into a finalizer
            self._raised = False
            _thread.start_new_thread(self._retry, ())
        else:
            sys.__unraisablehook__(report)


@contextlib.contextmanager
def watching() -> Iterator[Interrupt]:
    interrupt, handler, hook = Interrupt(), signal.getsignal(signal.SIGINT), sys.unraisablehook
    if handler is signal.SIG_IGN or threading.current_thread() is not threading.main_thread():
        yield interrupt
        return
    signal.signal(signal.SIGINT, interrupt._handle)
    sys.unraisablehook = interrupt._unraisable
    try:
        yield interrupt
    finally:
        interrupt._over, sys.unraisablehook = True, hook
        signal.signal(signal.SIGINT, handler)


def _is_unsafe(frame: FrameType | None) -> bool:
    places = [(it.f_globals.get("__name__"), it.f_code.co_name) for it, _ in traceback.walk_stack(frame)]
    return any(place[0] in _UNSAFE_MODULES or place in _UNSAFE_FUNCTIONS for place in places)
