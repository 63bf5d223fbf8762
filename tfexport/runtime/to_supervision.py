"""Results as those of supervision, for its annotators, zones and trackers."""

from typing import TYPE_CHECKING, Any

import numpy as np

from tfexport.core.errors import Unavailable
from tfexport.runtime import oriented

if TYPE_CHECKING:
    from tfexport.runtime.detections import Detections


def to_supervision(found: "Detections") -> Any:
    try:
        import supervision
    except ImportError as error:
        raise Unavailable("supervision is not installed.", "Run `pip install supervision`.") from error
    data: dict[str, Any] = {"class_name": np.array([found.names[it] for it in found.class_id], str)}
    if found.xywhr is not None:
        data["xyxyxyxy"] = oriented.corners(found.xywhr)
    if found.keypoints is not None:
        data["keypoints"] = found.keypoints
    return supervision.Detections(found.xyxy, found.masks, found.confidence, found.class_id, data=data)
