"""An ONNX file's engine, with the record that describes it."""

from tfexport.artifact.manifest import EngineRecord
from tfexport.artifact.onnx_file import OnnxFile
from tfexport.artifact.ultralytics_format import engine_file
from tfexport.core.errors import advisory
from tfexport.core.files import digest
from tfexport.core.progress import Progress, silent
from tfexport.engines import kernels
from tfexport.engines.builder import build_engine
from tfexport.engines.toolchain import Toolchain


def build_plan(onnx: OnnxFile, toolchain: Toolchain, progress: Progress = silent) -> tuple[bytes, EngineRecord]:
    built = build_engine(onnx.data, toolchain, progress, onnx.facts.optimized)
    plan, listing, attentions = engine_file(built.plan, onnx.contract), None, onnx.facts.attentions
    with advisory() as failure:
        listed = built.kernels
        listing, attentions = kernels.summarize(listed), kernels.mark_fused(onnx.facts, onnx.contract.precision, listed)
    return plan, EngineRecord(
        sha256=digest(plan),
        flavour=toolchain.library.flavour,
        version=toolchain.library.version,
        target=toolchain.target,
        cuda=toolchain.cuda,
        hardware_compatible=toolchain.hardware_compatible,
        version_compatible=toolchain.version_compatible,
        options=toolchain.options,
        kernels=listing,
        attentions=attentions,
        not_listed=None if listing else failure.reason or "the builder listed none",
    )
