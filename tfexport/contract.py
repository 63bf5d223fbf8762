"""What an artifact takes and returns. It travels inside the ONNX file and in the manifest."""

import json
from typing import Any, Literal, TypeVar

from pydantic import BaseModel, ConfigDict, Field, PositiveInt, ValidationError

from tfexport.errors import BadInput
from tfexport.options import Precision, Size

METADATA_KEY = "tfexport"
INPUT_NAME = "images"
OUTPUT_NAME = "detections"
FORMAT = 1


class Stored(BaseModel):
    """Data that is written to disk."""

    model_config = ConfigDict(frozen=True, ser_json_inf_nan="strings", defer_build=True)


class Contract(Stored):
    """uint8 [batch, height, width, channels] in; FP32 [batch, anchors, 6] out: x1 y1 x2 y2 score class."""

    format: int = FORMAT
    layout: Literal["native"] = "native"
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
