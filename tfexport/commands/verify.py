"""`verify`: an artifact against a model, on a user's images."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace

import onnx_ir as ir
from typing_extensions import Unpack

from tfexport import pipeline
from tfexport.artifact.contract import Contract
from tfexport.artifact.description import Description
from tfexport.artifact.fitting import class_names
from tfexport.artifact.foreign import ForeignContract
from tfexport.artifact.manifest import Check, Measure
from tfexport.artifact.reading import ArtifactFile, read_artifact
from tfexport.commands import foreign
from tfexport.commands.signatures import with_keywords
from tfexport.core.errors import BadInput
from tfexport.core.keywords import VerifyKeywords
from tfexport.core.options import EIGHT_BITS, Device, GraphOptions, LoadOptions, Precision, Size, StrPath
from tfexport.core.progress import silent
from tfexport.core.sources import ModelLike, ModelSource
from tfexport.data.datasets import NoImages
from tfexport.data.samples import given_or_stock
from tfexport.graph.simulation.sessions import open_graph
from tfexport.models.imported.base import OnnxModel
from tfexport.models.original import Original
from tfexport.parity.accumulator import Example
from tfexport.parity.checking import check_against, check_range
from tfexport.parity.gate import Expectations
from tfexport.parity.tiles import as_tiles, with_tiled_accuracy
from tfexport.runtime.loading import open_file
from tfexport.runtime.runner import Runner
from tfexport.runtime.tiles import Tiling

_OTHER_RELEASE = (
    "Releases of Ultralytics pick RT-DETR's boxes in different ways: --import the one that wrote this file."
)


@dataclass(frozen=True)
class Verdict:
    artifact: str
    against: str
    contract: Contract
    check: Check
    worst: list[Example] = field(default_factory=list)
    module_errors: dict[str, float] = field(default_factory=dict)
    built_from: str | None = None  # the artifact's own checkpoint, if `against` is another file

    @property
    def passed(self) -> bool:
        return not self.check.failures


@dataclass(frozen=True)
class _Subject:
    name: str
    runner: Runner
    graph: Callable[[], ir.Model] | None = None
    ours: Description | None = None  # None for one of Ultralytics' files
    notes: tuple[str, ...] = ()


@with_keywords
def verify(artifact: StrPath, against: ModelLike, **options: Unpack[VerifyKeywords]) -> Verdict:
    """A failed check is a result, not an exception: read `passed`."""
    if (least := options.get("min_agreement")) is not None and not 0 <= least <= 100:
        raise BadInput(f"the least agreement is {least}.", "Use a number from 0 to 100.")
    source, subject = ModelSource.parse(against), _opened(read_artifact(artifact), options.get("device"))
    with subject.runner:
        return _verify(subject, source, options)


def _opened(file: ArtifactFile, device: Device) -> _Subject:
    if file.header is not None:
        return _Subject(file.path.name, open_file(file, device))
    if file.is_foreign:
        model = foreign.imported(file)
        notes = ("It was compared anchor by anchor, before its own top-k or NMS.",) * (model.whole is not model.own)
        return _Subject(file.path.name, model.as_candidate(), model.named, None, notes)
    described = Description(file)
    onnx = described.onnx
    runner = open_graph(onnx, str(file.path), device) if onnx and not described.engine else open_file(file, device)
    return _Subject(file.path.name, runner, onnx.graph if onnx else None, described)


def _verify(subject: _Subject, source: ModelSource, options: VerifyKeywords) -> Verdict:
    runner, artifact, progress = subject.runner, subject.ours, options.get("progress", silent)
    ours, stated = runner.contract, artifact.stated_check if artifact else None

    def not_comparable(measure: Measure, cause: str) -> Verdict:
        check = Check(executed="nothing", reference="nothing", images=0, measures=(measure,), cause=cause)
        return Verdict(subject.name, source.name, ours, check)

    tiling = Tiling.of(options, ours)
    try:
        pictures = given_or_stock(options.get("data"))
    except NoImages as error:
        return not_comparable(Measure(name="images", value=0, at_least=1), error.cause)
    dataset = as_tiles(pictures, tiling, ours) if tiling else pictures
    one_to_one = ours.one_to_one if isinstance(ours, ForeignContract) else ours.head.nms_free
    model = pipeline.load(source, LoadOptions(options.get("imports") or (), prefers_one_to_one=one_to_one), progress)

    same_file = artifact is not None and artifact.facts.source_sha256 == model.source.sha256
    other = None if same_file or artifact is None else stated.model if stated else "another file"
    batch = getattr(model, "fixed_batch", None) or ours.batch
    frame = Size(*ours.frame) if ours.frame else None
    theirs = model.contract(GraphOptions(ours.size, batch, ours.precision, frame=frame))
    if different := _differences(ours, theirs):
        cause = f"The artifact is of another model: its {' and '.join(different)} are not those of {source.name}."
        measure = Measure(name="contract differences", value=len(different), at_most=0)
        return replace(not_comparable(measure, cause), built_from=other)

    quantization, coarser = stated.quantization if stated else None, None if same_file else _coarser(model, ours)
    wanted = Expectations(quantization, model.recorded_score, options.get("min_agreement"), coarser)
    found = check_against(model, runner, subject.graph, dataset, progress, wanted, bool(options.get("trace_modules")))
    check = found.check.model_copy(update={"notes": (*found.check.notes, *subject.notes)})
    unlike = [it for it in artifact.facts.notes if it not in model.notes] if artifact and source.is_yolo_file else []
    if check.failures and isinstance(ours, ForeignContract) and ours.form == "scores" and source.is_yolo_file:
        check = check.model_copy(update={"notes": (*check.notes, _OTHER_RELEASE)})
    if check.failures and same_file and unlike:
        cause = f"Pass the --import that it was built with. Its build says: {unlike[0]}"
        check = check.model_copy(update={"cause": cause})
    if subject.graph and ours.precision != "fp32" and (artifact or check.failures):  # theirs may hold infinite masks
        check = check_range(check, subject.graph(), ours, dataset, progress)
    if tiling:
        note = f"The images are {len(pictures.samples)} pictures and their {tiling}. Any mAP is of the merged boxes."
        check = with_tiled_accuracy(check, runner, pictures, tiling, progress)
        check = check.model_copy(update={"notes": (*check.notes, note)})
    return Verdict(subject.name, source.name, ours, check, found.worst, found.module_errors, other)


def _coarser(model: Original, ours: Contract) -> Precision | None:
    """An ONNX file's weights may have been rounded further than the artifact's."""
    theirs = model.own.precision if isinstance(model, OnnxModel) else "fp32"
    return theirs if ours.precision == "fp32" or (ours.precision == "fp16" and theirs in EIGHT_BITS) else None


def _differences(ours: Contract, theirs: Contract) -> list[str]:
    """An ONNX file does not show what class a head is, nor what its convolutions take and give."""
    # Only the files of YOLOv5 and v7 may lack names.
    nameless = any(
        it.head.anchors_per_cell > 1 and it.names == class_names(None, len(it.names)) for it in (ours, theirs)
    )

    def traits(contract: Contract) -> dict[str, object]:
        head, preprocessing = contract.head, contract.preprocessing.model_dump(exclude={"size_multiple"})
        picked = isinstance(ours, ForeignContract) and ours.form == "rows" and not theirs.head.queries
        rows = () if picked else (head.strides, contract.anchors, head.nms_free)
        outputs = head.task, head.extra, head.keypoints, head.mask_stride, *rows
        names = len(contract.names) if nameless else contract.names
        return {"names": names, "head": outputs, "channels": contract.channels, "preprocessing": preprocessing}

    return [name for name, it in traits(ours).items() if it != traits(theirs)[name]]
