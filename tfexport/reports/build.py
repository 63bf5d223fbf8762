"""What `build` and `export` say about their artifact."""

import shlex
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from tfexport.artifact.contract import Contract
from tfexport.artifact.manifest import Check, EngineRecord, listing
from tfexport.artifact.store import Artifact
from tfexport.core.installation.wheels import TITLES
from tfexport.reports import quantization
from tfexport.reports.page import UNTRAINED, Page
from tfexport.runtime import tensorrt

_FILES = ("onnx", "engine", "manifest", "stale_engine", "calibration")
_ALWAYS = ("box error", "logit error")
_WITH_BOXES = ("reference boxes", "missed boxes", "extra boxes", "agreement", "mask agreement", "keypoint agreement")
_WITH_LABELS = ("mAP", "top-1")


def build_page(artifacts: Sequence[Artifact], to_share: bool = False) -> Page:
    """A page `to_share` holds no absolute path."""
    first, *others = pages = [_page(_by_name(it) if to_share else it) for it in artifacts]
    if not others:
        return first
    return Page(
        first.title,
        [*first.summary, *(line for page in others for line in (f"\n{page.title}", *page.summary))],
        [table for page in pages for table in page.tables],
        {"ok": True, "artifacts": [page.document for page in pages]},
        (),
        lambda: (picture for page in pages for picture in page.pictures()),
    )


def _by_name(artifact: Artifact) -> Artifact:
    paths = {name: it for name in _FILES if (it := getattr(artifact, name)) and it.is_absolute()}
    names: dict[str, Any] = {name: Path(it.name) for name, it in paths.items()}
    return replace(artifact, **names)


def _page(artifact: Artifact) -> Page:
    files = {name: getattr(artifact, name) for name in _FILES}
    record = artifact.record
    document = {"ok": True, "files": files, "build_on_target": _command(artifact), **record.model_dump()}
    title, summary = describe_model(record.source.name, record.contract), record.onnx.quantization
    tables = quantization.sensitivity_tables(summary, record.contract.precision)
    return Page(
        title, list(_lines(artifact)), tables, document, (), partial(quantization.sensitivity_pictures, summary)
    )


def describe_model(name: str, contract: Contract) -> str:
    classes = f"{len(contract.names)} class{'es' * (len(contract.names) != 1)}"
    return f"{name}: {contract.size}, batch {contract.batch}, {contract.precision.upper()}, {classes}"


def _lines(artifact: Artifact) -> Iterator[str]:
    onnx, engine = artifact.record.onnx, artifact.record.engine
    if not artifact.record.contract.trained:
        yield f"  {UNTRAINED}"
    yield from (f"  {note}" for note in onnx.facts.notes)
    yield f"\nONNX      {artifact.onnx}"
    yield from (f"  {line}" for line in (*_check(onnx.check), *onnx.check.notes))
    if onnx.facts.kept_fp32:
        yield f"  Kept in FP32, for numbers near or past FP16's range: {', '.join(onnx.facts.kept_fp32)}"
    if onnx.facts.pinned_fp32:
        yield f"  Kept in FP32 by --keep-float: {listing(onnx.facts.pinned_fp32)}"
    precision = artifact.record.contract.precision
    if onnx.quantization:
        yield f"\nScales    {artifact.calibration or 'in the graph'}"
        yield from (f"  {line}" for line in quantization.quantization_lines(onnx.quantization, precision))
    if engine:
        yield f"\nEngine    {artifact.engine}"
        yield from (f"  {line}" for line in _engine(engine))
        if onnx.quantization:
            yield from (f"  {line}" for line in quantization.engine_lines(engine, onnx.quantization, precision))
    if command := _command(artifact):
        yield f"\nNo engine: the {artifact.record.contract.layout} layout needs standard TensorRT. On the target, run:"
        yield f"  {command}"
    if artifact.stale_engine:
        yield f"\n{artifact.stale_engine} is still from an earlier graph: `tfexport build` renews it."
    yield f"\nManifest  {artifact.manifest}"


def _command(artifact: Artifact) -> str | None:
    if artifact.engine or not artifact.record.contract.tensors.for_other_tool:
        return None
    return shlex.join(["tfexport", "build", f"./{artifact.onnx.name}", "--builder", "tensorrt"])


def _engine(engine: EngineRecord) -> Iterator[str]:
    yield from _check(engine.check) if engine.check else [f"Built but NOT executed: {engine.not_executed}."]
    yield f"GPUs: {tensorrt.describe_gpus(engine)}"
    only = "; trtexec, Triton, DeepStream and Ultralytics cannot load it" if engine.flavour == "rtx" else ""
    later = " or a later minor release" * engine.version_compatible
    yield f"Runtime: {TITLES[engine.flavour]} {engine.version}{later}{only}"
    chosen, workspace = engine.options, engine.options.workspace_bytes
    options = {
        "optimization level": chosen.optimization_level,
        "auxiliary streams": chosen.aux_streams,
        "workspace": workspace and f"{workspace / 2**20:g} MiB",
    }
    if given := [f"{name} {it}" for name, it in options.items() if it is not None]:
        yield f"Builder's options: {', '.join(given)}"
    if kernels := engine.kernels:
        text = f"Builder's listing: {kernels.count} kernels, {kernels.traffic_bytes / 1e6:.0f} MB of traffic"
        unfused = [attention for attention in engine.attentions if not attention.fused]
        if total := len(engine.attentions):
            text += f", {total - len(unfused)} of {total} attentions fused"
        yield text
        for reason in dict.fromkeys(it.reason for it in unfused):
            modules = list(dict.fromkeys(it.module for it in unfused if it.reason == reason))
            yield f"Not fused{f', since {reason}' * bool(reason)}: {listing(modules)}"
    elif engine.not_listed:
        yield f"Its kernels, and whether attention was fused, are UNKNOWN: {engine.not_listed}."


def _check(check: Check) -> Iterator[str]:
    reference = "PyTorch" if check.reference.startswith("PyTorch") else check.reference
    yield f"Matches {reference} on {check.images} image{'s' * (check.images != 1)}. Executed by {check.executed}."
    shown = _ALWAYS + _WITH_BOXES * bool(check.values.get("reference boxes"))
    yield ", ".join(f"{measure.name} {measure.reading}" for measure in check.measures if measure.name in shown)
    values = check.values
    for name in filter(values.__contains__, _WITH_LABELS):
        recorded = values.get(f"recorded {name}")
        own = "" if recorded is None else f"; the checkpoint recorded {recorded:.1f} on its own validation images"
        yield f"{name} {values[name]:.1f}, and {values[f'reference {name}']:.1f} in the reference{own}"
    if check.unjudged:
        yield f"Classes with too few boxes here to be judged on their own: {len(check.unjudged)}. `verify` lists them."
