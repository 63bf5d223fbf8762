"""Charts for the HTML reports."""

import io
import warnings
from collections.abc import Callable, Mapping, Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from tfexport.reports.page import Picture, printable

Points = Mapping[str, Sequence[tuple[float, float]]]

_STYLE: dict[Any, Any] = {
    "text.parse_math": False,  # a name with dollar signs is a name
    "svg.fonttype": "none",  # the browser has the glyphs for any language
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "grid.alpha": 0.3,
    "font.size": 9,
}


def distributions(caption: str, quantiles: Mapping[str, Sequence[float]]) -> Picture:
    """`quantiles` run from 0 to 100 in steps of 5."""

    def draw(axes: Axes) -> None:
        for position, values in enumerate(quantiles.values()):
            axes.plot([values[0], values[-1]], [position] * 2, color="C0", linewidth=1)
            axes.plot([values[5], values[15]], [position] * 2, color="C0", linewidth=9, solid_capstyle="butt")
            axes.plot(values[10], position, "|", color="C1", markersize=14, markeredgewidth=2)
        _name_rows(axes, list(quantiles))
        axes.set(xlabel="ms", xlim=(0, None))

    return _chart(caption, draw, 1 + 0.35 * len(quantiles))


def bars(caption: str, values: Mapping[str, float], label: str) -> Picture:
    def draw(axes: Axes) -> None:
        axes.barh(range(len(values)), list(values.values()))
        _name_rows(axes, list(values))
        axes.set(xlabel=label)

    return _chart(caption, draw, 1 + 0.25 * len(values))


def curves(caption: str, series: Points, x_label: str, y_label: str) -> Picture:
    def draw(axes: Axes) -> None:
        lines = [axes.plot(*zip(*sorted(points), strict=True), "o-")[0] for points in series.values()]
        axes.legend(lines, map(printable, series), frameon=False)
        axes.set(xlabel=x_label, ylabel=y_label, ylim=(0, None))

    return _chart(caption, draw, 3.8)


class Front(NamedTuple):
    """A panel of accuracy against a cost."""

    cost: str
    series: Points
    marks: Mapping[str, tuple[float, float]]
    limit: float | None


def fronts(caption: str, panels: Sequence[Front], accuracy: str, least: float | None) -> Picture:
    """A line joins the points that no other beats in both. The limits are dashed."""
    names = list(dict.fromkeys(name for panel in panels for name in panel.series))

    def draw(row: Sequence[Axes]) -> None:
        handles = {}
        for axes, panel in zip(row, panels, strict=True):
            costs, scores = zip(*sorted(it for points in panel.series.values() for it in points), strict=True)
            axes.step(costs, list(accumulate(scores, max)), where="post", color="0.6", linewidth=1)
            for name, points in panel.series.items():
                handles[name] = axes.plot(*zip(*points, strict=True), "o", color=f"C{names.index(name)}", ms=4)[0]
            for name, point in panel.marks.items():
                shape = "o" if name == "chosen" else "s"
                handles[name] = axes.plot(*point, shape, color="black", fillstyle="none", ms=11)[0]
            for line, limit in ((axes.axhline, least), (axes.axvline, panel.limit)):
                if limit is not None:
                    handles["limit"] = line(limit, color="C3", linestyle="--", linewidth=1)
            axes.set(xlabel=panel.cost, xlim=(0, 1.08 * max(*costs, panel.limit or 0)))
        row[0].set(ylabel=accuracy)
        labels = list(map(printable, handles))
        row[0].figure.legend(handles.values(), labels, loc="outside lower center", ncols=3, frameon=False)

    return _chart(caption, draw, 3.8, len(panels))


def module_errors(caption: str, errors: Mapping[str, float], culprit: str | None) -> Picture:
    names, values = list(errors), [min(max(100 * error, 1e-6), 1e4) for error in errors.values()]

    def draw(axes: Axes) -> None:
        axes.plot(values, ".-", linewidth=0.8)
        if culprit and culprit in errors:
            axes.axvline(names.index(culprit), color="C3", linewidth=1, label=printable(culprit))
            axes.legend(frameon=False)
        ticks = range(0, len(names), max(len(names) // 12, 1))
        axes.set_xticks(ticks, [printable(names[tick]) for tick in ticks], rotation=50, ha="right")
        axes.set(yscale="log", ylabel="relative error, %", ylim=(min(*values, 0.01) / 2, max(*values, 10) * 2))
        axes.yaxis.set_major_formatter("{x:g}")
        axes.minorticks_off()

    return _chart(caption, draw, 4)


def _name_rows(axes: Axes, names: list[str]) -> None:
    axes.set_yticks(range(len(names)), map(printable, names))
    axes.set_ylim(len(names) - 0.5, -0.5)


def _chart(caption: str, draw: Callable[[Any], None], height: float, columns: int = 1) -> Picture:
    svg = io.BytesIO()
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")
        figure = Figure((6.4, height), layout="constrained")
        draw(figure.subplots(ncols=columns, sharey=True))
        figure.savefig(svg, format="svg", metadata={"Date": None})
    return Picture(caption, "image/svg+xml", svg.getvalue())
