"""The contract of a file that Ultralytics or one of its forks exported, from its metadata and one run's outputs."""

import ast
import contextlib
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Literal, get_args

import numpy as np
from numpy.typing import NDArray
from pydantic import ValidationError

from tfexport.artifact.contract import Contract, Head, Preprocessing, Task, TensorSpec
from tfexport.artifact.fitting import class_names
from tfexport.core.errors import BadInput, TfexportError, summary
from tfexport.core.installation import wheels
from tfexport.core.options import DEFAULT_SIZE, MAX_BATCH_PIXELS, MAX_CLASSES, Precision, Size

# What the first output holds for one image.
Form = Literal[
    "probabilities",  # [classes]
    "planes",  # [4 + classes + extra, anchors]
    "objectness",  # [anchors, 5 + classes + extra]
    "scores",  # [queries, 4 + classes]
    "rows",  # [kept, 6 + extra], after a top-k or NMS
]
Metadata = Mapping[str, Any]

EXPECTED = (
    "tfexport takes its own ONNX files and those of Ultralytics and its forks: one input [batch, channels, height, "
    "width], the class `names` in the metadata, and a first output of [batch, 4 + classes, anchors], "
    "[batch, anchors, 5 + classes], [batch, queries, 4 + classes] or [batch, boxes, 6]. "
    "For another model, pass its PyTorch module to tfexport.build."
)
_STRIDES = (2, 4, 8, 16, 32, 64, 128)
_MOST_VALUES = 4 * MAX_BATCH_PIXELS
_LONGEST = 2**24  # of one value's text


class ForeignContract(Contract):
    """It is worked out each time, and never stored."""

    form: Form
    centres: bool = True  # whether a box is its centre and size, and not its corners
    relative: bool = False  # whether it is in fractions of the input's sides
    one_to_one: bool = False
    suppressed_at: float | None = None  # the IoU, if its rows went through NMS
    specs: tuple[TensorSpec, ...]  # the input, then the outputs

    @property
    def input(self) -> TensorSpec:
        return self.specs[0]

    @property
    def predictions(self) -> list[TensorSpec]:
        return list(self.specs[1:])

    def in_our_order(self) -> NDArray[np.int64]:
        """Its rows' indices. Within a level they go anchor by anchor, and ours cell by cell."""
        rows, per_cell = np.arange(self.anchors, dtype=np.int64), self.head.anchors_per_cell
        return np.concatenate([rows[it.anchors].reshape(per_cell, -1).T.ravel() for it in self.levels])


