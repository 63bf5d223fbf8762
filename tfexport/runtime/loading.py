"""Choosing the runner for an artifact."""

from tfexport.artifact.contract import Contract
from tfexport.artifact.manifest import EngineRecord
from tfexport.artifact.reading import ArtifactFile, read_artifact
from tfexport.artifact.ultralytics_format import bare_plan
from tfexport.core.installation.imports import onnxruntime_crash
from tfexport.core.options import Device, StrPath
from tfexport.runtime.engine_file import require_foreign_runtime, require_runtime
from tfexport.runtime.runner import Runner


def open_artifact(path: StrPath, device: Device = None) -> Runner:
    return open_file(read_artifact(path), device)


def open_file(file: ArtifactFile, device: Device = None) -> Runner:
    if file.header is not None:
        gpu, library = require_foreign_runtime(str(file.path), device)
        from tfexport.runtime.engine_runner import EngineRunner
        from tfexport.runtime.foreign_engine import ForeignEngine

        return EngineRunner(ForeignEngine(file, gpu, library))
    if file.record and file.engine:
        return open_plan(file.data, str(file.path), file.record.contract, file.engine, device)
    return open_onnx(file.data, str(file.path), device, folder=str(file.path.parent) if file.is_foreign else "")


def open_onnx(model: bytes, name: str, device: Device, checking: bool = False, folder: str = "") -> Runner:
    if crash := onnxruntime_crash():
        raise crash
    from tfexport.runtime.onnx_runner import OnnxRunner

    return OnnxRunner(model, name, device, checking, folder)


def open_plan(plan: bytes, name: str, contract: Contract, record: EngineRecord, device: Device) -> Runner:
    gpu, library = require_runtime(name, record, device)
    from tfexport.runtime.engine_runner import Engine, EngineRunner

    return EngineRunner(Engine(bare_plan(plan, contract), contract, record, gpu, library))
