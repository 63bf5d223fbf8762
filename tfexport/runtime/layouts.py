"""Between the tensors of each layout and the one form that the rest of the runtime reads."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tfexport.artifact.contract import Contract
from tfexport.artifact.foreign import ForeignContract
from tfexport.core.images import Image
from tfexport.runtime.runner import Outputs

Rows = NDArray[np.float32]  # x1 y1 x2 y2 score class, then the head's extra columns
SCORES = "scores"


class Prediction(NamedTuple):
    """One image's share of the outputs. It may be a view of a runner's buffers."""

    candidates: Rows
    prototypes: NDArray[np.float32] | None = None  # [rows, columns, masks]
    selected: Rows | None = None  # by the graph's own NMS, unless that hit a limit
    scores: NDArray[np.float32] | None = None  # [anchors, classes], where the outputs have every class's

    def score_of(self, anchors: NDArray[np.intp], classes: NDArray[np.float32]) -> NDArray[np.float32]:
        """For one class at each of these anchors. Without `scores`, any class is taken to tie with the best."""
        if self.scores is None:
            return np.asarray(self.candidates[anchors, 4])
        known = (classes >= 0) & (classes < self.scores.shape[1])
        return np.asarray(self.scores[anchors, np.where(known, classes, 0).astype(np.intp)] * known)


def feed(contract: Contract, pixels: Image) -> dict[str, NDArray[Any]]:
    """The graph's input for a batch of uint8 BGR images."""
    if contract.input.dtype == "uint8":
        return {contract.input.name: pixels}
    planes = (pixels[..., ::-1] if contract.channels == 3 else pixels).transpose(0, 3, 1, 2)
    scaled = np.divide(planes, 255, dtype=np.float32, order="C")
    return {contract.input.name: scaled.astype(contract.input.dtype, copy=False)}


def prediction(contract: Contract, outputs: Outputs, slot: int) -> Prediction:
    if contract.nms:
        selected = None if outputs["overflow"][slot] else outputs["detections"][slot, : outputs["count"][slot]]
        return Prediction(outputs["candidates"][slot], None, selected)
    first, *rest = (array[slot] for name, array in outputs.items() if name != SCORES)
    if contract.classifies:
        return Prediction(_whole_image(first, contract))
    if contract.tensors.all_scores:
        prototypes = rest[0].transpose(1, 2, 0).astype(np.float32, copy=False) if rest else None
        rows, scores = _rows(contract, first.astype(np.float32, copy=False))
        return Prediction(rows, prototypes, None, scores)
    return Prediction(first, rest[0] if rest else None, None, outputs[SCORES][slot] if SCORES in outputs else None)


def _whole_image(probabilities: NDArray[np.float32], contract: Contract) -> Rows:
    """Each class is a candidate whose box is the image."""
    rows = np.empty((len(probabilities), 6), np.float32)
    rows[:, :4], rows[:, 4], rows[:, 5] = (0, 0, contract.width, contract.height), probabilities, np.arange(len(rows))
    return rows


def _rows(contract: Contract, output: NDArray[np.float32]) -> tuple[Rows, NDArray[np.float32] | None]:
    """From the first output of Ultralytics' layout, or of one of its own files. And every class's score."""
    foreign, classes = contract if isinstance(contract, ForeignContract) else None, len(contract.names)
    form = foreign.form if foreign else "planes"
    planes = output if form == "planes" else output.T
    boxes, rest, scores = planes[:4], [planes[4:]], None
    if form != "rows":
        start = 4 + (form == "objectness")
        scores = planes[start : start + classes]
        scores = planes[4:5] * scores if form == "objectness" else scores
        rest = [scores.max(axis=0), scores.argmax(axis=0), planes[start + classes :]]
    if foreign is None or foreign.centres:
        boxes = np.vstack([boxes[:2] - boxes[2:] / 2, boxes[:2] + boxes[2:] / 2])
    if foreign and foreign.relative:
        boxes = boxes * np.array([[contract.width], [contract.height]] * 2, np.float32)
    return np.vstack([boxes, *rest], dtype=np.float32).T, None if scores is None else scores.T
