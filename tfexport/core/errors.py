"""Failures that a user can act on. Each carries its exit code."""

import contextlib
import signal
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from tfexport.core.passwords import without_passwords


class TfexportError(Exception):
    """A cause, and what to do about it."""

    exit_code: int

    def __init__(self, cause: str, remedy: str) -> None:
        cause, remedy = without_passwords(cause), without_passwords(remedy)  # an address may stand for any argument
        super().__init__(cause, remedy)
        self.cause = cause
        self.remedy = remedy

    def __str__(self) -> str:
        return f"{self.cause}\n{self.remedy}"


class CheckFailed(TfexportError):
    """The result does not match its reference, or could not be shown to."""

    exit_code = 1
    check: Any = None  # the manifest.Check that failed, if one was made


class BadInput(TfexportError, ValueError):
    """A file, option or array cannot be used."""

    exit_code = 2


class UnknownKeyword(BadInput, TypeError):
    """A function was given a keyword that it does not take."""


class Unavailable(TfexportError):
    """This machine lacks the GPU or the package that the job needs."""

    exit_code = 3


class Interrupted(TfexportError):
    """Ctrl-C or a signal like it, as the command reports it. In Python it stays a KeyboardInterrupt."""

    exit_code = 130


def stopping_signals() -> list[int]:
    """Those that act as Ctrl-C. One that is ignored stays so, as SIGHUP is under `nohup`; Windows has no SIGHUP."""
    numbers = (getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGHUP") if hasattr(signal, name))
    return [number for number in numbers if signal.getsignal(number) is not signal.SIG_IGN]


def exit_code_after(signal_number: int) -> int:
    return 128 + signal_number


def summary(error: BaseException) -> str:
    """The first line of another library's error, for quoting in ours."""
    lines = str(error).strip().splitlines()
    return lines[0][:300] if lines else type(error).__name__


@dataclass
class Failure:
    reason: str | None = None


@contextlib.contextmanager
def advisory() -> Iterator[Failure]:
    """For a step that only informs. Whatever goes wrong in it is kept for the report, and the job goes on."""
    failure = Failure()
    try:
        yield failure
    except Exception as error:
        failure.reason = summary(error).rstrip(".")
