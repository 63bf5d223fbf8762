"""Reading an artifact's file. This is the one place that tells an engine from an ONNX file."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tfexport.artifact.manifest import INFO_KEY, EngineRecord, Record, read_manifest
from tfexport.artifact.ultralytics_format import split_engine
from tfexport.core.errors import BadInput
from tfexport.core.files import digest, read_bytes, user_path
from tfexport.core.options import StrPath


@dataclass(frozen=True)
class ArtifactFile:
    path: Path
    data: bytes
    record: Record | None = None  # an engine's, from its manifest; an ONNX file describes itself
    header: Mapping[str, Any] | None = None  # of an engine that Ultralytics wrote; `data` is then its bare plan

    @property
    def is_foreign(self) -> bool:
        """Another tool's. Every ONNX file of ours holds that key, which spares parsing it."""
        return self.header is not None or (self.record is None and INFO_KEY.encode() not in self.data)

    @property
    def engine(self) -> EngineRecord | None:
        return self.record.engine if self.record else None


def is_artifact(path: object) -> bool:
    return isinstance(path, str | os.PathLike) and Path(path).suffix.lower() in (".onnx", ".engine")


def read_artifact(given: StrPath) -> ArtifactFile:
    if not isinstance(given, str | os.PathLike):
        raise BadInput(f"an artifact is a path, not {type(given).__name__}.", "Pass its `.engine` or its `.onnx`.")
    if not is_artifact(path := user_path(given)):
        raise BadInput(
            f"{path} is not an .onnx or .engine file.", "Make one from a checkpoint with `tfexport build MODEL`."
        )
    data = read_bytes(path)
    if path.suffix.lower() != ".engine":
        return ArtifactFile(path, data)
    if (theirs := split_engine(data)) and "description" in theirs[0]:  # ours have none, and need their manifest
        return ArtifactFile(path, theirs[1], None, theirs[0])
    return ArtifactFile(path, data, _find_record(path, data))


def _find_record(path: Path, plan: bytes) -> Record:
    """What the manifest says about exactly these bytes."""
    found = digest(plan)
    records = {record.engine.sha256: record for record in reversed(read_manifest(path).records) if record.engine}
    if found in records:
        return records[found]
    expected = f"SHA-256 {list(records)[-1][:12]}" if records else "no engine"
    raise BadInput(
        f"{path} is not the engine that its manifest describes. Built: {expected}. Present: {found[:12]}.",
        "Copy the .engine and .json files of one build together, or build again.",
    )
