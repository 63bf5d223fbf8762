"""The way from a model to a checked artifact: load, export, check, build, check, write."""

import contextlib
import gc
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from tfexport import __version__
from tfexport.bench.feed import batches
from tfexport.bench.parity import compare
from tfexport.contract import Contract
from tfexport.datasets import Dataset, load_dataset
from tfexport.engines import kernels
from tfexport.engines.builder import build_engine
from tfexport.engines.toolchain import Toolchain, choose_toolchain
from tfexport.errors import CheckFailed, Unavailable
from tfexport.files import StrPath, digest
from tfexport.manifest import Check, EngineRecord, OnnxRecord, Record
from tfexport.options import DEFAULT_MODEL, GraphOptions, Precision, Size, SizeLike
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


def build(
    model: StrPath = DEFAULT_MODEL,
    *,
    imgsz: SizeLike = 640,
    batch: int = 1,
    precision: Precision = "fp16",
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
    options = GraphOptions(Size.parse(imgsz), batch, precision)
    job = Job(ModelSource.parse(model), options, load_dataset(data), imports, progress)
    return _run(job, choose_toolchain(builder, target, device), Path(out), force)


def export_onnx(
    model: StrPath,
    *,
    imgsz: SizeLike = 640,
    batch: int = 1,
    precision: Precision = "fp16",
    out: StrPath = "artifacts",
    data: StrPath | None = None,
    imports: Sequence[str] = (),
    force: bool = False,
    progress: Progress = silent,
) -> Artifact:
    """As `build`, but stop after the checked ONNX file. It needs no TensorRT."""
    options = GraphOptions(Size.parse(imgsz), batch, precision)
    job = Job(ModelSource.parse(model), options, load_dataset(data), imports, progress)
    return _run(job, None, Path(out), force)


def _run(job: Job, toolchain: Toolchain | None, out: Path, force: bool) -> Artifact:
    job.options.size.require_multiple_of(32)
    name = f"{job.source.stem}-{job.options.tag}{toolchain.tag if toolchain else ''}"
    destination = Destination(out.expanduser(), name, job.source.origin, force)

    with _collector_paused():
        job.progress(f"Loading {job.source.name}")
        from tfexport.export.exporter import export  # PyTorch loads only now, after every cheap check
        from tfexport.models.model import load_model

        model = load_model(job.source, job.imports)
        contract = model.contract(job.options)
        exported = export(model, contract, (it.pixels for it in batches(job.dataset.samples, contract)), job.progress)

    with OnnxRunner(exported.onnx, "the exported graph", "cpu") as runner:
        check = _check(job, model, runner)
    onnx = OnnxRecord(
        sha256=digest(exported.onnx), attentions=exported.attentions, kept_fp32=exported.kept_fp32, check=check
    )
    plan, engine = _engine(job, model, contract, exported.onnx, onnx, toolchain) if toolchain else (None, None)
    record = Record(tfexport=__version__, source=model.source, contract=contract, onnx=onnx, engine=engine)
    return destination.commit(record, exported.onnx, plan)


def _engine(
    job: Job, model: "Model", contract: Contract, graph: bytes, onnx: OnnxRecord, toolchain: Toolchain
) -> tuple[bytes, EngineRecord]:
    built = build_engine(graph, toolchain, job.progress)
    record = EngineRecord(
        sha256=digest(built.plan),
        flavour=toolchain.library.flavour,
        version=toolchain.library.version,
        target=toolchain.target,
        kernels=kernels.summarize(built.kernels),
        attentions=kernels.mark_fused(onnx.attentions, built.kernels),
    )
    gpu = toolchain.gpu
    if gpu is None or not tensorrt.runs_on(record.target, gpu.capability):
        reason = f"it is not for this machine's {gpu}" if gpu else "no GPU is in use on this machine"
        return built.plan, record.model_copy(update={"not_executed": reason})
    try:
        runner = open_plan(built.plan, "the new engine", contract, record, gpu.index)
    except Unavailable as error:
        raise Unavailable(
            error.cause, "Update the NVIDIA driver, or pass --device cpu to build without running."
        ) from error
    with runner:
        return built.plan, record.model_copy(update={"check": _check(job, model, runner)})


def _check(job: Job, model: "Model", candidate: Runner) -> Check:
    from tfexport.models.torch_runner import TorchRunner

    reference = TorchRunner(model, candidate.contract.model_copy(update={"batch": 1}))
    check = compare(reference, candidate, job.dataset, job.progress).check
    if check.failures:
        found = "; ".join(f"{it.name} is {it.reading} ({it.limit})" for it in check.failures)
        error = CheckFailed(f"the check on {check.executed} failed: {found}.", "Nothing was written.")
        error.check = check
        raise error
    return check


@contextlib.contextmanager
def _collector_paused() -> Iterator[None]:
    """Importing and tracing make millions of lasting objects; rescanning them takes a third of a build."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()
