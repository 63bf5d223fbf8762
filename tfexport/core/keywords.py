"""Every option, declared once: its type for the Python API, and its flag and help for the command.

The groups are typed dictionaries, so an editor sees each function's keywords. An option that was not given is absent or
None. Its default is applied where it is read.
"""

import difflib
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Annotated, Literal, TypedDict, cast

from tfexport.core.errors import UnknownKeyword
from tfexport.core.layouts import Layout
from tfexport.core.options import Branch, Classes, Device, PixelRange, Precision, SizeLike, StrPath
from tfexport.core.progress import Progress


@dataclass(frozen=True, eq=False)
class Flag:
    """How a keyword appears in the command. A keyword with no flag is for Python alone."""

    group: str
    help: str = ""
    name: str | None = None  # if it is not the keyword with dashes
    metavar: str | None = None
    switches: Mapping[str, str] = field(default_factory=dict)  # a flag for each value, with its help
    commas: bool = False  # whether one word may list several values


SHAPE, PRECISION, GRAPH, ENGINE, INPUTS, OUTPUT = "Input shape", "Precision", "Graph", "Engine", "Inputs", "Output"
GOAL, TILES = "Goal", "Tiles"
_PRECISIONS = {
    "fp16": "Half precision (the default).",
    "fp32": "Full precision.",
    "int8": "Eight-bit integers; needs --calib.",
    "fp8": "Eight-bit floats, for Ada and newer; needs --calib.",
}
_TRIED = {
    "fp16": "Try FP16 alone. It is always tried.",
    "fp32": "Try FP32 too (the default with no GPU).",
    "int8": "Try INT8 too (the default with TensorRT).",
    "fp8": "Try FP8 too.",
}
_QAT = Flag(PRECISION, "With --int8: train on --calib, with no labels, for up to 15 minutes.")
_BATCH = Flag(SHAPE, "Images in each run of the network. Default: 1.")
_SIZE = Flag(SHAPE, "640, or 384x640 with the height first. Default: the training size.", metavar="SIZE")
_CAMERA = Flag(
    SHAPE, "A camera's HEIGHTxWIDTH, such as 1080x1920: use the smallest shape that fits it.", metavar="SIZE"
)
_PORTRAIT = Flag(SHAPE, "The camera of --source-size is taller than it is wide.")


class TileKeywords(TypedDict, total=False):
    tile: Annotated[bool | None, Flag(TILES, "Also look at each picture in overlapping tiles, for small objects.")]
    tile_size: Annotated[
        SizeLike | None, Flag(TILES, "In the picture's pixels. Default: the input's size.", metavar="SIZE")
    ]
    tile_overlap: Annotated[float | None, Flag(TILES, "The least share that neighbours have in common. Default: 0.2.")]


class CommonKeywords(TypedDict, total=False):
    device: Annotated[Device, Flag(ENGINE, "A GPU's index, or cpu. Default: the first GPU, if there is one.")]
    progress: Progress


class ModelKeywords(CommonKeywords, total=False):
    data: Annotated[StrPath | None, Flag(INPUTS, "Images to check on: a folder, a data.yaml or a COCO JSON file.")]
    imports: Annotated[
        Sequence[str] | None,
        Flag(INPUTS, "Your fork's folder, or a file or module with your layers. Repeatable.", "--import", "CODE"),
    ]


class NmsKeywords(TypedDict, total=False):
    conf: Annotated[float | None, Flag("NMS", "The lowest confidence to keep. Default: 0.25.")]
    iou: Annotated[float | None, Flag("NMS", "Drop boxes that overlap a better one by more. Default: 0.7.")]
    max_det: Annotated[int | None, Flag("NMS", "The most boxes in one frame. Default: 300.")]
    agnostic_nms: Annotated[bool | None, Flag("NMS", "Let classes suppress each other.")]


class GraphKeywords(NmsKeywords, total=False):
    layout: Annotated[Layout | None, Flag(GRAPH, "The tensors: native (the default), ultralytics or deepstream.")]
    branch: Annotated[
        Branch | None, Flag(GRAPH, "Of YOLO26 and v10: one-to-one (no NMS), or one-to-many (Ultralytics' default).")
    ]
    nms: Annotated[bool | None, Flag(GRAPH, "Put NMS in the graph, for clients with no post-processing.")]


