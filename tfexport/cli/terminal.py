"""Results go to stdout; progress and errors go to stderr. Users' text is never read as markup."""

import contextlib
import sys
import time
from collections.abc import Iterator
from typing import NoReturn

import typer

from tfexport.errors import TfexportError, Unavailable
from tfexport.progress import Progress
from tfexport.reports import formats
from tfexport.reports.page import Page, printable

_SECONDS_BETWEEN_LINES = 10


def show(page: Page, as_json: bool) -> None:
    typer.echo(formats.as_json(page.document) if as_json else formats.as_text(page))


def complain(error: TfexportError) -> None:
    typer.echo("error: " + printable(str(error)).replace("\n", "\n       "), err=True)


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
        typer.echo(formats.as_json({"ok": False, "error": error.cause, "remedy": error.remedy, **details}))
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
