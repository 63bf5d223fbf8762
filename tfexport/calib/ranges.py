"""From statistics to the range of each channel, by least squared error in the readers' outputs.

A channel that answers to one class stays small until that class appears, so a range that fits the images too
closely fails on the next ones. Each rule for ranges is therefore judged on images that did not set them.
"""

import itertools
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import reduce

import numpy as np

from tfexport.calib.formats import LEAST_SCALE, NumberFormat
from tfexport.calib.statistics import EDGES, Statistics
from tfexport.graph.editing import Array

LARGEST_RATIO = 64  # between the ranges of two channels
_HEADROOMS = (0.5, 0.63, 0.8, 1, 1.25, 1.6, 2)
_CLIPPING_WEIGHT = 4  # rounding makes white noise, which later layers average away; clipping falls on the objects
_CENTRES = (EDGES[:-1] + EDGES[1:]) / 2
_CLIPPED = (_CENTRES[:, None] - EDGES).clip(0) ** 2  # for a value in each bin, at each limit


@dataclass(frozen=True)
class Rule:
    equalization: float | None  # 0 gives every channel the tensor's range, and 1 its own. None allows no gain at all
    headroom: float  # below 1 it clips
    shifted: bool = False  # whether an offset may centre the range

    def ranges(self, seen: Statistics) -> tuple[Array, Array]:
        """Each channel's least and greatest value."""
        top = max(seen.peak.max(), LEAST_SCALE)
        # Patterns so unlike the user's images may drive a model far out of its usual range, so they stop at its top.
        floor = np.minimum(seen.floor, top)
        shares = (np.maximum(seen.peak, floor) / top).clip(1 / LARGEST_RATIO)
        least = floor.max() if self.equalization is None else floor
        high = np.maximum(self.headroom * top * shares ** (self.equalization or 0), least)
        return (np.maximum(-high, max(self.headroom, 1) * seen.low) if self.shifted else -high), high


def rules(equalizations: Sequence[float | None], shifted: bool = False) -> list[Rule]:
    return [Rule(*it, shifted) for it in itertools.product(equalizations, _HEADROOMS)]


def best_ranges(
    parts: Sequence[Statistics],
    candidates: Sequence[Rule],
    importance: Array,
    number_format: NumberFormat,
    weight_noise: Callable[[Array], float] | None = None,
) -> tuple[Array, Array]:
    """`parts` are of different images. `weight_noise` is the readers' rounding error, once they undo these steps."""
    whole = reduce(operator.add, parts)
    if len(parts) == 1:
        return Rule(candidates[0].equalization, 1.6, candidates[0].shifted).ranges(whole)
    errors = np.zeros(len(candidates))
    for index, unseen in enumerate(parts):
        seen = reduce(operator.add, [*parts[:index], *parts[index + 1 :]])
        shares = unseen.shares
        clipped = shares @ _CLIPPED
        for number, rule in enumerate(candidates):
            low, high = rule.ranges(seen)
            step = (high - low) / (2 * number_format.largest)
            spacing = 1 if number_format.uniform else shares @ number_format.spacing(_CENTRES / step[0]) ** 2
            clipping = clipped[np.arange(len(high)), np.searchsorted(EDGES, high).clip(max=len(EDGES) - 1)]
            errors[number] += importance @ (_CLIPPING_WEIGHT * clipping + spacing * step**2 / 12)
    if weight_noise:
        power = whole.shares @ _CENTRES**2
        for number, rule in enumerate(candidates):
            step = np.ptp(rule.ranges(whole), axis=0)
            errors[number] += len(parts) * weight_noise(step) * (power / step**2).sum()
    return candidates[int(errors.argmin())].ranges(whole)
