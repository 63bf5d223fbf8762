"""What an artifact takes and returns. It travels inside the ONNX file and in the manifest."""

from typing import Annotated, ClassVar, Literal, NamedTuple

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from tfexport.artifact.stored import Stored
from tfexport.core.layouts import LAYOUTS, Layout, TensorLayout
from tfexport.core.options import NmsOptions, Precision, Size

METADATA_KEY = "tfexport"
IN_GRAPH = ("letterbox", "stretch")  # the resizes that a graph can do itself

Task = Literal["detect", "segment", "pose", "obb", "classify"]
Resize = Literal["letterbox", "corner", "stretch", "crop"]
Byte = Annotated[int, Field(ge=0, le=255)]
Interpolation = Literal["bilinear", "bicubic", "nearest", "opencv"]  # Pillow's filters, or cv2.INTER_LINEAR


class TensorSpec(NamedTuple):
    """One input or output of the graph."""

    name: str
    dtype: Literal["uint8", "int32", "float16", "float32"]
    shape: tuple[int, ...]


class Level(NamedTuple):
    stride: int
    rows: int
    columns: int
    anchors: slice  # its place among all anchors


class Head(Stored):
    """What the network's last layer predicts. It is read from the model, and everything else follows it."""

    kind: str  # the module's class
    task: Task = "detect"
    strides: tuple[PositiveInt, ...]  # one for each level; a classifier has none
    queries: PositiveInt | None = None  # in place of a grid: so many candidates, in no fixed order
    top_k: bool = False  # whether a top-k picks them, so that rounding may swap some for others
    features: tuple[int, ...] = ()  # each level's input channels
    anchors_per_cell: PositiveInt = 1
    channels: tuple[tuple[str, int], ...]  # what the convolutions predict for one anchor, in their order
    extra: NonNegativeInt = 0  # the columns that follow a candidate's box, score and class
    nms_free: bool = False
    keypoints: tuple[PositiveInt, PositiveInt] | None = None  # how many, and the numbers for each
    mask_stride: PositiveInt | None = None

    @model_validator(mode="after")
    def _fits_its_task(self) -> "Head":
        """Decoding follows the task, and relies on these."""
        count, numbers = self.keypoints or (0, 0)
        fits = {
            "segment": self.mask_stride and self.extra,
            "pose": numbers in (2, 3) and self.extra == count * numbers,
            "obb": self.extra == 1,
        }
        kinds = bool(self.strides) + bool(self.queries) + (self.task == "classify")
        levels = kinds == 1 and len(self.features) in (0, len(self.strides))
        if not (levels and fits.get(self.task, True)):
            raise ValueError(f"its levels or extra channels do not fit the task {self.task}")
        return self


class Preprocessing(Stored):
    """From a frame to what the model was trained on. The runtime resizes, and the graph does the rest."""

    # A letterbox keeps the proportions and pads, around the frame or with the frame in the top left corner.
    # A crop resizes as torchvision does, and takes the centre.
    resize: Resize = "letterbox"
    padding: Byte | tuple[Byte, Byte, Byte] = 114  # one grey, or blue, green and red
    antialias: bool = False  # whether a letterbox or a stretch shrinks with Pillow's bilinear filter
    before_crop: PositiveInt | tuple[PositiveInt, PositiveInt] | None = None  # the short side, or both
    interpolation: Interpolation = "bilinear"  # of a crop
    colour_order: Literal["rgb", "bgr"] = "rgb"
    # Of values from 0 to 1, in that order: one number, or one for each channel.
    mean: tuple[float, ...] = (0.0,)
    std: tuple[PositiveFloat, ...] = (1.0,)
    size_multiple: PositiveInt = 32

    @classmethod
    def usual(cls, head: Head, size: Size) -> "Preprocessing":
        """Ultralytics' default, which format 1 implies. Only a square classifier keeps the frame's proportions."""
        if head.task != "classify":
            return cls(size_multiple=max(32, *head.strides, 0))
        return cls(resize="crop", before_crop=size.height if size.height == size.width else (size.height, size.width))

    @property
    def normalizes(self) -> bool:
        return (self.mean, self.std) != ((0,), (1,))

    def covers(self, size: Size) -> bool:
        scaled = self.before_crop or 0
        height, width = (scaled, scaled) if isinstance(scaled, int) else scaled
        return height >= size.height and width >= size.width


