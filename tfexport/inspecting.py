"""`inspect`: what a model or an artifact is made of, and what this machine can do with it."""

from collections.abc import Sequence
from importlib import metadata
from pathlib import Path

from tfexport.contract import Contract, Stored
from tfexport.datasets import load_dataset
from tfexport.engines.toolchain import Toolchain, choose_toolchain
from tfexport.errors import Unavailable
from tfexport.files import StrPath, read_bytes
from tfexport.machine import describe_cpu
from tfexport.manifest import EngineRecord, Facts
from tfexport.onnx_file import OnnxFile
from tfexport.options import GraphOptions, Precision, Size, SizeLike
from tfexport.pipeline import Job, build_plan, export, load
from tfexport.progress import Progress, silent
from tfexport.runtime import gpus, tensorrt
from tfexport.runtime.engine_file import find_record, require_runtime
from tfexport.sources import ModelSource

_PACKAGES = ("torch", "ultralytics", "onnxruntime-gpu", "onnxruntime", "tensorrt", "tensorrt-rtx", "cuda-bindings")


class Environment(Stored):
    cpu: str
    gpus: list[str]
    packages: dict[str, str]
    builds: str
    runs: str


class Subject(Stored):
    name: str
    contract: Contract
    anchors: int
    facts: Facts
    engine: EngineRecord | None  # the file's own, or one that was built to read its listing
    engine_status: str


class Inspection(Stored):
    subject: Subject | None
    environment: Environment


def inspect(
    path: StrPath | None = None,
    *,
    imgsz: SizeLike = 640,
    batch: int = 1,
    precision: Precision = "fp16",
    optimize: bool = True,
    imports: Sequence[str] = (),
    progress: Progress = silent,
) -> Inspection:
    """The size, batch and precision apply to a model; an artifact has its own."""
    options = GraphOptions(Size.parse(imgsz), batch, precision, optimize)
    try:
        toolchain = choose_toolchain()
        builds = f"engines with {toolchain.library.title}, for {tensorrt.describe_target(toolchain.target)}"
    except Unavailable as error:
        toolchain, builds = None, f"no engines: {error.cause} {error.remedy}"
    subject = None if path is None else _subject(Path(path).expanduser(), options, imports, toolchain, progress)
    return Inspection(subject=subject, environment=_environment(builds, toolchain))


def _subject(
    path: Path, options: GraphOptions, imports: Sequence[str], toolchain: Toolchain | None, progress: Progress
) -> Subject:
    engine: EngineRecord | None
    if path.suffix.lower() == ".engine":
        record, engine = find_record(path, read_bytes(path))
        contract, facts = record.contract, record.onnx.facts
        try:
            status = f"It can run on {require_runtime(path.name, engine, None)[0]}."
        except Unavailable as error:
            status = " ".join(error.cause.splitlines())
    else:
        if path.suffix.lower() == ".onnx":
            onnx = OnnxFile.read(path)
        else:
            job = Job(ModelSource.parse(path), options, load_dataset(None), imports, progress)
            onnx = export(job, load(job))
        contract, facts = onnx.contract, onnx.facts
        engine = build_plan(onnx, toolchain, progress)[1] if toolchain else None
        status = "Built here to read the listing; not executed or kept." if engine else "No builder, so no listing."
    return Subject(
        name=path.name, contract=contract, anchors=contract.anchors, facts=facts, engine=engine, engine_status=status
    )


def _environment(builds: str, toolchain: Toolchain | None) -> Environment:
    installed = {package: next(iter(metadata.distributions(name=package)), None) for package in _PACKAGES}
    found = gpus.present()
    runs = "ONNX files on the CPU; no engines, for want of an NVIDIA GPU with a working driver"
    if found:
        runs = "ONNX files" + (f", and {toolchain.library.title} engines for {found[0]}" if toolchain else "")
    return Environment(
        cpu=describe_cpu(),
        gpus=list(map(str, found)),
        packages={package: it.version for package, it in installed.items() if it},
        builds=builds,
        runs=runs,
    )
