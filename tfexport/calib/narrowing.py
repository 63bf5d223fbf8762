"""Ranges chosen by the network's final error.

The first layers hold faint detail beside a few strong edges, and most of the loss comes from rounding that detail.
Clipping the edges costs little there, though their own squared error says otherwise. Deeper down the peaks are the
objects, and clipping them is ruinous. So ranges are narrowed from the image onwards, for as long as that helps.
"""

from collections.abc import Callable, Collection, Sequence

import numpy as np

from tfexport.calib.final_error import FinalError
from tfexport.calib.region import Group
from tfexport.calib.simulator import Scales
from tfexport.core.images import Image
from tfexport.core.progress import Progress

IMAGES = 8
_FACTORS = (0.7, 0.5, 0.35, 0.25)
_LEAST_GAIN = 0.003  # of the whole graph's error; less is as likely to be chance
_RISE = 1.5  # the error wavers as flat areas round one way or the other; past this, clipping has taken over
_ROOM = 1.5  # for a tensor that the generated patterns drive past its range
_NEGLIGIBLE = 0.07**2  # squared logits at objects. To save less, no clipping of what the images lack is worth risking
_PATIENCE = 3  # groups in a row that it does not help
_MOST_GROUPS = 12


def with_dusk(batches: Sequence[Image]) -> list[Image]:
    """Every third image is darkened. Rounding costs such scenes most, and a few images would seldom show one."""
    images = np.concatenate(batches)
    images[1::3] //= 3
    return np.split(images, len(batches))


def narrow(
    groups: Sequence[Group],
    cramped: Collection[Group],
    scales_of: Callable[[Group, float], Scales],
    error: FinalError,
    progress: Progress,
) -> dict[Group, float]:
    """The factor for each group that gains by one. A `cramped` one that does not is widened, if that costs little."""
    whole = error.of({name: it for group in groups for name, it in scales_of(group, 1).items()})
    factors, idle = dict[Group, float](), 0
    for done, group in enumerate(groups[:_MOST_GROUPS]):
        progress("Choosing ranges by the final error", done)
        least = (own := error.of(scales_of(group, 1))).share_of(whole)
        for factor in _FACTORS if own.at_objects > _NEGLIGIBLE else ():
            if least < _LEAST_GAIN or (tried := error.of(scales_of(group, factor)).share_of(whole)) > _RISE * least:
                break
            if tried < least - _LEAST_GAIN:
                least, factors[group] = tried, factor
        idle = 0 if group in factors else idle + 1
        if idle and group in cramped and error.of(scales_of(group, _ROOM)).at_objects < _NEGLIGIBLE:
            factors[group] = _ROOM
        if idle == _PATIENCE:
            break
    return factors
