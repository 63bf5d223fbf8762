"""What `tune` says: its choice, every candidate, and the front of accuracy against latency."""

from collections.abc import Iterator
from pathlib import Path

from tfexport.core.files import replacing
from tfexport.reports import formats, plots
from tfexport.reports.build import build_page
from tfexport.reports.page import Page, Picture, Table
from tfexport.tuning.results import Tuning


def write_beside_artifact(tuning: Tuning) -> Page:
    chart, report = (tuning.artifact.onnx.with_suffix(f".tune.{it}") for it in ("svg", "html"))
    picture = _chart(tuning)
    with replacing(chart) as draft:
        draft.write_bytes(picture.data)
    formats.write(page := _page(tuning, picture, chart, report), [report])
    return page


def _page(tuning: Tuning, picture: Picture, chart: Path, report: Path) -> Page:
    built = build_page([tuning.artifact])
    document = {
        **{name: it for name, it in vars(tuning).items() if name != "artifact"},
        "builds": tuning.builds,
        "goal": tuning.goal.model_dump(),
        "chosen": tuning.chosen.model_dump(),
        "candidates": [it.model_dump() for it in tuning.candidates],
        "files": {**built.document["files"], "chart": chart, "report": report},
    }
    lines = [*_lines(tuning), *built.summary, f"Chart     {chart}", f"\nTo repeat it:\n  {tuning.command}"]
    title = f"Chosen: {tuning.chosen.name}"
    return Page(title, lines, [_table(tuning)], {"ok": True, **document}, (), lambda: [picture])


def _lines(tuning: Tuning) -> Iterator[str]:
    chosen, plain, goal = tuning.chosen, tuning.plain, tuning.goal
    assert chosen.latency_ms and plain.latency_ms
    limits = [f"{goal.max_latency_ms:g} ms"] if goal.max_latency_ms else []
    limits += [] if goal.max_loss is None else [f"a loss of {goal.max_loss:g} in {tuning.metric}"]
    yield f"  The {'most accurate' if goal.max_latency_ms else 'fastest'} within {' and '.join(limits)}."
    yield (
        f"  {chosen.latency_ms:.3g} ms from frame to boxes: {plain.latency_ms / chosen.latency_ms:.2f} times the speed "
        f"of the plain graph ({plain.latency_ms:.3g} ms). Timed on {tuning.executed}."
    )
    yield (
        f"  Against {tuning.reference}, it loses {chosen.loss:.1f} in {tuning.metric} on the {tuning.images[0]} images "
        f"that chose it, and {chosen.confirmed_loss:.1f} on {tuning.images[1]} others."
    )
    if not tuning.on_gpu:
        yield f"  No GPU is in use, so this answer is for this CPU ({tuning.hardware}), and no engine was written."
    if not tuning.complete:
        yield "  The time limit ended the search. The same command goes on from here."
    if tuning.resumed:
        yield "  It went on from an earlier search's measurements."
    yield from (f"  {note}" for note in tuning.notes)


def _table(tuning: Tuning) -> Table:
    def figure(number: float | None, form: str = ".1f") -> str:
        return "" if number is None else format(number, form)

    measured = [it for it in tuning.candidates if it.accuracy is not None or it.status == "failed"]
    rows = [
        [
            it.name,
            *map(figure, (it.accuracy, it.loss, it.confirmed_loss)),
            figure(it.latency_ms, ".3g"),
            it.reason or "CHOSEN",
        ]
        for it in sorted(measured, key=lambda it: (it.latency_ms is None, it.latency_ms or 0))
    ]
    note = f"{tuning.builds} of {len(tuning.candidates)} candidates were built and timed. --json lists all of them."
    return Table("Candidates", ["Build", tuning.metric, "Loss", "Confirmed loss", "ms", "Outcome"], rows, [note])


def _chart(tuning: Tuning) -> Picture:
    timed: dict[str, list[tuple[float, float]]] = {}
    measured: dict[str, list[tuple[float, float]]] = {}
    marks = {}
    for row in tuning.candidates:
        if row.accuracy is not None and row.multiply_adds and row.status != "failed":
            series, work = f"{row.model} {row.precision.upper()}", (row.multiply_adds / 1e9, row.accuracy)
            measured.setdefault(series, []).append(work)
            if row.latency_ms:
                timed.setdefault(series, []).append((row.latency_ms, row.accuracy))
                if row.status == "chosen" or row.plain:
                    marks["plain" if row.reason else "chosen"] = timed[series][-1], work
    chosen, goal = tuning.chosen, tuning.goal
    least = None if goal.max_loss is None else (chosen.accuracy or 0) + (chosen.loss or 0) - goal.max_loss
    panels = [
        plots.Front("ms from frame to boxes", timed, {name: it[0] for name, it in marks.items()}, goal.max_latency_ms),
        plots.Front("billion multiply-adds", measured, {name: it[1] for name, it in marks.items()}, None),
    ]
    caption = f"Left: the candidates that were timed, on {tuning.hardware}. Right: all whose accuracy was measured."
    return plots.fronts(caption, panels, tuning.metric, least)
