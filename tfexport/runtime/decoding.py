"""From one image's prediction to what was found, in the frame's pixels."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from tfexport.artifact.contract import Contract, Head, Task
from tfexport.runtime import masks, oriented
from tfexport.runtime.detections import Detections
from tfexport.runtime.layouts import Prediction, Rows
from tfexport.runtime.letterbox import FrameTransform
from tfexport.runtime.nms import PostprocessOptions


def decode(
    contract: Contract, prediction: Prediction, transform: FrameTransform, postprocess: PostprocessOptions
) -> Detections:
    """The result shares no memory with the prediction."""
    if prediction.selected is not None and contract.nms and postprocess.is_done_by(contract.nms):
        return _boxes(prediction.selected, transform.in_input, contract)
    rows = postprocess(prediction.candidates, contract.head)
    found, finish = _boxes(rows, transform, contract), _EXTRAS.get(contract.head.task)
    return finish(found, rows, prediction, transform, contract.head) if finish else found


def _boxes(rows: Rows, transform: FrameTransform, contract: Contract) -> Detections:
    found = transform.to_frame(rows[:, :4]), rows[:, 4].copy(), rows[:, 5].astype(np.int64)
    return Detections(*found, transform.size, names=contract.names, channels=contract.channels)


def _masks(found: Detections, rows: Rows, prediction: Prediction, transform: FrameTransform, head: Head) -> Detections:
    assert prediction.prototypes is not None and head.mask_stride
    patches = np.empty(len(rows), object)
    for index, (row, box) in enumerate(zip(rows, found.xyxy, strict=True)):
        patches[index] = masks.patch(row[6:], prediction.prototypes, head.mask_stride, box, transform)
    shown = [index for index, patch in enumerate(patches) if patch.any()]  # Ultralytics drops empty masks too
    return replace(found, mask_patches=patches)[shown]


def _keypoints(
    found: Detections, rows: Rows, prediction: Prediction, transform: FrameTransform, head: Head
) -> Detections:
    assert head.keypoints
    points = rows[:, 6:].reshape(len(rows), *head.keypoints)
    points[..., :2] = transform.to_frame(points[..., :2])
    return replace(found, keypoints=points)


def _angles(found: Detections, rows: Rows, prediction: Prediction, transform: FrameTransform, head: Head) -> Detections:
    upright = (rows[:, :4] - transform.offset) / transform.gain  # not clipped, which would move the centre
    xywhr = oriented.to_xywhr(upright, rows[:, 6:])
    points = oriented.corners(xywhr)
    return replace(found, xyxy=transform.clip(np.hstack([points.min(axis=1), points.max(axis=1)])), xywhr=xywhr)


def _classes(
    found: Detections, rows: Rows, prediction: Prediction, transform: FrameTransform, head: Head
) -> Detections:
    return replace(found, probabilities=prediction.candidates[:, 4].copy())


_EXTRAS: dict[Task, Callable[[Detections, Rows, Prediction, FrameTransform, Head], Detections]] = {
    "segment": _masks,
    "pose": _keypoints,
    "obb": _angles,
    "classify": _classes,
}
