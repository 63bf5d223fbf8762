"""Manifests and checks, in words."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from tfexport.cli.terminal import say
from tfexport.contract import Contract
from tfexport.manifest import Attention, Check, EngineRecord, KernelSummary
from tfexport.runtime import tensorrt

if TYPE_CHECKING:
    from tfexport.store import Artifact

UNTRAINED = "UNTRAINED: its weights are random, so it is good for timing and finds nothing."
_HEADLINE = ("box error", "logit error", "reference boxes", "missed boxes", "extra boxes", "agreement", "mAP")


def print_artifact(artifact: "Artifact") -> None:
    record = artifact.record
    print_model(record.source.name, record.contract)
    say(f"\nONNX      {artifact.onnx}")
    _print_check(record.onnx.check)
    for note in record.onnx.check.notes:
        say(f"  {note}")
    if record.onnx.kept_fp32:
        say(f"  Kept in FP32, for numbers near or past FP16's range: {', '.join(record.onnx.kept_fp32)}")
    if record.engine:
        say(f"\nEngine    {artifact.engine}")
        print_engine(record.engine)
    if artifact.stale_engine:
        say(f"\n{artifact.stale_engine} is still from an earlier graph: `tfexport build` renews it.")
    say(f"\nManifest  {artifact.manifest}")


def print_model(name: str, contract: Contract) -> None:
    classes = f"{len(contract.names)} class{'es' * (len(contract.names) != 1)}"
    say(f"{name}: {contract.size}, batch {contract.batch}, {contract.precision.upper()}, {classes}")
    if not contract.trained:
        say(f"  {UNTRAINED}")


def print_engine(engine: EngineRecord) -> None:
    if engine.check:
        _print_check(engine.check)
    else:
        say(f"  Built but NOT executed: {engine.not_executed}.")
    say(f"  GPUs: {tensorrt.describe_target(engine.target)}")
    only = "; trtexec, Triton, DeepStream and Ultralytics cannot load it" if engine.flavour == "rtx" else ""
    say(f"  Runtime: {tensorrt.TITLES[engine.flavour]} {engine.version}{only}")
    if engine.kernels:
        say(f"  Builder's listing: {describe_listing(engine.kernels, engine.attentions)}")


def describe_listing(kernels: KernelSummary, attentions: Sequence[Attention]) -> str:
    text = f"{kernels.count} kernels, {kernels.traffic_bytes / 1e6:.0f} MB of traffic"
    unfused = [attention.module for attention in attentions if not attention.fused]
    if attentions:
        text += f", {len(attentions) - len(unfused)} of {len(attentions)} attentions fused"
    return text + (f" (not {', '.join(unfused)})" if unfused else "")


def _print_check(check: Check) -> None:
    say(f"  Matches PyTorch on {check.images} image{'s' * (check.images != 1)}. Executed by {check.executed}.")
    shown = [
        it for it in check.measures if it.name in _HEADLINE and (check["reference boxes"] or "boxes" not in it.name)
    ]
    say("  " + ", ".join(f"{measure.name} {measure.reading}" for measure in shown))
