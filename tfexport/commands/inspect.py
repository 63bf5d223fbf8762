"""`inspect`: what a model or an artifact is made of, and what this machine can do with it."""

from typing import TYPE_CHECKING, Any

from typing_extensions import Unpack

from tfexport.artifact.contract import Contract
from tfexport.artifact.description import Description
from tfexport.artifact.manifest import EngineRecord, GraphInfo
from tfexport.artifact.reading import ArtifactFile, is_artifact, read_artifact
from tfexport.artifact.stored import Stored
from tfexport.commands import unapplied
from tfexport.commands.signatures import with_keywords
from tfexport.core.errors import TfexportError, Unavailable
from tfexport.core.keywords import InspectKeywords, as_set
from tfexport.core.options import Device, GraphOptions
from tfexport.core.progress import silent
from tfexport.core.sources import ModelLike, ModelSource
from tfexport.engines.environment import Environment, survey
from tfexport.runtime.engine_file import require_runtime
from tfexport.runtime.loading import open_file

if TYPE_CHECKING:  # the machine and an engine are inspected with the runtime's requirements alone
    from tfexport.artifact.onnx_file import OnnxFile

_STATED = ("description", "version", "task", "head", "imgsz", "batch", "stride", "names", "args")


class InspectedModel(Stored):
    name: str
    # Only an engine from Ultralytics lacks these. It has what its header states.
    contract: Contract | None
    anchors: int | None
    facts: GraphInfo | None
    stated: dict[str, Any] | None = None
    engine: EngineRecord | None  # the file's own, or one that was built to read its listing
    engine_status: str


class Inspection(Stored):
    subject: InspectedModel | None
    environment: Environment
    notes: tuple[str, ...] = ()


@with_keywords
def inspect(path: ModelLike = None, **options: Unpack[InspectKeywords]) -> Inspection:
    """The options are those of `build`. An artifact has its own shape, precision and graph."""
    subject, notes = None, unapplied.notes(unapplied.engine_options(options), "no model was named")
    if is_artifact(path):
        subject = _artifact(file := read_artifact(path), options)
        ignored = unapplied.graph_options(as_set(options), subject.contract, subject.facts) if subject.contract else []
        ignored += unapplied.engine_options(options) if file.path.suffix.lower() == ".engine" else []
        notes = unapplied.notes(ignored, f"{file.path.name} is already built")
    elif path is not None:
        source = ModelSource.parse(path)
        subject, notes = _graph(source.name, _exported(source, options), options), []
    return Inspection(subject=subject, environment=survey()[0], notes=tuple(notes))


def _artifact(file: ArtifactFile, options: InspectKeywords) -> InspectedModel:
    name, device = file.path.name, options.get("device")
    if file.header is not None:
        return _foreign_engine(file, device)
    if file.is_foreign:
        from tfexport.commands import foreign

        model = foreign.imported(file)
        return _graph(name, foreign.as_it_is(model), options, model.whole)
    described = Description(file)
    if not described.engine and described.onnx:
        return _graph(name, described.onnx, options)
    assert described.engine
    try:
        status = f"It can run on {require_runtime(name, described.engine, device)[0]}."
    except Unavailable as error:
        status = " ".join(str(error).splitlines())
    return _subject(name, described.contract, described.facts, described.engine, status)


def _foreign_engine(file: ArtifactFile, device: Device) -> InspectedModel:
    """Its tensors show only where it loads."""
    stated = {key: it for key, it in (file.header or {}).items() if key in _STATED}
    try:
        with open_file(file, device) as runner:
            contract, status = runner.contract, f"It runs on {runner.backend}."
    except Unavailable as error:
        contract, status = None, " ".join(str(error).splitlines())
    return _subject(file.path.name, contract, None, None, status).model_copy(update={"stated": stated})


def _graph(name: str, onnx: "OnnxFile", options: InspectKeywords, contract: Contract | None = None) -> InspectedModel:
    return _subject(name, contract or onnx.contract, onnx.facts, *_listed(onnx, options))


def _subject(
    name: str, contract: Contract | None, facts: GraphInfo | None, engine: EngineRecord | None, status: str
) -> InspectedModel:
    anchors = contract.anchors if contract else None
    return InspectedModel(
        name=name, contract=contract, anchors=anchors, facts=facts, engine=engine, engine_status=status
    )


def _exported(source: ModelSource, given: InspectKeywords) -> "OnnxFile":
    """The graph that `build` would make, unchecked."""
    from tfexport import pipeline
    from tfexport.calib.options import require_quantizable
    from tfexport.commands import settings
    from tfexport.data.datasets import load_dataset

    first = settings.first_graph(options := as_set(given), source)
    quantization = settings.quantization(options, [first.precision])
    options = settings.with_calibrated_shape(options, quantization)
    job = pipeline.Job(load_dataset(options.get("data")), None, quantization, options.get("progress", silent))
    model = pipeline.load(source, settings.loading(options), job.progress)
    (graph,) = settings.graphs_for(model, options)
    require_quantizable(graph, quantization)
    return pipeline.finish(pipeline.export(pipeline.Loaded(job, model, graph))).onnx


def _listed(onnx: "OnnxFile", options: InspectKeywords) -> tuple[EngineRecord | None, str]:
    from tfexport.commands import settings
    from tfexport.engines import limits
    from tfexport.engines.plans import build_plan

    try:  # as a native graph, since any builder can list another tool's layout
        toolchain = settings.toolchain(options, GraphOptions(onnx.contract.size, 1, onnx.contract.precision))
        assert toolchain
        limits.require_buildable(onnx, toolchain)
    except TfexportError as error:
        if unapplied.engine_options(options) or options.get("device") is not None:
            raise
        return None, f"No listing: {error.cause}"  # the file may be for another machine
    engine = build_plan(onnx, toolchain, options.get("progress", silent))[1]
    return engine, f"No listing: {engine.not_listed}." if engine.not_listed else "Built here, not executed or kept."
