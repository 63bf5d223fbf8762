"""The page for `bench`."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import partial

from tfexport.bench.results import Benchmark, Latency, ModuleTime, Row
from tfexport.core.options import Size
from tfexport.reports.page import Case, Page, Picture, Table

_MAP = ("mAP", "mAP small", "mAP medium", "mAP large")


def benchmark_page(result: Benchmark) -> Page:
    tables = []
    for setting in dict.fromkeys(row.setting for row in result.rows):
        rows = [row for row in result.rows if row.setting == setting]
        tables += [_latency_table(setting, rows), _cost_table(setting, rows)]
    tables += [*_module_tables(result.modules), *_accuracy_tables(result), *_baseline_tables(result)]
    title = f"Benchmark on {result.hardware}" + ("" if result.passed else ": FAILED")
    document = {"ok": result.passed, **result.model_dump()}
    return Page(title, list(_summary(result)), tables, document, list(_cases(result)), partial(_pictures, result))


def _summary(result: Benchmark) -> Iterator[str]:
    gpu = result.hardware.gpu
    if gpu is None:
        yield "These are CPU timings. They do not predict a GPU's, and kernel counts are not latencies."
    elif gpu.sm_clock_mhz and gpu.memory_clock_mhz:
        clocks = "SM clock {} to {} MHz, memory clock {} to {} MHz".format(*gpu.sm_clock_mhz, *gpu.memory_clock_mhz)
        yield f"Driver {gpu.driver}; {clocks}."
    if gpu and gpu.throttled:
        yield f"THROTTLED while timing ({', '.join(gpu.throttled)}): trust the ratios more than the times."
    if untrained := dict.fromkeys(row.model for row in result.rows if not row.trained):
        yield f"UNTRAINED, so good for timing only: {', '.join(untrained)}."
    yield from result.notes


def _latency_table(setting: str, rows: Sequence[Row]) -> Table:
    def ratio(latency: Latency) -> str:
        return f"{it.value:.3f} ({it.low:.3f} to {it.high:.3f})" if (it := latency.ratio) else "1"

    cells, notes = [], {}
    for row in sorted(rows, key=lambda row: ["PyTorch", "ONNX Runtime", "TensorRT"].index(row.runtime)):
        if (network := row.network) and (whole := row.frame_to_boxes):
            times = (network.median, network.p90, network.p99, whole.median, whole.p99)
            figures = [f"{it:.3g}" if it < 100 else f"{it:.0f}" for it in (*times, whole.images_per_second)]
            cells.append([row.runtime, row.model, *figures[:3], ratio(network), *figures[3:], str(network.samples)])
            base = f"; ratios to {network.ratio.to}" if network.ratio else ""
            if base or row.executed not in notes:
                notes[row.executed] = f"Executed by {row.executed}; network timed by {row.clock}{base}."
        else:
            cells.append([row.runtime, row.model, "not run", *[""] * 7])
            notes[row.not_run] = f"{row.runtime}: {row.not_run}"
    header = ["Runtime", "Model", "Network", "p90", "p99", "Ratio (95%)", "Frame to boxes", "p99", "Images/s", "Runs"]
    return Table(f"Latency in ms, {setting}", header, cells, list(notes.values()))


def _cost_table(setting: str, rows: Sequence[Row]) -> Table:
    def parity(row: Row) -> str:
        if row.parity is None or row.parity.failures:
            return "FAILED" if row.parity else "not checked"
        values = row.parity.values
        agreement = f", agreement {values['agreement']:.1f}" if "agreement" in values else ""
        return f"ok: logit error {values['logit error']:.2f}%{agreement}"

    cells = [
        [
            *(row.model, row.runtime, f"{row.parameters:,}" if row.parameters else ""),
            f"{row.flops / 1e9:.1f}" if row.flops else "",
            f"{row.memory_bytes / 1e6:.0f}" if row.memory_bytes else "",
            *([str(row.kernels.count), f"{row.kernels.traffic_bytes / 1e6:.0f}"] if row.kernels else ["", ""]),
            parity(row),
        ]
        for row in rows
    ]
    header = ["Model", "Runtime", "Parameters", "GFLOPs", "Memory MB", "Kernels", "Traffic MB", "Parity with PyTorch"]
    return Table(f"Cost and parity, {setting}", header, cells)


def _module_tables(modules: Sequence[ModuleTime]) -> Iterator[Table]:
    """Layers that differ between the models, or are Transformer blocks, in full; the others as one sum."""
    settings = list(dict.fromkeys(it.setting for it in modules))
    kinds = defaultdict(set)
    for it in modules:
        kinds[it.module].add(it.kind)
    notable = {name for name, found in kinds.items() if len(found) > 1 or "TransformerBlock" in found}
    times: dict[tuple[str, str, str], dict[str, float]] = defaultdict(lambda: defaultdict(float))
    for it in sorted(modules, key=lambda it: int(it.module.split(".")[1])):
        is_part = it.module.count(".") > 1
        shown = is_part or it.module in notable or not notable
        key = (it.model, it.module, it.kind) if shown else (it.model, "all other layers", "")
        times[key][it.setting] += it.milliseconds
    models = list(dict.fromkeys(it.model for it in modules))
    cells = [
        [model, "  " * (module.count(".") > 1) + module, kind, *(f"{spent[setting]:.2f}" for setting in settings)]
        for (model, module, kind), spent in sorted(times.items(), key=lambda item: models.index(item[0][0]))
    ]
    if cells:
        yield Table("Time per module in PyTorch, ms", ["Model", "Module", "Kind", *settings], cells)


def _accuracy_tables(result: Benchmark) -> Iterator[Table]:
    cells = [
        [row.key, f"{row.network.median:.3g}", *(f"{values[it]:.1f}" if it in values else "" for it in _MAP)]
        for row in result.rows
        if row.network and row.parity and "mAP" in (values := row.parity.values)
    ]
    notes = []
    if sizes := result.object_sizes:
        notes.append(
            f"The middle 90% of the dataset's {sizes.objects} objects span {sizes.p95 / max(sizes.p5, 1e-3):.0f}x "
            f"in size: {sizes.p5:.1f}% to {sizes.p95:.0f}% of the image's longer side."
        )
    if cells or notes:
        yield Table("Accuracy, mAP50-95", ["Row", "Network ms", "All", "Small", "Medium", "Large"], cells, notes)


def _baseline_tables(result: Benchmark) -> Iterator[Table]:
    cells = [
        [
            *(it.key, f"{it.before:.3g}"),
            *(["not run", ""] if it.now is None else [f"{it.now:.3g}", f"{it.now / it.before - 1:+.1%}"]),
            "ok" if it.passed else "FAILED",
        ]
        for it in result.changes
    ]
    if cells:
        yield Table("Against the baseline, median ms", ["Timing", "Before", "Now", "Change", "Result"], cells)


def _cases(result: Benchmark) -> Iterator[Case]:
    for row in result.rows:
        if row.parity and row.parity.failures:
            yield Case(row.key, row.parity.complaint, failed=True)
        else:
            yield Case(
                row.key, f"{row.network.median:.3g} ms" if row.network else str(row.not_run), skipped=not row.network
            )
    for change in result.changes:
        now = "not run" if change.now is None else f"{change.now:.3g} ms"
        yield Case(f"baseline: {change.key}", f"{change.before:.3g} ms before, {now} now", not change.passed)


def _pictures(result: Benchmark) -> Iterator[Picture]:
    from tfexport.reports import plots

    timed = [(row, row.network) for row in result.rows if row.network]
    for setting in dict.fromkeys(row.setting for row, _ in timed):
        spreads = {f"{row.model}, {row.runtime}": it.quantiles for row, it in timed if row.setting == setting}
        yield plots.distributions(f"Network time at {setting}: range, quartiles and median.", spreads)

    several = len({(row.batch, row.precision) for row, _ in timed}) > 1
    by_size, by_accuracy = defaultdict(list), defaultdict(list)
    for row, latency in timed:
        name, size = (
            f"{row.model}, {row.runtime}" + f", batch {row.batch}, {row.precision}" * several,
            Size.parse(row.size),
        )
        by_size[name].append((size.height * size.width / 1e6, latency.median))
        if row.parity and "mAP" in row.parity.values:
            by_accuracy[name].append((latency.median, row.parity["mAP"]))
    if any(len(points) > 1 for points in by_size.values()):
        yield plots.curves("Network time against resolution.", by_size, "megapixels", "ms")
    if by_accuracy:
        yield plots.curves("Accuracy against network time.", by_accuracy, "ms", "mAP50-95")

    for model in dict.fromkeys(it.model for it in result.modules if it.kind == "TransformerBlock"):
        last = result.modules[-1].setting
        parts = [it for it in result.modules if (it.model, it.setting) == (model, last) and it.module.count(".") > 1]
        spent = {it.module: it.milliseconds for it in sorted(parts, key=lambda it: int(it.module.split(".")[1]))}
        yield plots.bars(f"Inside the Transformer blocks of {model} at {last}, in PyTorch.", spent, "ms")
