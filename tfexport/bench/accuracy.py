"""COCO mAP, and agreement: the same measure with the reference's detections as the truth."""

import math
from collections import defaultdict
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from faster_coco_eval import COCO, COCOeval_faster
from faster_coco_eval.core import mask as rle
from numpy.typing import NDArray

from tfexport.datasets import Sample
from tfexport.labels import Labels
from tfexport.runtime import masks
from tfexport.runtime.detections import Detections


@dataclass(frozen=True)
class MeanAp:
    """mAP50-95 in points. A size with no objects is NaN."""

    overall: float
    small: float
    medium: float
    large: float


class ApMeter:
    """Keeps only a few numbers for each box, and scores one class at a time, so that memory stays small."""

    _compared = "bbox"

    def __init__(self, max_per_class: int = 100) -> None:
        self._limit = max_per_class
        self._truth: list[NDArray[np.float64]] = []  # image, class, x, y, w, h, area, crowd
        self._found: list[NDArray[np.float64]] = []  # image, class, x, y, w, h, score

    def add(self, truth: Labels, found: Detections) -> None:
        image = len(self._truth)
        self._truth.append(_table(image, truth.class_id, truth.xywh, truth.area, truth.crowd))
        self._found.append(_table(image, found.class_id, _xywh(found), found.confidence))

    def add_labelled(self, sample: Sample, classes: NDArray[np.int64], found: Detections) -> None:
        """`classes` gives the model's index for each class of the labels."""
        assert sample.labels
        labels = sample.labels(*found.frame_size)
        self.add(replace(labels, class_id=classes[labels.class_id]), found)

    def result(self) -> MeanAp:
        truth, found = np.concatenate(self._truth), np.concatenate(self._found)
        by_size = defaultdict(list)
        for class_id in np.unique(truth[:, 1]):
            scores = self._score_class(truth[truth[:, 1] == class_id], found[found[:, 1] == class_id])
            for size, score in enumerate(scores):
                if score >= 0:
                    by_size[size].append(score)
        return MeanAp(*(100 * float(np.mean(by_size[size])) if by_size[size] else math.nan for size in range(4)))

    def _score_class(self, truth: NDArray[np.float64], found: NDArray[np.float64]) -> list[float]:
        """Average precision for all, small, medium and large objects; negative where there are none."""
        images = [self._image(int(image)) for image in np.union1d(truth[:, 0], found[:, 0])]
        objects = [{**self._shape(row), "area": row[6], "iscrowd": int(row[7])} for row in truth.tolist()]
        guesses = [
            {**self._shape(row), "area": row[4] * row[5], "iscrowd": 0, "score": row[6]} for row in found.tolist()
        ]
        documents = []
        for annotations, table in ((objects, truth), (guesses, found)):
            for index, annotation in enumerate(annotations):
                annotation.update(id=index + 1, image_id=int(table[index, 0]), category_id=0)
            documents.append(COCO({"images": images, "categories": [{"id": 0}], "annotations": annotations}))
        evaluation = COCOeval_faster(*documents, iouType=self._compared, print_function=lambda *_: None)
        evaluation.params.maxDets = [self._limit]
        evaluation.evaluate()
        evaluation.accumulate()
        return [float(score) for score in evaluation.eval["precision"].mean(axis=(0, 1, 2, 4))]

    def _image(self, number: int) -> dict[str, Any]:
        return {"id": number}

    def _shape(self, row: list[float]) -> dict[str, Any]:
        return {"bbox": row[2:6]}


class MaskApMeter(ApMeter):
    """The same by the overlap of masks, which it keeps run-length encoded."""

    _compared = "segm"

    def __init__(self, max_per_class: int) -> None:
        super().__init__(max_per_class)
        self._sizes: list[tuple[int, int]] = []
        self._encoded: list[dict[str, Any]] = []

    def add_masks(self, truth: Detections, found: Detections) -> None:
        self.add(as_truth(truth), found)
        self._sizes.append(truth.frame_size)
        for tables, detections in ((self._truth, truth), (self._found, found)):
            assert detections.mask_patches is not None
            first = len(self._encoded)
            self._encoded += (
                _encode(*it, truth.frame_size) for it in zip(detections.mask_patches, detections.xyxy, strict=True)
            )
            tables[-1] = np.column_stack([tables[-1], np.arange(first, len(self._encoded))])

    def _image(self, number: int) -> dict[str, Any]:
        return {"id": number, "height": self._sizes[number][0], "width": self._sizes[number][1]}

    def _shape(self, row: list[float]) -> dict[str, Any]:
        return {"bbox": row[2:6], "segmentation": self._encoded[int(row[-1])]}


def _encode(patch: masks.Patch, xyxy: NDArray[np.float32], size: tuple[int, int]) -> dict[str, Any]:
    whole = np.zeros(size, np.uint8, order="F")
    whole[masks.window(xyxy)] = patch
    return dict(rle.encode(whole))


def visible(detections: Detections) -> Detections:
    """A box in the letterbox's border is clipped to nothing, and would not overlap even itself."""
    return detections[(detections.xyxy[:, 2:] > detections.xyxy[:, :2]).all(axis=1)]


def as_truth(detections: Detections) -> Labels:
    xywh = _xywh(detections)
    return Labels(xywh, xywh[:, 2] * xywh[:, 3], np.zeros(len(xywh), np.bool_), detections.class_id)


def _xywh(detections: Detections) -> NDArray[np.float64]:
    boxes = detections.xyxy.astype(np.float64)
    boxes[:, 2:] -= boxes[:, :2]
    return boxes


def _table(image: int, *columns: NDArray[np.generic]) -> NDArray[np.float64]:
    return np.column_stack([np.full(len(columns[0]), image, np.float64), *columns])
