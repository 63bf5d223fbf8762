"""The kinds of head, one to a file."""

from typing import Any

from tfexport.core.errors import BadInput
from tfexport.models.yolo.heads.anchors import AnchorBased
from tfexport.models.yolo.heads.classify import Classifier
from tfexport.models.yolo.heads.detect import AnchorFree
from tfexport.models.yolo.heads.kind import HeadKind
from tfexport.models.yolo.heads.oriented import Oriented
from tfexport.models.yolo.heads.pose import Keypoints
from tfexport.models.yolo.heads.queries import Queries
from tfexport.models.yolo.heads.segment import Masks
from tfexport.models.yolo.releases import builds_on

KINDS = (Classifier(), Queries(), AnchorBased(), Masks(), Keypoints(), Oriented(), AnchorFree())  # the first that fits
SUPPORTED = (
    "tfexport takes YOLO models that detect (v5 to v26), segment, find poses or oriented boxes, or classify, "
    "and RT-DETR. It does not take open-vocabulary models."
)
# They have the parts of a supported head, but take or give more.
_OTHERS = ("Depth", "Panoptic", "SemanticSegment", "WorldDetect", "YOLOEDetect")


def kind_of(head: Any, model_name: str) -> HeadKind:
    require_supported(type(head), model_name)
    if kind := next((it for it in KINDS if it.fits(head)), None):
        return kind
    raise _unsupported(type(head), model_name)


def require_supported(head: type, model_name: str) -> None:
    if builds_on(head, *_OTHERS):
        raise _unsupported(head, model_name)


def _unsupported(head: type, model_name: str) -> BadInput:
    return BadInput(f"{model_name} has a {head.__name__} head, which is not supported.", SUPPORTED)