def from_text(entries: Mapping[str, str]) -> Metadata:
    """An ONNX file holds each value as a Python literal."""
    metadata: dict[str, Any] = dict(entries)
    for key in ("names", "imgsz", "kpt_shape", "args", "stride"):
        with contextlib.suppress(KeyError, ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            metadata[key] = ast.literal_eval(entries[key][:_LONGEST])
    return metadata


def image_input(name: str, metadata: Metadata, inputs: Sequence[tuple[str, str, Sequence[Any]]]) -> TensorSpec:
    """From each input's name, type and axes. A dynamic axis gets the size of the export, and a batch of one."""
    match inputs:
        case [(key, "float32" | "float16" as dtype, [_, _, _, _] as axes)]:
            size = DEFAULT_SIZE
            with contextlib.suppress(BadInput):
                size = Size.parse(metadata.get("imgsz", ""))
            usual = 1, 3, size.height, size.width
            shape = tuple(it if is_static(it) else own for it, own in zip(axes, usual, strict=True))
            if shape[1] < min(shape[2:]) and math.prod(shape) <= _MOST_VALUES:
                return TensorSpec(key, dtype, shape)
    taken = ", ".join(f"{key} {dtype} {list(axes)}" for key, dtype, axes in inputs[:4]) or "no input"
    raise BadInput(f"{name} is of an unknown layout: it takes {taken}.", EXPECTED)


def is_static(size: object) -> bool:
    return isinstance(size, int) and size > 0


def trial_image(image: TensorSpec) -> NDArray[Any]:
    return np.random.default_rng(0).random(image.shape, np.float32).astype(image.dtype)


@contextlib.contextmanager
def trying(name: str) -> Iterator[None]:
    try:
        yield
    except (TfexportError, MemoryError):
        raise
    except Exception as error:  # the runtimes' errors have no common base
        raise BadInput(f"{name} does not run: {summary(error)}", EXPECTED) from error


def precision_of(metadata: Metadata, image: TensorSpec, graph: bytes = b"") -> Precision:
    arguments = found if isinstance(found := metadata.get("args"), dict) else {}
    if b"QuantizeLinear" in graph or b"DequantizeLinear" in graph:
        return "int8"
    if not graph and (arguments.get("quantize") == 8 or arguments.get("int8")):
        return "int8"
    return "fp16" if image.dtype == "float16" or arguments.get("quantize") == 16 or arguments.get("half") else "fp32"


def foreign_contract(
    name: str, metadata: Metadata, image: TensorSpec, outputs: Mapping[str, NDArray[Any]], precision: Precision
) -> ForeignContract:
    """`outputs` are for any image, since shapes alone leave some forms open."""
    batch, channels, height, width = image.shape
    (first, rows), size = next(iter(outputs.items())), Size(height, width)
    maps = [key for key, it in outputs.items() if it.ndim == 4 and height % it.shape[2] == 0]
    task: Any = metadata.get("task") or ("segment" if len(outputs) == 2 and maps else "detect")
    used = [first, *maps[:1] * (task == "segment")]
    specs = [TensorSpec(key, str(outputs[key].dtype), outputs[key].shape) for key in used]  # type: ignore[arg-type]
    try:
        if task not in get_args(Task):
            raise ValueError(f"its task is {task!r}")
        head, reading, names = _read(metadata, task, size, rows, specs[1].shape if len(specs) > 1 else None)
        stretch = Preprocessing(resize="stretch") if reading.get("relative") else None
        return ForeignContract(
            layout="ultralytics",
            batch=batch,
            height=height,
            width=width,
            channels=channels,
            precision=precision,
            head=head,
            names=names,
            trained=True,
            preprocessing=stretch or Preprocessing.usual(head, size),
            specs=(image, *specs),
            **reading,
        )
    except (ValueError, TypeError) as error:
        reason = error.errors()[0]["msg"] if isinstance(error, ValidationError) else error
        shapes = ", ".join(f"{key} {list(it.shape)}" for key, it in list(outputs.items())[:4])
        raise BadInput(f"{name} is of an unknown layout: {reason}. It gives {shapes}.", EXPECTED) from error


def _read(
    metadata: Metadata, task: Task, size: Size, rows: NDArray[Any], prototypes: tuple[int, ...] | None
) -> tuple[Head, dict[str, Any], tuple[str, ...]]:
    names, kind = metadata.get("names"), str(metadata.get("head") or "Detect")
    if not isinstance(names, dict | list) or not 0 < len(names) <= MAX_CLASSES:
        if rows.ndim != 3 or rows.shape[2] < 6 or not strides_of(size, rows.shape[1] / 3):  # as YOLOv7 writes it
            raise ValueError("it was not exported by tfexport, and its metadata has no class names")
        names = [*range(rows.shape[2] - 5 - (prototypes[1] if prototypes else 0))]
    classes = len(names)
    named = class_names(names, classes)
    if task == "classify" and rows.shape[1:] == (classes,):
        return Head(kind=kind, task=task, strides=(), channels=(("class", classes),)), {"form": "probabilities"}, named
    keypoints = tuple(metadata.get("kpt_shape") or ()) if task == "pose" else None
    extra = prototypes[1] if prototypes else int(np.prod(keypoints)) if keypoints else int(task == "obb")
    common: dict[str, Any] = {
        "kind": kind,
        "task": task,
        "channels": (("box", 4), ("class", classes), *[("extra", extra)] * bool(extra)),
        "extra": extra,
        "keypoints": keypoints,
        "mask_stride": size.height // prototypes[2] if prototypes else None,
    }
    head, reading = _form(metadata, task, size, rows, classes, extra)
    return Head(**common, **head), reading, named


def _form(
    metadata: Metadata, task: Task, size: Size, rows: NDArray[Any], classes: int, extra: int
) -> tuple[dict[str, Any], dict[str, Any]]:
    """The head's fields, and the contract's."""
    _, count, width = rows.shape if rows.ndim == 3 else (0, 0, 0)
    if count == 4 + classes + extra and (strides := strides_of(size, width)):
        return {"strides": strides}, {"form": "planes"}
    if width == 5 + classes + extra and (strides := strides_of(size, count / 3)) and "task" not in metadata:
        return {"strides": strides, "anchors_per_cell": 3}, {"form": "objectness"}
    picked = {"strides": (), "queries": count, "top_k": True, "nms_free": True}
    relative = task == "detect" and width > 4 and 0 < rows[..., :4].max() <= 1 and rows[..., :4].min() >= 0
    if width == 6 + extra and (rows[..., 5] % 1 == 0).all():
        suppressed = isinstance(arguments := metadata.get("args"), dict) and bool(arguments.get("nms"))
        iou = _default_iou(metadata) if suppressed else None
        reading = {"relative": relative, "centres": relative or task == "obb", "suppressed_at": iou}
        return picked, {"form": "rows", "one_to_one": not suppressed, **reading}
    if width == 4 + classes and relative:
        return picked, {"form": "scores", "relative": True}
    raise ValueError(f"no known head gives that for {classes} classes at {size}")


def _default_iou(metadata: Metadata) -> float:
    """A file records its release, but not its thresholds."""
    return 0.5 if wheels.release(str(metadata.get("version"))) > (8, 4, 190) else 0.7


def strides_of(size: Size, cells: float) -> tuple[int, ...]:
    """Of the levels that have so many cells in all. Each level has four times those of the next, so one set fits."""
    fitting = [it for it in _STRIDES if not (size.height % it or size.width % it)]
    choices = (it for count in range(1, 6) for it in itertools.combinations(fitting, count))
    return next((it for it in choices if sum(size.height * size.width // s**2 for s in it) == cells), ())