class RewriteKeywords(TypedDict, total=False):
    optimize: Annotated[bool | None, Flag(GRAPH, "Apply the exact rewrites (the default).", "--optimize/--no-optimize")]
    skip_rewrites: Annotated[
        Sequence[str] | None, Flag(GRAPH, "Leave one of them out. Repeatable.", "--skip-rewrite", "NAME", commas=True)
    ]


class QuantizationKeywords(TypedDict, total=False):
    calib: Annotated[
        StrPath | None,
        Flag(PRECISION, "Typical images (a folder, data.yaml or video), or an earlier build's .calib.json file."),
    ]
    max_loss: Annotated[float | None, Flag(PRECISION, "Points of agreement that INT8 or FP8 may lose. Default: 5.")]
    keep_float: Annotated[
        Sequence[str] | None,
        Flag(PRECISION, "Modules to keep one precision higher, such as 'model.2.*'. Repeatable.", metavar="GLOB"),
    ]
    qat: Annotated[bool | None, _QAT]
    sensitivity: bool | None


class BuilderKeywords(CommonKeywords, total=False):
    builder: Annotated[
        Literal["auto", "tensorrt", "rtx"] | None, Flag(ENGINE, "auto, tensorrt (standard; needs a GPU) or rtx.")
    ]
    hardware_compatible: Annotated[bool | None, Flag(ENGINE, "Run on every GPU from Ampere on, a little slower.")]
    version_compatible: Annotated[bool | None, Flag(ENGINE, "Run on later releases of TensorRT too.")]
    optimization_level: Annotated[int | None, Flag(ENGINE, "0 to 5: higher builds for longer. Default: 3.")]
    aux_streams: Annotated[int | None, Flag(ENGINE, "The most extra CUDA streams. Default: the builder's choice.")]
    workspace: Annotated[
        str | float | None, Flag(ENGINE, "The most scratch memory, such as 512MiB or 2GiB.", metavar="SIZE")
    ]


class EngineKeywords(BuilderKeywords, total=False):
    target: Annotated[str | None, Flag(ENGINE, "The GPUs to build for: sm89, sm86,sm89 or portable.")]


class PipelineKeywords(QuantizationKeywords, RewriteKeywords, GraphKeywords, ModelKeywords, total=False):
    """What build, export, bench and inspect share."""


class OneGraphKeywords(PipelineKeywords, total=False):
    precision: Annotated[Precision | None, Flag(PRECISION, switches=_PRECISIONS)]
    batch: Annotated[int | None, _BATCH]
    letterbox_in_graph: Annotated[bool | None, Flag(SHAPE, "Take whole frames of --source-size, and resize them.")]


class OneSizeKeywords(TypedDict, total=False):
    imgsz: Annotated[SizeLike | None, _SIZE]
    source_size: Annotated[SizeLike | None, _CAMERA]
    portrait: Annotated[bool | None, _PORTRAIT]


class SizesKeywords(TypedDict, total=False):
    imgsz: Annotated[Sequence[SizeLike] | None, _SIZE]
    source_size: Annotated[Sequence[SizeLike] | None, _CAMERA]
    portrait: Annotated[bool | None, _PORTRAIT]


class StoreKeywords(TypedDict, total=False):
    out: Annotated[StrPath | None, Flag(OUTPUT, "The folder to write to. Default: artifacts.")]
    force: Annotated[bool | None, Flag(OUTPUT, "Replace an artifact of this name that came from another file.")]


class ExportSetKeywords(SizesKeywords, OneGraphKeywords, StoreKeywords, total=False): ...


class BuildSetKeywords(ExportSetKeywords, EngineKeywords, total=False): ...


class InspectKeywords(OneSizeKeywords, OneGraphKeywords, EngineKeywords, total=False): ...


class BuildKeywords(InspectKeywords, StoreKeywords, total=False): ...


class BenchKeywords(PipelineKeywords, EngineKeywords, TileKeywords, total=False):
    sizes: Annotated[
        Sequence[SizeLike] | None,
        Flag(SHAPE, "Such as 320,640,384x640. Default: the largest training size.", "--imgsz", "SIZES", commas=True),
    ]
    batches: Annotated[Sequence[int] | None, Flag(SHAPE, "Such as 1,8. Default: 1.", "--batch", "N,N", commas=True)]
    precisions: Annotated[Sequence[Precision] | None, Flag(PRECISION, switches=_PRECISIONS)]
    seconds: Annotated[float | None, Flag("Timing", "How long to time each setting. Default: 20.")]
    baseline: Annotated[StrPath | None, Flag("Timing", "An earlier run's JSON report, to fail on a slowdown.")]
    max_slowdown: Annotated[str | None, Flag("Timing", "How much slower than that is allowed. Default: 5%.")]


