"""The way from a model to a checked artifact: load, export, quantize if asked, check, build, check, write."""

import contextlib
import gc
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from tfexport import __version__
from tfexport.bench.feed import pixels_of
from tfexport.calib.request import Request, float_options, parse_request, suited
from tfexport.datasets import Dataset, load_dataset
from tfexport.engines import kernels
from tfexport.engines.builder import build_engine
from tfexport.engines.toolchain import Toolchain, choose_toolchain
from tfexport.errors import CheckFailed, Unavailable
from tfexport.files import StrPath, digest
from tfexport.manifest import Check, EngineRecord, OnnxRecord, Record
from tfexport.onnx_file import OnnxFile
from tfexport.options import DEFAULT_MODEL, EIGHT_BITS, GraphOptions, Precision, Size, SizeLike
from tfexport.progress import Progress, silent
from tfexport.runtime import gpus, tensorrt
from tfexport.runtime.loading import open_plan
from tfexport.runtime.onnx_runner import OnnxRunner
from tfexport.runtime.runner import Runner
from tfexport.sources import ModelSource
from tfexport.store import Artifact, Destination

if TYPE_CHECKING:
    from tfexport.models.model import Model


@dataclass(frozen=True)
class Job:
    source: ModelSource
    options: GraphOptions
    dataset: Dataset
    imports: Sequence[str]
    progress: Progress
    request: Request | None = None  # for INT8 and FP8
    reference: Runner | None = None  # to check against, if not PyTorch

    def __post_init__(self) -> None:
        float_options(self.options, self.request)  # it refuses what cannot be quantized


@dataclass(frozen=True)
class Product:
    model: "Model"
    onnx: OnnxFile
    plan: bytes | None
    record: Record
    calibration: bytes | None = None


def build(
    model: StrPath = DEFAULT_MODEL,
    *,
    imgsz: SizeLike = 640,
    batch: int = 1,
    precision: Precision = "fp16",
    calib: StrPath | None = None,
    max_loss: float | None = None,
    keep_float: Sequence[str] = (),
    sensitivity: bool = False,
    optimize: bool = True,
    out: StrPath = "artifacts",
    data: StrPath | None = None,
    imports: Sequence[str] = (),
    builder: str = "auto",
    target: str | None = None,
    device: gpus.Device = None,
    force: bool = False,
    progress: Progress = silent,
) -> Artifact:
    """Write a checked ONNX file, its TensorRT engine and their manifest. A failure changes no earlier file."""
    options = GraphOptions(Size.parse(imgsz), batch, precision, optimize)
    source, dataset = ModelSource.parse(model), load_dataset(data)
    request = parse_request([precision], calib, max_loss, keep_float, sensitivity, device, progress)
    job = Job(source, options, dataset, imports, progress, request)
    return _write(job, suited(choose_toolchain(builder, target, device), precision), Path(out), force)


def export_onnx(
    model: StrPath,
    *,
    imgsz: SizeLike = 640,
    batch: int = 1,
    precision: Precision = "fp16",
    calib: StrPath | None = None,
    max_loss: float | None = None,
    keep_float: Sequence[str] = (),
    sensitivity: bool = False,
    optimize: bool = True,
    out: StrPath = "artifacts",
    data: StrPath | None = None,
    imports: Sequence[str] = (),
    force: bool = False,
    progress: Progress = silent,
) -> Artifact:
    """As `build`, but stop after the checked ONNX file. It needs no TensorRT."""
    options = GraphOptions(Size.parse(imgsz), batch, precision, optimize)
    source, dataset = ModelSource.parse(model), load_dataset(data)
    request = parse_request([precision], calib, max_loss, keep_float, sensitivity, None, progress)
    return _write(Job(source, options, dataset, imports, progress, request), None, Path(out), force)


def _write(job: Job, toolchain: Toolchain | None, out: Path, force: bool) -> Artifact:
    name = f"{job.source.stem}-{job.options.tag}{toolchain.tag if toolchain else ''}"
    destination = Destination(out.expanduser(), name, job.source.origin, force)
    product = make(job, toolchain)
    return destination.commit(product.record, product.onnx.data, product.plan, product.calibration)


def make(job: Job, toolchain: Toolchain | None) -> Product:
    """Everything that a build makes, in memory."""
    model, onnx = load_and_export(job, toolchain)
    if job.request and job.options.precision in EIGHT_BITS:
        return _make_quantized(job, job.request, model, onnx, toolchain)
    return _check_and_build(job, model, onnx, toolchain)