class Contract(Stored):
    newest_format: ClassVar[int] = 3
    # The least that does, since an older reader would silently ignore what it lacks.
    format: int = 1  # 2 with queries or unusual preprocessing; 3 with antialiasing or a frame in the corner
    layout: Layout = "native"
    batch: PositiveInt
    height: PositiveInt
    width: PositiveInt
    channels: PositiveInt
    precision: Precision
    head: Head
    names: tuple[str, ...] = Field(min_length=1)
    trained: bool
    frame: tuple[PositiveInt, PositiveInt] | None = None  # the input's size, if the graph does the letterbox
    nms: NmsOptions | None = None
    preprocessing: Preprocessing = Preprocessing()

    @model_validator(mode="after")
    def _fill_in(self) -> "Contract":
        usual, given = Preprocessing.usual(self.head, self.size), self.model_fields_set
        if "preprocessing" not in given:
            vars(self)["preprocessing"] = usual
        if "format" not in given and (self.head.queries or self.preprocessing != usual):
            vars(self)["format"] = 3 if self.preprocessing.antialias or self.preprocessing.resize == "corner" else 2
        return self

    @model_validator(mode="after")
    def _is_consistent(self) -> "Contract":
        if len(self.names) < dict(self.head.channels).get("class", 0):
            raise ValueError("the head has more classes than there are names")
        if self.frame and (self.tensors.for_other_tool or self.preprocessing.resize not in IN_GRAPH):
            raise ValueError("only a letterbox or a stretch in the native layout takes whole frames")
        crops = self.preprocessing.resize == "crop"
        if crops != self.classifies or (crops and not self.preprocessing.covers(self.size)):
            raise ValueError("its preprocessing does not give this model's input")
        return self

    @property
    def size(self) -> Size:
        return Size(self.height, self.width)

    @property
    def tensors(self) -> TensorLayout:
        return LAYOUTS[self.layout]

    @property
    def classifies(self) -> bool:
        return self.head.task == "classify"

    @property
    def levels(self) -> list[Level]:
        """In the order of the output's anchors."""
        levels, start = [], 0
        for stride in self.head.strides:
            rows, columns = self.height // stride, self.width // stride
            end = start + rows * columns * self.head.anchors_per_cell
            levels.append(Level(stride, rows, columns, slice(start, end)))
            start = end
        return levels

    @property
    def anchors(self) -> int:
        """How many candidates an image has: the anchors of all levels, or the queries."""
        return int(self.levels[-1].anchors.stop) if self.head.strides else self.head.queries or 0

    @property
    def input_shape(self) -> tuple[int, int, int, int]:
        """Of the uint8 pixels that a runner takes, whatever its layout."""
        height, width = self.frame or (self.height, self.width)
        return self.batch, height, width, self.channels

    @property
    def input(self) -> TensorSpec:
        name, planes = self.tensors.input_name, (self.batch, self.channels, self.height, self.width)
        if self.tensors.takes_pixels:
            return TensorSpec(name, "uint8", self.input_shape)
        return TensorSpec(name, "float32", planes)

    @property
    def predictions(self) -> list[TensorSpec]:
        """The network's own outputs: every candidate, then any mask prototypes."""
        head, classes, channels_first = self.head, len(self.names), self.tensors.all_scores
        candidates, prototypes, probabilities = self.tensors.output_names
        if self.classifies:
            return [self._output(probabilities, classes)]
        rows = (4 + classes + head.extra, self.anchors) if channels_first else (self.anchors, 6 + head.extra)
        specs = [self._output(candidates, *rows)]
        if head.mask_stride:
            grid = self.height // head.mask_stride, self.width // head.mask_stride
            specs.append(self._output(prototypes, *((head.extra, *grid) if channels_first else (*grid, head.extra))))
        return specs

    @property
    def outputs(self) -> list[TensorSpec]:
        if not self.nms:
            return self.predictions
        numbers = (TensorSpec(name, "int32", (self.batch,)) for name in ("count", "overflow"))
        return [self._output("detections", self.nms.max_det, 6), *numbers, *self.predictions]

    def _output(self, name: str, *shape: int) -> TensorSpec:
        return TensorSpec(name, "float32", (self.batch, *shape))
