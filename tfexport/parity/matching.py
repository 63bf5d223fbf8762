"""Which of a candidate's rows answers each of the reference's."""

from collections.abc import Callable

import numpy as np

from tfexport.artifact.contract import Head
from tfexport.parity.tensors import finite, logits
from tfexport.runtime.layouts import Rows

RowMatcher = Callable[[Rows, Rows], Rows]  # it returns the candidate's rows in the reference's order

_MOST_REORDERED = 3840  # TensorRT's largest top-k


def matcher_for(head: Head) -> RowMatcher:
    return by_assignment if 0 < (head.queries or 0) <= _MOST_REORDERED else in_place


def in_place(reference: Rows, candidate: Rows) -> Rows:
    """On a grid, a row's place says which anchor it is."""
    return candidate


def by_assignment(reference: Rows, candidate: Rows) -> Rows:
    """Queries come in no fixed order, since rounding reorders a top-k. The pairs have the least cost in all.

    A root makes one exact pair and one poor one cheaper than two fair ones. So a row that only one side picked
    does not push others from their partners.
    """
    from scipy.optimize import linear_sum_assignment

    ours, theirs = finite(reference), finite(candidate)
    cost = np.abs(logits(ours)[:, None] - logits(theirs)).clip(max=8) / 8 + (ours[:, None, 5] != theirs[:, 5]) / 4
    extent = max(float(np.abs(ours[:, :4]).max()), 1)
    for column in range(4):
        cost += np.abs(ours[:, None, column] - theirs[:, column]) / extent
    partners: Rows = candidate.take(linear_sum_assignment(np.sqrt(cost))[1], axis=0)
    return partners
