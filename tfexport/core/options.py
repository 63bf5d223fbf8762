"""What a user can ask for, validated before any heavy import."""

import os
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Literal, get_args

from tfexport.core.errors import BadInput
from tfexport.core.layouts import LAYOUTS, Layout, TensorLayout

EightBit = Literal["int8", "fp8"]
Precision = Literal["fp16", "fp32", EightBit]
Flavour = Literal["tensorrt", "rtx"]
Branch = Literal["one-to-one", "one-to-many"]
SizeLike = int | str | Sequence[int]
StrPath = str | os.PathLike[str]
Device = int | str | None
Classes = int | str | Iterable[int | str] | None
PixelRange = tuple[float, float]  # the values that stand for black and for white

EIGHT_BITS: tuple[EightBit, ...] = get_args(EightBit)
DEFAULT_MODEL = "yolo11s-tf"
DEFAULT_OUT = "artifacts"
DEFAULT_SIDE = 640
DEFAULT_MAX_LOSS = 5.0
MAX_SIDE = 4096
MAX_BATCH = 256
MAX_CLASSES = 100_000
MAX_CANDIDATES = 1024  # for NMS in the graph, whose work grows with their square
MAX_FRAME_SIDE = 16384
MAX_BATCH_PIXELS = 2**26  # 16 frames of 2048x2048; past it, early layers near TensorRT's 2**31 elements