class TuneKeywords(GraphKeywords, ModelKeywords, BuilderKeywords, StoreKeywords, total=False):
    max_loss: Annotated[
        float | None, Flag(GOAL, "Find the fastest that loses at most this. Default: 1 mAP, or 5 points of agreement.")
    ]
    max_latency: Annotated[
        str | float | None, Flag(GOAL, "Find the most accurate within this time, such as 5ms.", metavar="TIME")
    ]
    time_limit: Annotated[
        str | float | None, Flag(GOAL, "Search this long, such as 20m. The same command resumes.", metavar="TIME")
    ]
    imgsz: Annotated[SizeLike | None, Flag(SHAPE, "The largest size. Default: the training size.", metavar="SIZE")]
    source_size: Annotated[
        SizeLike | None, Flag(SHAPE, "A camera's size, whose shape is tried. Default: as in --data.", metavar="SIZE")
    ]
    portrait: Annotated[bool | None, _PORTRAIT]
    batch: Annotated[int | None, _BATCH]
    precisions: Annotated[Sequence[Precision] | None, Flag(PRECISION, switches=_TRIED)]
    calib: Annotated[StrPath | None, Flag(PRECISION, "Images or a video to calibrate on. Default: half of --data.")]
    qat: Annotated[bool | None, _QAT]


class VerifyKeywords(ModelKeywords, TileKeywords, total=False):
    min_agreement: Annotated[float | None, Flag(INPUTS, "Fail below this agreement, however few the boxes.")]
    trace_modules: bool | None


class DetectKeywords(NmsKeywords, total=False):
    classes: Annotated[Classes, Flag("NMS", "Keep only these names or indices: person,2.", metavar="NAMES")]


class CallKeywords(DetectKeywords, TileKeywords, total=False): ...


class StreamKeywords(CallKeywords, CommonKeywords, total=False):
    max_frames: Annotated[int | None, Flag(INPUTS, "Stop after this many frames.")]
    pixel_range: Annotated[
        PixelRange | None,
        Flag(INPUTS, "For images of more than 8 bits, the values that become 0 and 255.", metavar="BLACK WHITE"),
    ]
    exact_pixels: Annotated[
        bool | None, Flag(INPUTS, "Convert large frames to BGR before resizing them, as Ultralytics does. Slower.")
    ]
    reduce_jpeg: Annotated[
        bool | None, Flag(INPUTS, "Decode large JPEGs at a fraction of their size. Faster, and some boxes change.")
    ]
    gpu_video: Annotated[
        bool | None, Flag(INPUTS, "Use NVDEC and NVENC where they work (the default).", "--gpu-video/--no-gpu-video")
    ]


class PredictKeywords(StreamKeywords, total=False):
    out: Annotated[StrPath | None, Flag(OUTPUT, "The folder to write to. Default: artifacts/predictions.")]
    draw: Annotated[bool | None, Flag(OUTPUT, "Write annotated images and video (the default).", "--draw/--no-draw")]
    labels: Annotated[bool | None, Flag(OUTPUT, "Write YOLO text labels.")]
    append: Annotated[bool | None, Flag(OUTPUT, "Keep the earlier results of other sources in --out.")]
    keep_results: bool | None


def require_known(given: Iterable[str], known: Collection[str], function: str) -> None:
    for name in given:
        if name not in known:
            near = difflib.get_close_matches(name, known, 1)
            remedy = f"Did you mean {near[0]}?" if near else f"It takes: {', '.join(sorted(known))}."
            raise UnknownKeyword(f"{function} has no option {name!r}.", remedy)


def as_set(options: InspectKeywords) -> BuildSetKeywords:
    """The same keywords, with each size as a list of one."""
    sizes = {name: [it] for name in ("imgsz", "source_size") if (it := options.get(name)) is not None}
    return cast(BuildSetKeywords, {**options, **sizes})
