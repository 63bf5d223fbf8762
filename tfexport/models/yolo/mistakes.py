"""Recognising the classic export mistakes, by making each one in PyTorch and seeing whether it gives our output."""

import itertools
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from tfexport.artifact.contract import Contract
from tfexport.core.images import Image
from tfexport.models.layouts import to_network_input, to_outputs

if TYPE_CHECKING:
    from tfexport.models.yolo.model import YoloModel
from tfexport.models.yolo.heads.detect import BoxDecoder
from tfexport.models.yolo.heads.kind import by_anchor

_SWAPPED = "Box and class channels are swapped. Detect puts the box branch (cv2) first, then the class branch (cv3)."
_PERMUTED = "A permute is wrong or missing: the values are right, but lie at other anchors or channels."
_LEVELS = "The levels are out of order. They must follow the strides, {strides}."
_COLOURS = "The colour channels are reversed: the graph reads its BGR input as RGB."


@torch.no_grad()
def recognise(model: "YoloModel", contract: Contract, image: Image, output: np.ndarray) -> str | None:
    """`output` is what the artifact gave for `image`."""
    if not contract.levels:
        return None
    found, levels = torch.from_numpy(output[:, :6]), []
    with model.head.register_forward_pre_hook(lambda _, arguments: levels.extend(arguments[0])):
        expected = _run(model, contract, image)
    strides = torch.cat([torch.full_like(found[it.anchors, :1], it.stride) for it in contract.levels])
    wrong = [same for same in (_same_boxes, _same_scores) if not same(expected, found)]
    if not wrong:
        return None
    for cause, guess in itertools.chain(_reorderings(expected, contract), _head_mistakes(model, contract, levels)):
        if all(same(guess, found) for same in wrong):
            return cause
    if image.shape[2] == 3 and all(same(_run(model, contract, image[..., ::-1].copy()), found) for same in wrong):
        return _COLOURS
    if wrong == [_same_boxes]:
        return _shift((found[:, :4] - expected[:, :4]) / strides)
    if _close(found.flatten().sort().values, expected.flatten().sort().values, 0.01) and _same_scores(
        *(it[it[:, 4].argsort()] for it in (expected, found))
    ):
        return _PERMUTED
    return _scaling(expected, found) if wrong == [_same_scores] else None


def _run(model: "YoloModel", contract: Contract, image: Image) -> Tensor:
    return to_outputs(model.predict(to_network_input(torch.from_numpy(image[None]), contract)), contract)[0][0, :, :6]


def _reorderings(output: Tensor, contract: Contract) -> Iterator[tuple[str, Tensor]]:
    """Mistakes made after decoding."""
    yield _SWAPPED, output.roll(2, dims=1)
    yield _SWAPPED, output[:, [0, 1, 2, 3, 5, 4]]
    yield _PERMUTED, output.T.reshape(output.shape)
    parts = [output[level.anchors] for level in contract.levels]
    for order in list(itertools.permutations(parts))[1:]:
        yield _LEVELS.format(strides=contract.head.strides), torch.cat(order)


def _head_mistakes(model: "YoloModel", contract: Contract, levels: list[Tensor]) -> Iterator[tuple[str, Tensor]]:
    """Mistakes made between the head's convolutions and decoding."""
    head = model.kind.decoder(model.head, contract) if model.has_stock_head else None
    if not isinstance(head, BoxDecoder):
        return

    def decode(sides: Tensor, logits: Tensor) -> Tensor:
        return to_outputs(head.decode(sides, logits), contract)[0]

    branches = head.branch("cv2", levels), head.branch("cv3", levels)
    sides, logits = map(by_anchor, branches)
    yield _SWAPPED, decode(*torch.cat([logits, sides], 2).split([sides.shape[2], logits.shape[2]], 2))[0]
    yield _PERMUTED, decode(sides.unflatten(2, (-1, 4)).mT.flatten(2), logits)[0]
    gatherings: list[Callable[[list[Tensor]], Tensor]] = [
        lambda maps: torch.cat([it.reshape(1, -1, it.shape[1]) for it in maps], 1),
        lambda maps: by_anchor(maps).mT.reshape(1, -1, maps[0].shape[1]),
        lambda maps: by_anchor([it.mT for it in maps]),
    ]
    for gather in gatherings:
        yield _PERMUTED, decode(*map(gather, branches))[0]
    for order in list(itertools.permutations(range(len(levels))))[1:]:
        shuffled = (by_anchor([maps[index] for index in order]) for maps in branches)
        yield _LEVELS.format(strides=contract.head.strides), decode(*shuffled)[0]


def _shift(cells: Tensor) -> str | None:
    offset = cells.median(dim=0).values
    if not _close(cells, offset, 0.2) or not _close(offset[:2], offset[2:], 0.1):
        return None
    return f"The anchors are shifted: every box is off by {offset[0]:+.1f} cells in x and {offset[1]:+.1f} in y."


def _scaling(expected: Tensor, found: Tensor) -> str | None:
    best = expected[:, 4].topk(min(100, len(expected))).indices
    ratios = found[best, 4] / expected[best, 4]
    ratio = ratios.median()
    if abs(ratio - 1) < 0.03 or not _close(ratios / ratio, torch.ones(()), 0.1):
        return None
    return f"The scores are scaled: boxes match, but every score is {ratio:.2f} times PyTorch's."


def _same_boxes(a: Tensor, b: Tensor) -> bool:
    return _close(a[:, :4], b[:, :4], 1.5)


def _same_scores(a: Tensor, b: Tensor) -> bool:
    first, second = (it[:, 4].abs().clamp(min=1e-30).log() for it in (a, b))
    return _close(first, second, 0.06)


def _close(a: Tensor, b: Tensor, tolerance: float) -> bool:
    """Nearly everywhere: FP16 moves a few anchors a long way."""
    return bool(((a - b).abs() <= tolerance).float().mean() >= 0.97)
