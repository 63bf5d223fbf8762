"""From logits to scored boxes, in whichever of the two usual ways the model's processor is seen to do it."""

from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from tfexport.core.errors import BadInput
from tfexport.models.code.results import noise, same
from tfexport.models.layouts import Decoded, to_corners
from tfexport.models.wrapped import Call

Decode = Callable[[Tensor, Tensor], Decoded]  # of logits and corners


def postprocessing_of(processor: Any, config: Any, name: str) -> Call:
    queries, classes = getattr(config, "num_queries", None) or config.num_detection_tokens, config.num_labels
    logits, boxes = 8 * noise(1, queries, classes + 1) - 4, noise(1, queries, 4)
    outputs = SimpleNamespace(logits=logits, pred_boxes=boxes)
    (own,) = processor.post_process_object_detection(outputs, threshold=-1, target_sizes=[(1, 1)])
    for decode in (_best_of_softmax, partial(_best_pairs, len(own["scores"]))):
        decoded = decode(logits, to_corners(boxes[..., :2], boxes[..., 2:]))
        scores, labels = decoded.to_scores(decoded.classes[0]).max(dim=1)
        labels = labels if decoded.class_ids is None else decoded.class_ids.flatten()
        assert decoded.corners is not None
        if same([own["scores"], own["labels"], own["boxes"]], [scores, labels, decoded.corners[0]]):
            return partial(_call, decode)
    raise BadInput(
        f"the {type(processor).__name__} of {name} makes its boxes in a way that tfexport does not know.",
        "Wrap the model in a module that returns boxes and scores: docs/transformers.md has the convention.",
    )


def _call(decode: Decode, network: Any, planes: Tensor) -> Decoded:
    outputs = network(pixel_values=planes, return_dict=True)
    boxes = outputs.pred_boxes.float()
    return decode(outputs.logits.float(), to_corners(boxes[..., :2], boxes[..., 2:]))


def _best_of_softmax(logits: Tensor, corners: Tensor) -> Decoded:
    """The last class stands for no object."""
    return Decoded(logits.softmax(dim=2)[..., :-1], corners, relative=True)


def _best_pairs(count: int, logits: Tensor, corners: Tensor) -> Decoded:
    """Each class has a score of its own, so one query may give boxes of several."""
    _, queries, classes = logits.shape
    best, pairs = logits.flatten(1).topk(min(count, queries * classes), dim=1)
    chosen = torch.div(pairs, classes, rounding_mode="trunc")[..., None]
    corners = corners.gather(1, chosen.expand(-1, -1, 4))
    class_ids = pairs[..., None] - chosen * classes
    return Decoded(best[..., None], corners, torch.sigmoid, class_ids=class_ids, class_count=classes, relative=True)
