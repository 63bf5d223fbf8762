"""`bench`: models and artifacts side by side, on this machine."""

import contextlib
import itertools
import math
import os
from collections.abc import Mapping, Sequence
from typing import Any, cast

import numpy as np
from typing_extensions import Unpack

from tfexport import __version__, pipeline
from tfexport.artifact.manifest import Check
from tfexport.artifact.reading import is_artifact, read_artifact
from tfexport.bench import latency
from tfexport.bench.baseline import changes_since, parse_slowdown, read_baseline, sizes_in
from tfexport.bench.monitor import Monitor
from tfexport.bench.results import Benchmark, Hardware, ModuleTime, ObjectSizes, Row
from tfexport.calib.options import QuantizationOptions, require_quantizable
from tfexport.commands import settings, unapplied
from tfexport.commands.bench_cases import BenchmarkCase, from_artifact, from_model
from tfexport.commands.signatures import with_keywords
from tfexport.core.errors import BadInput, Unavailable
from tfexport.core.files import user_path
from tfexport.core.images import image_size
from tfexport.core.installation.commands import Mismatch
from tfexport.core.keywords import BenchKeywords, BuildSetKeywords
from tfexport.core.machine import describe_cpu
from tfexport.core.options import DEFAULT_SIZE, GraphOptions, LoadOptions, Size
from tfexport.core.progress import Progress, silent
from tfexport.core.sources import ModelLike, ModelSource
from tfexport.data.datasets import Dataset
from tfexport.data.feed import read_frame
from tfexport.data.samples import given_or_stock
from tfexport.parity.tiles import with_tiled_accuracy
from tfexport.runtime import gpus
from tfexport.runtime.runner import Runner
from tfexport.runtime.tiles import Tiling

DEFAULT_MODELS = ("yolo11s", "yolo11s-tf-p5", "yolo11s-tf")
_FRAMES = 8
_MOST_SECONDS = 3600
_PROFILE_ROUNDS = 7


@with_keywords
def benchmark(subjects: Sequence[ModelLike] = DEFAULT_MODELS, **options: Unpack[BenchKeywords]) -> Benchmark:
    """Models are built at every setting; artifacts have their own. Each setting is timed for `seconds`.

    With no `sizes`, all models get a calibration file's, or else the baseline's, or else the largest training size.
    """
    device, progress, data = options.get("device"), options.get("progress", silent), options.get("data")
    if not 0 <= (seconds := options.get("seconds", 20) or 0) <= _MOST_SECONDS:
        raise BadInput(f"--seconds is {seconds}.", f"Use a number from 0 to {_MOST_SECONDS}.")
    paths = list(dict.fromkeys(user_path(it) if isinstance(it, str | os.PathLike) else it for it in subjects))
    sources = {path: ModelSource.parse(path) for path in paths if not is_artifact(path)}
    names = _distinct([sources[path].stem if path in sources else path.stem for path in paths], paths)
    dataset = given_or_stock(data or None)
    slowdown, monitor = parse_slowdown(options.get("max_slowdown") or "5%"), Monitor(gpus.choose(device))
    hardware, baseline = Hardware(cpu=describe_cpu(), gpu=monitor.state()), options.get("baseline")
    earlier = None if baseline is None else read_baseline(user_path(baseline), hardware)
    quantization = settings.quantization(options, options.get("precisions") or ["fp16"])
    graphs, notes = _graphs({names[path]: it for path, it in sources.items()}, options, quantization, earlier)
    toolchains = {graph: settings.toolchain_or_fault(options, graph) for graph in graphs if sources}

    job = pipeline.Job(dataset, None, quantization, progress)
    files = [(names[it], read_artifact(it)) for it in paths if it not in sources]
    artifacts = [from_artifact(name, it, dataset if data else None, device, progress) for name, it in files]
    for case in [] if sources else artifacts:
        ignored = unapplied.graph_options(options, case.contract, case.facts) + unapplied.engine_options(options)
        notes += unapplied.notes(ignored, f"{case.row.model} is already built")
    rows: list[Row] = []
    modules: list[ModuleTime] = []
    for graph in graphs:
        cases, artifacts = artifacts, []
        for path, source in sources.items():
            model = pipeline.load(source, settings.loading(options, len(sources) > 1), progress, spin=True)
            cases += from_model(names[path], pipeline.Loaded(job, model, graph), toolchains[graph], device)
            notes += [f"{names[path]}: {it}" for it in model.notes]
        if cases:
            timed, profiled = _race(cases, dataset, seconds, monitor, options)
            rows += timed
            modules += profiled
    if not any(row.network for row in rows):
        raise Unavailable(f"nothing can be timed here: {rows[0].not_run}", "Pass the .onnx file or the checkpoint.")

    if any("tiles" in row.variant for row in rows):
        notes.append("In tiles, the network's time is for one batch, and frame to boxes for one whole picture.")
    result = Benchmark(
        tfexport=__version__,
        hardware=hardware.model_copy(update={"gpu": monitor.state()}),
        rows=tuple(rows),
        modules=tuple(modules),
        object_sizes=_object_sizes(dataset),
        notes=tuple(dict.fromkeys(notes)),
    )
    return result.model_copy(update={"changes": changes_since(earlier, result, slowdown)}) if earlier else result


