"""The one way from a source to a checked artifact. Each stage takes one value and returns the next.

    Loaded --export--> Exported --finish--> Finished --check--> Checked --build--> Built --run--> BuildResult

`finish` quantizes and adds NMS, if they were asked for. An ONNX file carries the record of its check, so it enters as
`Checked`. Nothing is written here.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

from tfexport import __version__
from tfexport.artifact.manifest import Check, CheckRecord, EngineRecord, Record, Source
from tfexport.artifact.onnx_file import OnnxFile
from tfexport.artifact.store import BuildResult
from tfexport.calib.engine import require_eight_bits, time_against_fp16
from tfexport.calib.options import QuantizationOptions
from tfexport.calib.quantize import Quantized, quantize
from tfexport.core.errors import CheckFailed, Unavailable, advisory
from tfexport.core.files import digest
from tfexport.core.options import EIGHT_BITS, GraphOptions, LoadOptions
from tfexport.core.progress import Progress, silent
from tfexport.core.sources import ModelSource
from tfexport.core.startup import collector_paused, import_torch_without_spinning
from tfexport.data.datasets import Dataset
from tfexport.data.feed import pixels_of
from tfexport.engines import limits
from tfexport.engines.plans import build_plan
from tfexport.engines.toolchain import Toolchain
from tfexport.export import exporter
from tfexport.graph.finishing import with_nms
from tfexport.graph.simulation.sessions import open_graph
from tfexport.models.loading import load_model
from tfexport.models.original import Original
from tfexport.parity.checking import check_against
from tfexport.parity.comparison import compare
from tfexport.parity.gate import Expectations
from tfexport.runtime import tensorrt
from tfexport.runtime.loading import open_plan
from tfexport.runtime.runner import Runner


@dataclass(frozen=True)
class Job:
    """What holds for every stage."""

    dataset: Dataset
    toolchain: Toolchain | None = None
    quantization: QuantizationOptions | None = None
    progress: Progress = silent
    holds_to_record: bool = False  # whether the model must score as it did in training; a benchmark may try any size


@dataclass(frozen=True)
class Loaded:
    job: Job
    model: Original
    options: GraphOptions


@dataclass(frozen=True)
class Exported(Loaded):
    onnx: OnnxFile  # in FP16, if it is to be quantized


@dataclass(frozen=True)
class Finished:
    job: Job
    source: Source
    onnx: OnnxFile
    compare: Callable[[Runner], Check]  # with the reference, on the right images and to the right limits
    quantized: Quantized | None = None
    fp16: OnnxFile | None = None  # what a quantized engine is timed against


@dataclass(frozen=True)
class Checked(Finished):
    """Its ONNX file now ends with the record of its check."""


@dataclass(frozen=True)
class Built:
    graph: Checked
    plan: bytes | None = None  # as the engine's file holds it
    engine: EngineRecord | None = None


def make(start: Loaded | Checked) -> BuildResult:
    return run(build(start if isinstance(start, Checked) else check(finish(export(start)))))


def load(source: ModelSource, options: LoadOptions, progress: Progress, spin: bool = False) -> Original:
    """Threads that `spin` make PyTorch a little faster on idle cores, which only a timing needs."""
    with collector_paused():
        progress(f"Loading {source.name}")
        if not (spin or source.is_onnx):
            import_torch_without_spinning()  # only now, after every cheap check
        return load_model(source, options)


def as_checked(job: Job, onnx: OnnxFile, source: Source) -> Checked:
    """With no PyTorch, the engine is held to the ONNX file, which was held to PyTorch."""
    wanted = Expectations(onnx.record(source.name).quantization)

    def against_the_file(engine: Runner) -> Check:
        with open_graph(onnx, source.name, "cpu") as reference:
            return compare(reference, engine, job.dataset, job.progress, wanted).check

    if job.toolchain:
        limits.require_buildable(onnx, job.toolchain)
    return Checked(job, source, onnx, against_the_file)


def export(loaded: Loaded, source: exporter.GraphOf | None = None) -> Exported:
    job = loaded.job
    with collector_paused():
        merge = job.quantization is None or job.quantization.merges_blocks or loaded.options.precision not in EIGHT_BITS
        onnx = exporter.export(
            loaded.model if merge else loaded.model.unmerged(),
            loaded.options,
            partial(pixels_of, job.dataset.samples),
            job.progress,
            lambda rewrite: merge or not rewrite.merges_blocks,
            source,
        )
    if job.toolchain:
        limits.require_buildable(onnx, job.toolchain)
    return Exported(job, loaded.model, loaded.options, onnx)


def finish(exported: Exported) -> Finished:
    job, model, options = exported.job, exported.model, exported.options
    recorded = model.recorded_score if job.holds_to_record else None
    plain = with_nms(exported.onnx, options.nms)
    if options.precision not in EIGHT_BITS or job.quantization is None:
        against_original = partial(_against_original, job, model, plain, job.dataset, Expectations(None, recorded))
        return Finished(job, model.source, plain, against_original)

    # The export itself is held to FP16's tolerances, which are far tighter.
    two_images = replace(job.dataset, samples=job.dataset.samples[:2])
    _check_on_cpu(exported.onnx, partial(_against_original, job, model, exported.onnx, two_images, Expectations()))
    quantized = quantize(exported.onnx, options.precision, job.quantization, job.dataset, job.progress)
    onnx, wanted = with_nms(quantized.onnx, options.nms), Expectations(quantized.summary, recorded)

    def against_reference(candidate: Runner) -> Check:
        if quantized.reference:
            return compare(quantized.reference, candidate, quantized.dataset, job.progress, wanted).check
        return _against_original(job, model, onnx, quantized.dataset, wanted, candidate)

    return Finished(job, model.source, onnx, against_reference, quantized, plain)


def check(graph: Finished) -> Checked:
    record = CheckRecord(
        model=graph.source.name,
        graph_sha256=digest(graph.onnx.data),
        check=_check_on_cpu(graph.onnx, graph.compare),
        quantization=graph.quantized.summary if graph.quantized else None,
    )
    return Checked(graph.job, graph.source, graph.onnx.with_check(record), graph.compare, graph.quantized, graph.fp16)


def build(graph: Checked) -> Built:
    if graph.job.toolchain is None:
        return Built(graph)
    return Built(graph, *build_plan(graph.onnx, graph.job.toolchain, graph.job.progress))


def run(built: Built) -> BuildResult:
    """Check the engine, if it can run on this machine."""
    graph, onnx = built.graph, built.graph.onnx
    checked, engine = onnx.record(graph.source.name), built.engine
    if engine and checked.quantization:
        require_eight_bits(engine, onnx.contract.precision, checked.quantization)
    engine = engine and engine.model_copy(update=_execute(built, engine))
    record = Record(tfexport=__version__, source=graph.source, contract=onnx.contract, onnx=checked, engine=engine)
    return BuildResult(record, onnx.data, built.plan, graph.quantized.file if graph.quantized else None)


def _execute(built: Built, engine: EngineRecord) -> dict[str, object]:
    """What running the engine adds to its record."""
    graph, toolchain, progress = built.graph, built.graph.job.toolchain, built.graph.job.progress
    assert toolchain and built.plan
    if (gpu := toolchain.gpu) is None or not tensorrt.runs_on(engine, gpu.capability):
        return {"not_executed": f"it is not for this machine's {gpu}" if gpu else "no GPU is in use on this machine"}
    try:
        runner = open_plan(built.plan, "the new engine", graph.onnx.contract, engine, gpu.index)
    except Unavailable as error:
        unchecked = "--device cpu builds it without running it." if engine.flavour == "rtx" else "Nothing was written."
        raise Unavailable(error.cause, f"{error.remedy}\n{unchecked}") from error
    with runner:
        passed, speed = _passed(graph.compare(runner)), None
        with advisory() as timing:
            if graph.quantized and graph.fp16:
                speed = time_against_fp16(runner, graph.fp16, graph.quantized.dataset.samples[0], toolchain, progress)
    return {"check": passed, "speed": speed, "not_timed": timing.reason}


def _against_original(
    job: Job, model: Original, onnx: OnnxFile, dataset: Dataset, wanted: Expectations, candidate: Runner
) -> Check:
    return check_against(model, candidate, onnx.graph, dataset, job.progress, wanted).check


def _check_on_cpu(onnx: OnnxFile, compare: Callable[[Runner], Check]) -> Check:
    with open_graph(onnx, "the exported graph", "cpu") as runner:
        return _passed(compare(runner))


def _passed(check: Check) -> Check:
    if check.failures:
        error = CheckFailed(check.complaint, "Nothing was written.")
        error.check = check
        raise error
    return check
