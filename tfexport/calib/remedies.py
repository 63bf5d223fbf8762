"""The order in which accuracy is bought back: the most error for the fewest broken fusions first."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Literal

from tfexport.calib.layers import Layer
from tfexport.calib.region import Group, Region, share_of
from tfexport.graph.editing import shape

LEAST_SHARE = 0.1  # of the multiply-adds; with less, the engine is an FP16 one in all but name
_ARITHMETIC = 1.5  # what a share of the multiply-adds is worth, beside the same share of the activations
_CONVERSION = 0.002  # any remedy adds a kernel, however small its tensor

Remedy = Literal["equalized", "float"]
Remedies = Mapping[Group, Remedy]


def in_order(region: Region, errors: Mapping[Group, float], left: Mapping[Group, float]) -> Iterator[Remedies]:
    """Each has one remedy more than the last. `left` is the part of a group's error that equalizing it would leave.

    A convolution is unfused only once, so the remedies next to an earlier one come cheaper, and stay together.
    """
    sizes = {it: math.prod(shape(it.node.outputs[0])) for it in region.layers if it.node.op_type == "Conv"}
    total, fused = max(sum(sizes.values()), 1), set(region.needs)
    makers = {group: {it for it in fused if not region.needs[it].isdisjoint(group.readers)} for group in region.groups}
    applied: dict[Group, Remedy] = {}

    def broken(group: Group, remedy: Remedy) -> set[Layer]:
        return fused & makers[group].union(group.layers if remedy == "float" else ())

    def worth(option: tuple[Group, Remedy]) -> float:
        group, remedy = option
        saved = 1 - left[group] if remedy == "equalized" else left[group] if group in applied else 1
        cost = _CONVERSION + sum(sizes[it] for it in broken(group, remedy)) / total
        return errors[group] * saved / (cost + _ARITHMETIC * share_of(group.layers) * (remedy == "float"))

    share, groups = share_of(region.layers), [it for it in region.groups if it.layers]
    while options := list(_options(groups, applied, left, share)):
        group, remedy = max(options, key=worth)
        fused -= broken(group, remedy)
        share -= share_of(group.layers) * (remedy == "float")
        applied[group] = remedy
        yield dict(applied)


def _options(
    groups: Sequence[Group], applied: Remedies, left: Mapping[Group, float], share: float
) -> Iterator[tuple[Group, Remedy]]:
    for group in groups:
        if group not in applied and left[group] < 1:
            yield group, "equalized"
        if applied.get(group) != "float" and share - share_of(group.layers) >= LEAST_SHARE:
            yield group, "float"
