"""Results go to stdout; progress and errors go to stderr. Users' text is never read as markup."""

import contextlib
import json
import math
import re
import sys
import time
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NoReturn

import typer

from tfexport.errors import TfexportError, Unavailable
from tfexport.progress import Progress

_UNPRINTABLE = re.compile(r"[\x00-\x09\x0b-\x1f\x7f-\x9f\ud800-\udfff]")
_SECONDS_BETWEEN_LINES = 10


def printable(text: str) -> str:
    """With control characters spelled out, so that a class name cannot drive the terminal."""
    return _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], text)


def say(text: str = "") -> None:
    typer.echo(printable(text))


def complain(error: TfexportError) -> None:
    typer.echo("error: " + printable(str(error)).replace("\n", "\n       "), err=True)


def print_json(document: dict[str, Any]) -> None:
    typer.echo(json.dumps(_finite(document), indent=2, default=str))


def _finite(value: Any) -> Any:
    """JSON has no NaN."""
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def print_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    """Never wrapped or cut to the terminal's width: CI logs have none."""
    from rich.cells import cell_len

    cells = [[printable(cell).replace("\n", " ") for cell in row] for row in (header, *rows)]
    widths = [max(map(cell_len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        padded = (cell + " " * (width - cell_len(cell)) for cell, width in zip(row, widths, strict=True))
        typer.echo(f"  {'  '.join(padded)}".rstrip())


@contextlib.contextmanager
def working(as_json: bool) -> Iterator[Progress]:
    """Show progress, keep other code's prints off stdout, and turn our errors into exit codes."""
    try:
        with contextlib.redirect_stdout(sys.stderr), _bar() if sys.stderr.isatty() else _lines() as progress:
            yield progress
    except TfexportError as error:
        _fail(error, as_json)
    except ModuleNotFoundError as error:  # as on a box with the runtime's requirements alone
        cause = f"this command needs the package {error.name}, which is not installed."
        _fail(Unavailable(cause, "Install tfexport with its dependencies, without --no-deps."), as_json)


def _fail(error: TfexportError, as_json: bool) -> NoReturn:
    complain(error)
    if as_json:
        check = getattr(error, "check", None)
        details = {"check": check.model_dump()} if check else {}
        print_json({"ok": False, "error": error.cause, "remedy": error.remedy, **details})
    raise typer.Exit(error.exit_code)


class _Meter:
    """Words for how far a stage is, and how fast it goes."""

    stage = ""
    _start = 0.0

    def describe(self, stage: str, done: int, total: int | None) -> str:
        if stage != self.stage:
            self.stage, self._start = stage, time.monotonic()
        elapsed = time.monotonic() - self._start
        count = f"  {done}/{total}" if total and done else f"  {done}" if done else ""
        return printable(stage) + count + (f"  {done / elapsed:.1f}/s" if done and elapsed > 0.5 else "")


@contextlib.contextmanager
def _lines() -> Iterator[Progress]:
    meter, last = _Meter(), 0.0

    def progress(stage: str, done: int = 0, total: int | None = None) -> None:
        nonlocal last
        if stage != meter.stage or time.monotonic() - last > _SECONDS_BETWEEN_LINES:
            last = time.monotonic()
            typer.echo(meter.describe(stage, done, total), err=True)

    yield progress


@contextlib.contextmanager
def _bar() -> Iterator[Progress]:
    from rich import progress as bars
    from rich.console import Console

    columns = (bars.BarColumn(20), bars.TimeElapsedColumn(), bars.TextColumn("{task.description}", markup=False))
    with bars.Progress(*columns, console=Console(stderr=True), transient=True) as display:
        meter, task = _Meter(), display.add_task("", total=None)

        def progress(stage: str, done: int = 0, total: int | None = None) -> None:
            display.tasks[0].total = total and total + 1  # a finished task's clock would stop
            display.update(task, description=meter.describe(stage, done, total), completed=done)

        yield progress
