"""YOLO detectors to checked ONNX files and TensorRT engines, and a runtime for both."""

import os
from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:  # for editors and type checkers
    from tfexport.artifact.store import Artifact as Artifact
    from tfexport.commands.bench import benchmark as benchmark
    from tfexport.commands.build import build as build
    from tfexport.commands.build import build_set as build_set
    from tfexport.commands.build import export_onnx as export_onnx
    from tfexport.commands.inspect import inspect as inspect
    from tfexport.commands.package import package as package
    from tfexport.commands.predict import predict as predict
    from tfexport.commands.stream import stream as stream
    from tfexport.commands.train import train as train
    from tfexport.commands.tune import tune as tune
    from tfexport.commands.verify import verify as verify
    from tfexport.core.errors import BadInput as BadInput
    from tfexport.core.errors import CheckFailed as CheckFailed
    from tfexport.core.errors import TfexportError as TfexportError
    from tfexport.core.errors import Unavailable as Unavailable
    from tfexport.data.results import Result as Result
    from tfexport.runtime.detections import Detections as Detections
    from tfexport.runtime.detector import Detector as Detector

__version__ = "0.2.0"

# ONNX Runtime otherwise reports to Microsoft. It reads this once, as it loads.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

# Resolved on first use, so that a deployment box never imports what only building needs.
_PUBLIC = {
    "Artifact": "artifact.store",
    "BadInput": "core.errors",
    "CheckFailed": "core.errors",
    "Detections": "runtime.detections",
    "Detector": "runtime.detector",
    "Result": "data.results",
    "TfexportError": "core.errors",
    "Unavailable": "core.errors",
    "benchmark": "commands.bench",
    "build": "commands.build",
    "build_set": "commands.build",
    "export_onnx": "commands.build",
    "inspect": "commands.inspect",
    "package": "commands.package",
    "predict": "commands.predict",
    "stream": "commands.stream",
    "train": "commands.train",
    "tune": "commands.tune",
    "verify": "commands.verify",
}
__all__ = list(_PUBLIC)


def __getattr__(name: str) -> Any:
    if name not in _PUBLIC:
        raise AttributeError(f"module 'tfexport' has no attribute {name!r}")
    try:
        return getattr(import_module(f"tfexport.{_PUBLIC[name]}"), name)
    except ImportError as error:
        if explained := import_module("tfexport.core.installation.imports").explain(error):
            error.msg = str(explained)  # it stays an ImportError, which is what a caller's `import` expects
        raise


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
