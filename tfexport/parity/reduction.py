"""A reference's anchors, cut down as the top-k or the NMS inside one of Ultralytics' engines does it."""

import numpy as np

from tfexport.artifact.contract import Contract
from tfexport.artifact.foreign import ForeignContract
from tfexport.runtime.layouts import Prediction
from tfexport.runtime.nms import PostprocessOptions


def reduced(expected: Prediction, reference: Contract, candidate: Contract) -> Prediction:
    """As it is, for any other candidate. Such an engine does not record its thresholds, so they are the defaults."""
    if not (isinstance(candidate, ForeignContract) and candidate.form == "rows" and not reference.head.queries):
        return expected
    rows, count = expected.candidates, candidate.anchors
    if candidate.suppressed:
        kept = PostprocessOptions(max_det=count)(rows, reference.head)
    else:
        scores = rows[:, 4:5] if expected.scores is None else expected.scores
        anchors, classes = np.divmod((-scores).argsort(axis=None, kind="stable")[:count], scores.shape[1])
        kept = rows[anchors]
        if expected.scores is not None:
            kept[:, 4], kept[:, 5] = scores[anchors, classes], classes
    return Prediction(np.pad(kept, ((0, count - len(kept)), (0, 0))), expected.prototypes)
