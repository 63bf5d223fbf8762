"""RT-DETR's decoder: queries that a top-k picks among the features, and no NMS."""

from typing import Any

from tfexport.artifact.contract import Head, Preprocessing
from tfexport.core.options import Size
from tfexport.models.layouts import Decoded, to_corners
from tfexport.models.yolo.heads.kind import HeadKind


class Queries(HeadKind):
    def fits(self, head: Any) -> bool:
        return hasattr(head, "num_queries") and hasattr(head, "dec_score_head")

    def describe(self, head: Any) -> Head:
        channels = ("box", 4), ("class", head.nc)
        kind = type(head).__name__
        return Head(kind=kind, strides=(), queries=head.num_queries, top_k=True, channels=channels, nms_free=True)

    def preprocessing(self, head: Head, size: Size) -> Preprocessing:
        return Preprocessing(resize="stretch")

    def read(self, head: Any, result: Any) -> Decoded:
        rows = (result[0] if isinstance(result, tuple | list) else result).float()
        corners = to_corners(rows[..., :2], rows[..., 2:4])
        if hasattr(head, "postprocess"):  # later releases keep the best pairs of a query and a class
            return Decoded(rows[..., 4:5], corners, class_ids=rows[..., 5:], relative=True)
        return Decoded(rows[..., 4:], corners, relative=True)
