"""`build` and `export`: options in, files out."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from typing_extensions import Unpack

from tfexport.artifact.manifest import Source
from tfexport.artifact.reading import read_artifact
from tfexport.artifact.store import Artifact, Destination
from tfexport.calib.options import require_precision_support, require_quantizable
from tfexport.commands import settings, unapplied
from tfexport.commands.signatures import with_keywords
from tfexport.core.errors import BadInput
from tfexport.core.files import user_path
from tfexport.core.keywords import BuildKeywords, BuildSetKeywords, as_set
from tfexport.core.options import DEFAULT_MODEL, DEFAULT_OUT, EIGHT_BITS, GraphOptions, LoadOptions, Size
from tfexport.core.progress import silent
from tfexport.core.sources import ModelLike, ModelSource
from tfexport.data.samples import given_or_stock

if TYPE_CHECKING:
    from tfexport.artifact.onnx_file import OnnxFile
    from tfexport.pipeline import Job

_FOR_QUANTIZING = ("precision", "calib", "max_loss", "keep_float", "qat")


@with_keywords
def build(model: ModelLike = DEFAULT_MODEL, **options: Unpack[BuildKeywords]) -> Artifact:
    """Write a checked ONNX file, its TensorRT engine and their manifest. A failure changes no earlier file."""
    return write_artifacts(model, as_set(options), engines=True)[0]


@with_keywords
def export_onnx(model: ModelLike, **options: Unpack[BuildKeywords]) -> Artifact:
    """As `build`, but stop after the checked ONNX file. It needs no TensorRT, and ignores the engine's options."""
    return write_artifacts(model, as_set(options), engines=False)[0]


@with_keywords
def build_set(model: ModelLike = DEFAULT_MODEL, **options: Unpack[BuildSetKeywords]) -> list[Artifact]:
    """As `build`, for lists of `imgsz` and `source_size`."""
    if not all(isinstance(options.get(it, ()), list | tuple) for it in ("imgsz", "source_size")):
        raise BadInput("build_set takes lists of sizes.", 'Write imgsz=[320, "384x640"].')
    return write_artifacts(model, options, engines=True)


def write_artifacts(model: ModelLike, options: BuildSetKeywords, engines: bool) -> list[Artifact]:
    source = ModelSource.parse(model)
    if not (source.is_onnx and source.path) or (file := read_artifact(source.path)).is_foreign:
        return _from_model(source, options, engines)
    from tfexport.artifact.onnx_file import OnnxFile

    onnx = OnnxFile.parse(file.data, file.path)
    if options.get("precision") in EIGHT_BITS and onnx.contract.precision not in EIGHT_BITS:
        return [_quantized(source, onnx, options, engines)]
    if not engines:
        raise BadInput(
            f"{file.path} is already exported.", "`tfexport build` makes its engine, and --int8 quantizes it."
        )
    return [_from_onnx(source, onnx, options)]


def _from_model(source: ModelSource, options: BuildSetKeywords, engines: bool) -> list[Artifact]:
    first = settings.first_graph(options, source)
    job = _job(options, first, engines)
    from tfexport import pipeline

    options = settings.with_calibrated_shape(options, job.quantization)
    # Whatever can fail without the model fails now. Until the size is known, no artifact's name is claimed.
    known = source.is_built_in or (source.is_yolo_file and options.get("imgsz") and not options.get("source_size"))
    for graph in settings.graphs(options) if known else [first]:
        if not source.is_onnx:  # it may hold scales of its own
            require_quantizable(graph, job.quantization)
        _destination(source.stem, source, graph, job, {**options, "force": options.get("force") or not known})
    model = pipeline.load(source, settings.loading(options), job.progress)
    graphs = settings.graphs_for(model, options)
    if getattr(model, "quantized", False):
        job = replace(job, toolchain=job.toolchain and require_precision_support(job.toolchain, "int8"))
    else:
        for graph in graphs:
            require_quantizable(graph, job.quantization)
    places = [_destination(source.stem, source, graph, job, options) for graph in graphs]
    return [
        it.commit(pipeline.make(pipeline.Loaded(job, model, graph))) for graph, it in zip(graphs, places, strict=True)
    ]


def _job(options: BuildSetKeywords, graph: GraphOptions, engines: bool) -> "Job":
    toolchain = settings.toolchain(options, graph, optional=True) if engines else None
    from tfexport.pipeline import Job  # only now, so that a machine that cannot build is told so at once

    dataset, quantization = given_or_stock(options.get("data")), settings.quantization(options, [graph.precision])
    return Job(dataset, toolchain, quantization, options.get("progress", silent), holds_to_record=True)


def _destination(
    stem: str, source: ModelSource, graph: GraphOptions, job: "Job", options: BuildSetKeywords
) -> Destination:
    name = f"{stem}-{graph.tag}{job.toolchain.tag if job.toolchain else ''}"
    return Destination(user_path(options.get("out") or DEFAULT_OUT), name, source.origin, bool(options.get("force")))


def _quantized(source: ModelSource, onnx: "OnnxFile", options: BuildSetKeywords, engines: bool) -> Artifact:
    """One of our own files, in eight bits."""
    contract = onnx.contract
    onnx.record(str(source.path))  # an edited graph is refused
    _require_applicable(source, onnx, {key: it for key, it in options.items() if key not in _FOR_QUANTIZING})
    frame = contract.frame and Size(*contract.frame)
    shape = contract.size, contract.batch, options["precision"] or "int8", onnx.facts.optimized
    graph = GraphOptions(*shape, contract.layout, contract.nms, frame)
    job = _job(options, graph, engines)
    require_quantizable(graph, job.quantization)
    from tfexport import pipeline

    stem = source.stem.rpartition(f"-{contract.size}-")[0] or source.stem
    place = _destination(stem, source, graph, job, options)
    model = pipeline.load(source, LoadOptions(), job.progress)
    return place.commit(pipeline.make(pipeline.Loaded(job, model, graph)))


def _from_onnx(given: ModelSource, onnx: "OnnxFile", options: BuildSetKeywords) -> Artifact:
    contract, checked = onnx.contract, onnx.record(str(given.path))
    _require_applicable(given, onnx, options)
    toolchain = settings.toolchain(options, GraphOptions(contract.size, 1, contract.precision, layout=contract.layout))
    assert toolchain
    from tfexport import pipeline

    dataset = given_or_stock(options.get("data"))
    job = pipeline.Job(dataset, toolchain, None, options.get("progress", silent))
    source = Source(name=checked.model, sha256=onnx.facts.source_sha256, origin=given.origin)
    name = Path(given.name).stem.removesuffix(toolchain.tag) + toolchain.tag
    folder = user_path(options.get("out") or DEFAULT_OUT)
    destination = Destination(folder, name, source.origin, bool(options.get("force")), checked.sha256)
    return destination.commit(pipeline.make(pipeline.as_checked(job, onnx, source)))


def _require_applicable(source: ModelSource, onnx: "OnnxFile", options: Mapping[str, object]) -> None:
    if other := unapplied.graph_options(options, onnx.contract, onnx.facts):
        raise BadInput(
            f"{source.path} is already exported, so its {other[0].replace('_', ' ')} cannot be set.",
            "Leave that option out, or pass the checkpoint.",
        )
