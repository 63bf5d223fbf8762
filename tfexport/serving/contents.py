"""What a consumer's folder holds, before it is written, and the part that both consumers share."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from tfexport.artifact.manifest import EngineRecord
from tfexport.core.installation.wheels import TITLES
from tfexport.core.options import BuilderOptions
from tfexport.runtime import tensorrt
from tfexport.serving.payload import Payload

Consumer = Literal["triton", "deepstream"]
SCRIPT = "build-plan.sh"


@dataclass(frozen=True)
class Contents:
    files: dict[str, bytes]  # by relative path
    plan: str  # where the plan is, or belongs
    guide: list[str]


def build_script(payload: Payload, onnx: str, plan: str, *then: str) -> bytes:
    """Builds the plan in its place. Strong typing and no TF32 keep the precision that was checked."""
    chosen = "".join(f" {it}" for it in _trtexec_options(payload.engine.options)) if payload.engine else ""
    lines = [
        "#!/bin/sh",
        "# Run this on the GPU and with the TensorRT release that will load the plan. Arguments go to trtexec.",
        "set -eu",
        'cd "$(dirname "$0")"',
        'PATH="$PATH:/usr/src/tensorrt/bin"',
        "trap 'rm -f .draft.plan' EXIT",
        f'trtexec --onnx={onnx} --saveEngine=.draft.plan --stronglyTyped --noTF32 --skipInference{chosen} "$@"',
        "test -s .draft.plan",
        f'mkdir -p "$(dirname {plan})"',
        f"mv .draft.plan {plan}",
        *then,
    ]
    return "\n".join([*lines, ""]).encode()


def _trtexec_options(options: BuilderOptions) -> list[str]:
    """Those that the engine was built with, as `tune` may have chosen them."""
    given = {
        "--builderOptimizationLevel=": options.optimization_level,
        "--maxAuxStreams=": options.aux_streams,
        "--memPoolSize=workspace:": options.workspace_bytes and math.ceil(options.workspace_bytes / 2**20),
    }
    return [f"{flag}{it}" for flag, it in given.items() if it is not None]


def plan_guide(payload: Payload, consumer: Consumer, onnx: str, options: str = "") -> Iterator[str]:
    """Whether the folder has a plan, and how to build one on the target."""
    engine = payload.engine
    if payload.manifest is None:
        yield "The ONNX file had no manifest beside it, so the record of its check is not included."
    if "keep_convolutions" in payload.facts.rewrites:  # a rewrite of tfexport 0.1
        yield "This ONNX file holds a dilation for TensorRT-RTX, which may slow trtexec's plan. Export it again."
    if engine and payload.plan:
        yield f"The plan needs {describe_engine(engine)}. For another release or GPU, run there:"
    else:
        why = "a TensorRT-RTX engine loads only in TensorRT-RTX" if engine else "the artifact is an ONNX file"
        yield f"There is NO PLAN yet: {why}. To build one, run on the target:"
    yield f"  sh {SCRIPT}"
    yield "That plan is not checked. For a checked one, in a new package, run there instead:"
    yield f"  tfexport build {onnx} --builder tensorrt --out ../engines"
    yield f"  tfexport package ../engines/model-trt-sm*.engine --for {consumer}{options} --out ../{consumer}-checked"


def describe_engine(engine: EngineRecord) -> str:
    later = " or a later minor release" * engine.version_compatible
    return f"{TITLES[engine.flavour]} {engine.version}{later} on {tensorrt.describe_gpus(engine)}"
