"""What an artifact takes and returns. It travels inside the ONNX file and in the manifest."""

import json
from typing import Any, Literal, NamedTuple, TypeVar

from pydantic import BaseModel, ConfigDict, Field, PositiveInt, ValidationError

from tfexport.errors import BadInput
from tfexport.options import Layout, Precision, Size

METADATA_KEY = "tfexport"
INPUT_NAME = "images"
OUTPUT_NAME = "detections"
FORMAT = 1


class Stored(BaseModel):
    """Data that is written to disk."""

    model_config = ConfigDict(frozen=True, ser_json_inf_nan="strings", defer_build=True)


class Port(NamedTuple):
    """One input or output of the graph."""

    name: str
    dtype: Literal["uint8", "int32", "float32"]
    shape: tuple[int, ...]


class Contract(Stored):
    format: int = FORMAT
    layout: Layout = "native"
    batch: PositiveInt
    height: PositiveInt
    width: PositiveInt
    channels: PositiveInt
    precision: Precision
    strides: tuple[PositiveInt, ...] = Field(min_length=1)
    names: tuple[str, ...] = Field(min_length=1)
    trained: bool

    @property
    def size(self) -> Size:
        return Size(self.height, self.width)

    @property
    def grids(self) -> list[tuple[int, int]]:
        """Rows and columns of each level, in the order of the output's anchors."""
        return [(self.height // stride, self.width // stride) for stride in self.strides]

    @property
    def anchors(self) -> int:
        return sum(rows * columns for rows, columns in self.grids)

    @property
    def input_shape(self) -> tuple[int, int, int, int]:
        return self.batch, self.height, self.width, self.channels

    @property
    def output_shape(self) -> tuple[int, int, int]:
        return self.batch, self.anchors, 6

    @property
    def input(self) -> Port:
        if self.layout == "native":
            return Port(INPUT_NAME, "uint8", self.input_shape)
        name = "input" if self.layout == "deepstream" else INPUT_NAME
        return Port(name, "float32", (self.batch, self.channels, self.height, self.width))

    @property
    def outputs(self) -> list[Port]:
        return [Port("output" if self.layout == "deepstream" else OUTPUT_NAME, "float32", self.output_shape)]


S = TypeVar("S", bound=Stored)


def parse_stored(kind: type[S], text: str | bytes, where: str, remedy: str) -> S:
    """Read one of our JSON documents, telling a newer format from a damaged one."""
    try:
        content: Any = json.loads(text)
        version = content.get("format") if isinstance(content, dict) else None
        if isinstance(version, int) and version > FORMAT:
            raise BadInput(
                f"{where} has format {version}; this tfexport reads up to format {FORMAT}.", "Upgrade tfexport."
            )
        return kind.model_validate(content)
    except ValidationError as error:
        first = error.errors()[0]
        field = ".".join(map(str, first["loc"])) or "top level"
        raise BadInput(f"{where} is damaged or not tfexport's ({field}: {first['msg']}).", remedy) from error
    except (json.JSONDecodeError, UnicodeDecodeError, RecursionError) as error:
        raise BadInput(f"{where} is not valid JSON ({error}).", remedy) from error