def _graphs(
    models: Mapping[str, ModelSource],
    options: BenchKeywords,
    quantization: QuantizationOptions | None,
    earlier: Benchmark | None,
) -> tuple[list[GraphOptions], list[str]]:
    """One for each setting, and notes on where their size came from."""
    sizes, batches, notes = [*map(Size.parse, options.get("sizes") or ())], options.get("batches"), list[str]()
    if quantization and quantization.shape:
        sizes, batches = sizes or [quantization.shape[1]], batches or [quantization.shape[0]]
    if not sizes and earlier and (sizes := sizes_in(earlier, models)):
        notes = [f"Built at {' and '.join(map(str, sizes))}, as in the baseline."]
    if not sizes:
        sizes, notes = _common_size(models, settings.loading(options, len(models) > 1), options.get("progress", silent))
    shared = {**options, "keep_float": None} if quantization else options  # beside eight bits, FP16 rows stay plain
    graphs, only_yolo = [], all(it.is_yolo_file for it in models.values())
    for size, batch, precision in itertools.product(sizes, batches or [1], options.get("precisions") or ["fp16"]):
        setting = cast(BuildSetKeywords, {**shared, "batch": batch, "precision": precision})
        graphs += settings.graphs(setting, size, 32 if only_yolo else 1, keeps_proportions=only_yolo)
        require_quantizable(graphs[-1], quantization)
    return list(dict.fromkeys(graphs)), notes


def _common_size(
    sources: Mapping[str, ModelSource], loading: LoadOptions, progress: Progress
) -> tuple[list[Size], list[str]]:
    """Times compare only at one size: the largest training size. A note names the models that have another."""
    trained, stride = dict[str, Size](), 1
    for name, source in sources.items():
        if source.is_built_in:
            stride = math.lcm(stride, 32)
            continue
        model = pipeline.load(source, loading, progress, spin=True)
        stride = math.lcm(stride, model.size_multiple)
        if own := model.training_size:
            trained[name] = own
    sizes = [*trained.values()] or [DEFAULT_SIZE]
    largest = Size(max(it.height for it in sizes), max(it.width for it in sizes))
    size = largest.fitted_to(largest, stride)
    others = [f"{name} was trained at {own}" for name, own in trained.items() if own != size]
    note = (
        f"Every model is built at {size}, so that times compare, but {' and '.join(others)}. "
        "A model can lose its accuracy at another size: list each with --imgsz."
    )
    return [size], [note] if others else []


