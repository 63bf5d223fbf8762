"""Making the rows of one of Ultralytics' own files comparable with those of another model."""

import numpy as np

from tfexport.artifact.contract import Contract
from tfexport.artifact.foreign import ForeignContract
from tfexport.runtime.layouts import Prediction, Rows
from tfexport.runtime.nms import PostprocessOptions


def comparable(own: Prediction, contract: Contract, others: Contract) -> Prediction:
    """`own`, in our order, and cut down as the other side is. Between two of our own, it stays as it is."""
    if isinstance(contract, ForeignContract) and contract.form == "objectness" and own.scores is not None:
        order = contract.in_our_order()
        own = own._replace(candidates=own.candidates[order], scores=own.scores[order])
    if not (isinstance(others, ForeignContract) and others.form == "rows" and not contract.head.queries):
        return own
    count, iou = others.anchors, others.suppressed_at
    kept = PostprocessOptions(iou=iou, max_det=count)(own.candidates, contract.head) if iou else _best_pairs(own, count)
    return Prediction(np.pad(kept, ((0, count - len(kept)), (0, 0))), own.prototypes)


def _best_pairs(prediction: Prediction, count: int) -> Rows:
    """Of a row and a class."""
    rows = prediction.candidates
    scores = rows[:, 4:5] if prediction.scores is None else prediction.scores
    anchors, classes = np.divmod((-scores).argsort(axis=None, kind="stable")[:count], scores.shape[1])
    kept: Rows = rows[anchors]
    if prediction.scores is not None:
        kept[:, 4], kept[:, 5] = scores[anchors, classes], classes
    return kept