@dataclass(frozen=True)
class Size:
    height: int
    width: int

    def __str__(self) -> str:
        return f"{self.height}x{self.width}"

    @classmethod
    def parse(cls, value: SizeLike, of_frames: bool = False) -> "Size":
        """Read 640, "384x640" or (384, 640); height comes first."""
        text = "x".join(map(str, value)) if isinstance(value, tuple | list) else str(value)
        match = re.fullmatch(r"\s*(-?\d{1,9})\s*(?:[xX\u00d7]\s*(-?\d{1,9})\s*)?", text)
        if not match:
            raise BadInput(f"{value!r} is not an image size.", "Write 640, or 384x640 with the height first.")
        size = cls(int(match[1]), int(match[2] or match[1]))
        if not all(0 < side <= (MAX_FRAME_SIDE if of_frames else MAX_SIDE) for side in (size.height, size.width)):
            raise BadInput(
                f"image size {size} is out of range.",
                f"Each side of a frame is from 1 up to {MAX_FRAME_SIDE}."
                if of_frames
                else f"Each side is a multiple of the model's stride (usually 32), from 32 up to {MAX_SIDE}.",
            )
        return size

    def fitted_to(self, frame: "Size", stride: int) -> "Size":
        """The least multiple of the stride that holds such a frame at the scale that this size gives it."""
        ratio = min(self.height / frame.height, self.width / frame.width)
        return Size(*(-(-max(round(side * ratio), 1) // stride) * stride for side in (frame.height, frame.width)))

    def require_multiple_of(self, stride: int) -> None:
        if self.height % stride or self.width % stride:
            below = Size(*(max(side // stride, 1) * stride for side in (self.height, self.width)))
            above = Size(*(-(-side // stride) * stride for side in (self.height, self.width)))
            nearest = " or ".join(dict.fromkeys(map(str, (below, above))))
            raise BadInput(
                f"image size {self} is not a multiple of this model's stride, {stride}.", f"Use --imgsz {nearest}."
            )


DEFAULT_SIZE = Size(DEFAULT_SIDE, DEFAULT_SIDE)


@dataclass(frozen=True)
class NmsOptions:
    """The settings of NMS. The defaults are Ultralytics'."""

    conf: float = 0.25
    iou: float = 0.7
    max_det: int = 300
    agnostic: bool = False

    def __post_init__(self) -> None:
        for name, value in (("conf", self.conf), ("iou", self.iou)):
            if not (isinstance(value, float | Real) and 0 <= value <= 1):
                raise BadInput(f"{name} is {value!r}.", "Use a number from 0 to 1.")
        if not (isinstance(self.max_det, int | Integral) and self.max_det >= 1):
            raise BadInput(f"max_det is {self.max_det!r}.", "Use a whole number from 1 up.")

    @property
    def tag(self) -> str:
        changed = [it for it in ("conf", "iou", "max_det") if getattr(self, it) != getattr(NmsOptions, it)]
        return (
            "-nms"
            + "".join(f"-{it[:4].rstrip('_')}{getattr(self, it):g}" for it in changed)
            + "-agnostic" * self.agnostic
        )


@dataclass(frozen=True)
class LoadOptions:
    """How a model is opened."""

    imports: Sequence[str] = ()
    branch: Branch | None = None
    prefers_one_to_one: bool = True  # if the head has both branches, and neither was asked for
    among_others: bool = False  # whether some of the imports may be for other models

    @property
    def one_to_one(self) -> bool:
        return self.branch == "one-to-one" if self.branch else self.prefers_one_to_one


@dataclass(frozen=True)
class GraphOptions:
    """Everything that shapes the ONNX graph."""

    size: Size
    batch: int = 1
    precision: Precision = "fp16"
    optimize: bool = True
    layout: Layout = "native"
    nms: NmsOptions | None = None
    frame: Size | None = None  # the input's size, if the graph is to do the letterbox
    keep_fp32: tuple[str, ...] = ()  # globs of modules, in an FP16 graph
    branch: Branch | None = None
    skip_rewrites: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        require_choice("precision", self.precision, get_args(Precision))
        require_choice("layout", self.layout, list(LAYOUTS))
        if self.branch is not None:
            require_choice("branch", self.branch, get_args(Branch))
        if self.tensors.for_other_tool and (self.nms or self.frame):
            raise BadInput(
                f"{'--nms' if self.nms else '--letterbox-in-graph'} cannot go with --layout {self.layout}, "
                "whose consumer does that step itself.",
                "Leave one of them out.",
            )
        if self.nms and self.nms.max_det > MAX_CANDIDATES:
            raise BadInput(f"max_det is {self.nms.max_det}.", f"With --nms, use at most {MAX_CANDIDATES}.")
        largest = min(MAX_BATCH, MAX_BATCH_PIXELS // (self.size.height * self.size.width))
        if self.frame:
            largest = min(largest, 8 * MAX_BATCH_PIXELS // (self.frame.height * self.frame.width))
        if not isinstance(self.batch, Integral) or not 1 <= self.batch <= largest:
            raise BadInput(
                f"batch {self.batch!r} is out of range at {self.size}.", f"Use a whole number from 1 to {largest}."
            )

    @property
    def tensors(self) -> TensorLayout:
        return LAYOUTS[self.layout]

    @property
    def tag(self) -> str:
        """These options' part of an artifact's name."""
        batch = f"-b{self.batch}" if self.batch > 1 else ""
        parts = [
            f"-{self.branch}" if self.branch else "",
            "-unoptimized" * (not self.optimize),
            f"-{self.layout}" * self.tensors.for_other_tool,
            f"-from{self.frame}" if self.frame else "",
            self.nms.tag if self.nms else "",
        ]
        return f"{self.size}{batch}-{self.precision}{''.join(parts)}"


@dataclass(frozen=True)
class BuilderOptions:
    """They change how fast an engine is, and how it is built, but not what it computes. None leaves it to TensorRT."""

    optimization_level: int | None = None
    aux_streams: int | None = None
    workspace_bytes: int | None = None

    def __post_init__(self) -> None:
        limits = {"--optimization-level": (self.optimization_level, 5), "--aux-streams": (self.aux_streams, 32)}
        for option, (value, most) in limits.items():
            if value is not None and not (isinstance(value, int | Integral) and 0 <= value <= most):
                raise BadInput(f"{option} is {value!r}.", f"Use a whole number from 0 to {most}.")


def require_choice(option: str, value: str, choices: Sequence[str]) -> None:
    if value not in choices:
        raise BadInput(f"{value!r} is not a known {option}.", f"Choose from: {', '.join(choices)}.")
