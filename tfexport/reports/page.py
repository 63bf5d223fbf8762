"""A report, before it has a format. Every string in it is plain text."""

import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

_UNPRINTABLE = re.compile(r"[\x00-\x09\x0b-\x1f\x7f-\x9f\ud800-\udfff\ufffe\uffff]")

UNTRAINED = "UNTRAINED: its weights are random, so it is good for timing and finds nothing."


def printable(text: str) -> str:
    """With control characters spelled out: they would drive a terminal, and XML forbids them."""
    return _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], text)


@dataclass(frozen=True)
class Table:
    title: str
    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    notes: Sequence[str] = ()


@dataclass(frozen=True)
class Picture:
    caption: str
    media_type: str
    data: bytes


@dataclass(frozen=True)
class Case:
    """One gate, as CI lists it."""

    name: str
    detail: str
    failed: bool = False
    skipped: bool = False


@dataclass(frozen=True)
class Page:
    title: str
    summary: Sequence[str]
    tables: Sequence[Table]
    document: dict[str, Any]  # the JSON form
    cases: Sequence[Case] = ()
    pictures: Callable[[], Iterable[Picture]] = tuple  # drawn only for HTML
