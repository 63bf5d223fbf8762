"""What an artifact says of itself, whichever kind it is. The `onnx` package is loaded only if it has to be."""

from functools import cached_property
from typing import TYPE_CHECKING

from tfexport.artifact.contract import Contract
from tfexport.artifact.manifest import CheckRecord, GraphInfo
from tfexport.artifact.reading import ArtifactFile, read_artifact
from tfexport.core.errors import BadInput
from tfexport.core.files import digest, read_bytes
from tfexport.core.options import StrPath

if TYPE_CHECKING:
    from tfexport.artifact.onnx_file import OnnxFile


class Description:
    def __init__(self, path: StrPath | ArtifactFile) -> None:
        self.file = path if isinstance(path, ArtifactFile) else read_artifact(path)
        if self.file.header is not None:
            raise BadInput(f"{self.file.path} is an engine from Ultralytics.", "Give `tfexport build` its .onnx file.")
        self.path, self.engine = self.file.path, self.file.engine
        self.contract: Contract
        self.facts: GraphInfo
        if record := self.file.record:
            self.contract, self.facts = record.contract, record.onnx.facts
        else:
            assert self.onnx
            self.contract, self.facts = self.onnx.contract, self.onnx.facts

    @cached_property
    def onnx(self) -> "OnnxFile | None":
        """The file itself, or the very graph that an engine was built from, if that is still beside it."""
        from tfexport.artifact.onnx_file import OnnxFile

        if self.file.record is None:
            return OnnxFile.parse(self.file.data, self.path)
        path = self.path.with_suffix(".onnx")
        same = path.is_file() and digest(data := read_bytes(path)) == self.file.record.onnx.sha256
        return OnnxFile.parse(data, path) if same else None

    @property
    def stated_check(self) -> CheckRecord | None:
        """Its build's record, even if the graph has been edited since."""
        if self.file.record:
            return self.file.record.onnx
        return self.onnx.stated_check(str(self.path)) if self.onnx else None
