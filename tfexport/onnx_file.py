"""Reading back one of our ONNX files."""

from dataclasses import dataclass
from pathlib import Path

import onnx
import onnx_ir as ir

from tfexport.contract import METADATA_KEY, Contract, parse_stored
from tfexport.errors import BadInput, summary
from tfexport.files import digest, read_bytes
from tfexport.manifest import FACTS_KEY, Facts, Record


@dataclass(frozen=True)
class OnnxFile:
    data: bytes
    contract: Contract
    facts: Facts

    @classmethod
    def read(cls, path: Path) -> "OnnxFile":
        data, remedy = read_bytes(path), "Make it with `tfexport export MODEL`."
        try:
            metadata = {entry.key: entry.value for entry in onnx.load_model_from_string(data).metadata_props}
        except Exception as error:  # protobuf's own
            raise BadInput(f"{path} is not an ONNX file, or is damaged: {summary(error)}", remedy) from error
        if not {METADATA_KEY, FACTS_KEY} <= metadata.keys():
            raise BadInput(f"{path} was not exported by tfexport, so its layout is unknown.", remedy)
        where = f"the metadata of {path}"
        contract = parse_stored(Contract, metadata[METADATA_KEY], where, remedy)
        return cls(data, contract, parse_stored(Facts, metadata[FACTS_KEY], where, remedy))

    @classmethod
    def beside(cls, engine: Path, record: Record) -> "OnnxFile | None":
        """The very graph that an engine was built from, if it is still there."""
        path = engine.with_suffix(".onnx")
        return cls.read(path) if path.is_file() and digest(read_bytes(path)) == record.onnx.sha256 else None

    def graph(self) -> ir.Model:
        proto = onnx.load_model_from_string(self.data)
        return ir.from_proto(onnx.shape_inference.infer_shapes(proto))  # another tool may have edited it
