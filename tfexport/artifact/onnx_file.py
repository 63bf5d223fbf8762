"""Reading back one of our ONNX files."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

import onnx

from tfexport.artifact.contract import METADATA_KEY, Contract
from tfexport.artifact.manifest import CHECK_KEY, INFO_KEY, CheckRecord, GraphInfo, OnnxRecord
from tfexport.artifact.stored import parse_stored
from tfexport.core.errors import BadInput, summary
from tfexport.core.files import digest, read_bytes

if TYPE_CHECKING:
    import onnx_ir as ir

_EXPORT_AGAIN = "Export it again, and leave it as it is."


@dataclass(frozen=True)
class OnnxFile:
    data: bytes
    contract: Contract
    facts: GraphInfo
    check_record: str | None = None  # as JSON

    @classmethod
    def read(cls, path: Path) -> "OnnxFile":
        return cls.parse(read_bytes(path), path)

    @classmethod
    def parse(cls, data: bytes, path: Path) -> "OnnxFile":
        remedy = "Make it with `tfexport export MODEL`."
        try:
            metadata = {entry.key: entry.value for entry in onnx.load_model_from_string(data).metadata_props}
        except Exception as error:  # protobuf's own
            raise BadInput(f"{path} is not an ONNX file, or is damaged: {summary(error)}", remedy) from error
        if not {METADATA_KEY, INFO_KEY} <= metadata.keys():
            raise BadInput(
                f"{path} was not exported by tfexport, so its layout is unknown.", "Give it to `tfexport build` first."
            )
        where = f"the metadata of {path}"
        contract = parse_stored(Contract, metadata[METADATA_KEY], where, remedy)
        return cls(data, contract, parse_stored(GraphInfo, metadata[INFO_KEY], where, remedy), metadata.get(CHECK_KEY))

    def with_check(self, check_record: CheckRecord) -> "OnnxFile":
        text = check_record.model_dump_json()
        return replace(self, data=self.data + _entry(text), check_record=text)

    def stated_check(self, name: str) -> CheckRecord | None:
        return (
            parse_stored(CheckRecord, self.check_record, f"the metadata of {name}", _EXPORT_AGAIN)
            if self.check_record
            else None
        )

    def record(self, name: str) -> OnnxRecord:
        """What the file says about its own check, if its graph is still the one that was checked."""
        if self.check_record is None or (check_record := self.stated_check(name)) is None:
            raise BadInput(f"{name} holds no record of a check against PyTorch.", _EXPORT_AGAIN)
        if digest(self.data.removesuffix(_entry(self.check_record))) != check_record.graph_sha256:
            raise BadInput(f"{name} has changed since it was checked against PyTorch.", _EXPORT_AGAIN)
        return OnnxRecord(**dict(check_record), sha256=digest(self.data), facts=self.facts)

    def graph(self) -> "ir.Model":
        import onnx_ir as ir  # it loads SymPy, which a refusal should not wait for

        proto = onnx.load_model_from_string(self.data)
        return ir.from_proto(onnx.shape_inference.infer_shapes(proto))  # another tool may have edited it


def _entry(check_record: str) -> bytes:
    """Protobuf merges messages that follow each other, so these bytes add one entry to a model's metadata."""
    message = onnx.ModelProto(metadata_props=[onnx.StringStringEntryProto(key=CHECK_KEY, value=check_record)])
    return bytes(message.SerializeToString())
