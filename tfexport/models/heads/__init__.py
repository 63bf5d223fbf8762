"""The kinds of head, one to a file."""

from typing import Any

from ultralytics.nn.modules import Detect

from tfexport.errors import BadInput
from tfexport.models.heads.anchors import AnchorBased
from tfexport.models.heads.classify import Classifier
from tfexport.models.heads.detect import AnchorFree
from tfexport.models.heads.kind import HeadKind, stock_class
from tfexport.models.heads.oriented import Oriented
from tfexport.models.heads.pose import Keypoints
from tfexport.models.heads.segment import Masks

KINDS = (AnchorFree(), AnchorBased(), Masks(), Keypoints(), Oriented(), Classifier())
SUPPORTED = (
    "tfexport takes YOLO models that detect (v5 to v26), segment, find poses or oriented boxes, or classify. "
    "It does not take RT-DETR or open-vocabulary models."
)


def kind_of(head: Any, model_name: str) -> HeadKind:
    """A user's head is judged by the stock class that it builds on; one that builds on none must act as Detect."""
    acts_as_detect = hasattr(head, "nc") and hasattr(head, "stride")
    for module in (type(head), stock_class(head) or (Detect if acts_as_detect else None)):
        for kind in KINDS:
            if module in kind.modules:
                return kind
    raise BadInput(f"{model_name} has a {type(head).__name__} head, which is not supported.", SUPPORTED)