def _make_quantized(job: Job, request: Request, model: "Model", fp16: OnnxFile, toolchain: Toolchain | None) -> Product:
    from tfexport.calib.engine import assess_engine
    from tfexport.calib.quantize import quantize

    # The export itself is held to FP16's tolerances, which are far tighter.
    _check_and_build(replace(job, dataset=replace(job.dataset, samples=job.dataset.samples[:2])), model, fp16, None)
    quantized = quantize(fp16, job.options.precision, request, job.dataset, job.progress)
    job = replace(job, dataset=quantized.dataset, reference=quantized.reference)
    product = _check_and_build(job, model, quantized.onnx, toolchain)
    checked, engine = product.record.onnx.model_copy(update={"quantization": quantized.summary}), product.record.engine
    if toolchain and engine and product.plan:
        engine = assess_engine(quantized, product.plan, engine, toolchain, job.progress)
    record = product.record.model_copy(update={"onnx": checked, "engine": engine})
    return replace(product, record=record, calibration=quantized.file)


def _check_and_build(job: Job, model: "Model", onnx: OnnxFile, toolchain: Toolchain | None) -> Product:
    with OnnxRunner(onnx.data, "the exported graph", "cpu") as runner:
        checked = OnnxRecord(sha256=digest(onnx.data), facts=onnx.facts, check=_check(job, model, onnx, runner))
    plan = engine = None
    if toolchain:
        plan, engine = build_plan(onnx, toolchain, job.progress)
        engine = _check_engine(job, model, onnx, plan, engine, toolchain.gpu)
    record = Record(tfexport=__version__, source=model.source, contract=onnx.contract, onnx=checked, engine=engine)
    return Product(model, onnx, plan, record)


def load_and_export(job: Job, toolchain: Toolchain | None) -> tuple["Model", OnnxFile]:
    options = float_options(job.options, job.request)
    if toolchain and toolchain.library.flavour == "tensorrt":  # that rewrite works round TensorRT-RTX alone
        options = replace(options, skipped_rewrites=(*options.skipped_rewrites, "keep_convolutions"))
    with collector_paused():
        job.progress(f"Loading {job.source.name}")
        from tfexport.export.exporter import export  # PyTorch loads only now, after every cheap check
        from tfexport.models.model import load_model

        model = load_model(job.source, job.imports)
        return model, export(model, options, partial(pixels_of, job.dataset.samples), job.progress)


def build_plan(onnx: OnnxFile, toolchain: Toolchain, progress: Progress) -> tuple[bytes, EngineRecord]:
    built = build_engine(onnx.data, toolchain, progress)
    return built.plan, EngineRecord(
        sha256=digest(built.plan),
        flavour=toolchain.library.flavour,
        version=toolchain.library.version,
        target=toolchain.target,
        kernels=kernels.summarize(built.kernels),
        attentions=kernels.mark_fused(onnx.facts.attentions, built.kernels),
    )


def _check_engine(
    job: Job, model: "Model", onnx: OnnxFile, plan: bytes, record: EngineRecord, gpu: gpus.Gpu | None
) -> EngineRecord:
    if gpu is None or not tensorrt.runs_on(record.target, gpu.capability):
        reason = f"it is not for this machine's {gpu}" if gpu else "no GPU is in use on this machine"
        return record.model_copy(update={"not_executed": reason})
    try:
        runner = open_plan(plan, "the new engine", onnx.contract, record, gpu.index)
    except Unavailable as error:
        remedy = "Update the NVIDIA driver, or pass --device cpu to build without running."
        raise Unavailable(error.cause, remedy) from error
    with runner:
        return record.model_copy(update={"check": _check(job, model, onnx, runner)})


def _check(job: Job, model: "Model", onnx: OnnxFile, candidate: Runner) -> Check:
    from tfexport.bench.parity import compare
    from tfexport.checking import check_against

    if job.reference:
        check = compare(job.reference, candidate, job.dataset, job.progress).check
    else:
        check = check_against(model, candidate, onnx, job.dataset, job.progress).check
    if check.failures:
        error = CheckFailed(check.complaint, "Nothing was written.")
        error.check = check
        raise error
    return check


@contextlib.contextmanager
def collector_paused() -> Iterator[None]:
    """Importing and tracing make millions of lasting objects; rescanning them takes a third of a build."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            if not gc.get_freeze_count():  # straight to the oldest generation, unless the program froze its own
                gc.freeze()
                gc.unfreeze()
            gc.enable()