def _race(
    cases: Sequence[BenchmarkCase], dataset: Dataset, seconds: float, monitor: Monitor, options: BenchKeywords
) -> tuple[list[Row], list[ModuleTime]]:
    rows, progress = [case.row for case in cases], options.get("progress", silent)
    tilings = [Tiling.of(options, case.contract) for case in cases]
    runners: dict[int, Runner] = {}
    with contextlib.ExitStack() as opened:
        for index, case in enumerate(cases):
            try:
                runner, memory = monitor.open(case.open)
            except Unavailable as error:
                rows[index] = rows[index].model_copy(update={"not_run": _why_not(error)})
                continue
            runners[index] = opened.enter_context(runner)
            found = {"executed": runner.backend, "clock": runner.clock, "parity": case.parity(runner)}
            rows[index] = rows[index].model_copy(update={**found, "memory_bytes": memory})
            if tiling := tilings[index]:
                rows[index] = _in_tiles(rows[index], runner, dataset, tiling, progress)

        def after_round(elapsed: float) -> None:
            monitor.sample()
            progress("Timing, seconds", min(int(elapsed), int(seconds)), int(seconds))

        frames = [
            [read_frame(sample, runner.contract) for sample in dataset.samples[:_FRAMES]] for runner in runners.values()
        ]
        turns = latency.time_in_turns(
            list(runners.values()), frames, seconds, after_round, [tilings[it] for it in runners]
        )
        timings = dict(zip(runners, turns, strict=True))
        modules = _profile(rows, runners, progress) if any(row.runtime == "PyTorch" for row in rows) else []

    for index, timing in timings.items():
        peers = [
            it for it in timings if (rows[it].runtime, rows[it].setting) == (rows[index].runtime, rows[index].setting)
        ]
        base = min(peers, key=lambda it: cases[it].has_transformer)  # the first C3k2 row, if there is one
        summaries = {
            name: latency.summarize(
                getattr(timing, name),
                1 if tilings[index] and name == "frame_to_boxes" else rows[index].batch,
                None if base == index else (rows[base].model, getattr(timings[base], name)),
            )
            for name in ("network", "frame_to_boxes")
        }
        rows[index] = rows[index].model_copy(update=summaries)
    return rows, modules


def _in_tiles(row: Row, runner: Runner, dataset: Dataset, tiling: Tiling, progress: Progress) -> Row:
    """It is a setting of its own, so that no baseline of whole frames is held against it."""
    check = row.parity or Check(executed=runner.backend, reference="nothing", images=0, measures=())
    check = with_tiled_accuracy(check, runner, dataset, tiling, progress)
    variant = ", ".join(filter(None, [row.variant, str(tiling)]))
    return row.model_copy(update={"variant": variant, "parity": check if check.measures else None})


def _why_not(error: Unavailable) -> str:
    """Rows are stored, and a command that mends the installation may hold a local path."""
    remedy = "`tfexport inspect` has the remedy." if isinstance(error, Mismatch) else error.remedy
    return " ".join(f"{error.cause} {remedy}".split())


def _profile(rows: list[Row], runners: dict[int, Runner], progress: Progress) -> list[ModuleTime]:
    from tfexport.models.profile import module_times
    from tfexport.models.torch_runner import TorchRunner

    progress("Timing each module")
    chosen = {index: runner for index, runner in runners.items() if isinstance(runner, TorchRunner)}
    return [
        ModuleTime(
            model=rows[index].model, setting=rows[index].setting, module=module, kind=kind, milliseconds=milliseconds
        )
        for index, table in zip(chosen, module_times(list(chosen.values()), _PROFILE_ROUNDS), strict=True)
        for module, (kind, milliseconds) in table.items()
    ]


def _distinct(names: list[str], paths: list[Any]) -> dict[Any, str]:
    """Rows and baselines are keyed by name, so files that would share a name and a runtime are numbered."""
    if not paths:
        raise BadInput("there is nothing to benchmark.", "Name at least one model or artifact.")
    taken, distinct = set[tuple[str, str]](), {}
    for name, path in zip(names, paths, strict=True):
        kinds = [path.suffix.lower()] if is_artifact(path) else [".onnx", ".engine"]  # a model has rows of both
        numbered = itertools.chain([name], (f"{name} ({number})" for number in itertools.count(2)))
        distinct[path] = next(it for it in numbered if taken.isdisjoint(itertools.product([it], kinds)))
        taken.update(itertools.product([distinct[path]], kinds))
    return distinct


def _object_sizes(dataset: Dataset) -> ObjectSizes | None:
    sizes = []
    for sample in dataset.samples:
        if sample.labels:
            height, width = image_size(sample.path)
            labels = sample.labels(height, width)
            sizes += (100 * np.sqrt(labels.xywh[~labels.crowd, 2:].prod(axis=1)) / max(height, width)).tolist()
    if not sizes:
        return None
    p5, p95 = np.percentile(sizes, [5, 95])
    return ObjectSizes(objects=len(sizes), p5=p5, p95=p95)
