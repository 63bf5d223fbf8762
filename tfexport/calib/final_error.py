"""What quantizing some layers does to the network's results, on a few images. It is smoother than agreement."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from tfexport.calib.layers import last_layers
from tfexport.calib.simulator import Scales, Simulator
from tfexport.core.images import Image
from tfexport.graph.editing import Array, inputs
from tfexport.graph.probe import Probe
from tfexport.graph.selections import pin_selections, selections
from tfexport.parity.matching import matcher_for
from tfexport.parity.tensors import finite, logits
from tfexport.runtime.layouts import Rows, prediction

BOX_WEIGHT = 10  # an edge that moves by a tenth of its box counts as one logit does
_LIKELY = 0.05


class Error(NamedTuple):
    """Both are squares, so those of independent layers add up."""

    at_objects: float  # of their logits and edges, on average. Clipping shows here
    overall: float  # at the last layers, relative to their variance. It knows no head, so masks and keypoints show

    def share_of(self, whole: "Error") -> float:
        """One figure, which is 1 for the whole."""
        return (2 * self.at_objects / (whole.at_objects or 1) + self.overall / (whole.overall or 1)) / 3


class FinalError:
    def __init__(self, simulator: Simulator, batches: Sequence[Image]) -> None:
        self._simulator, self._batches = simulator, batches
        # In another order, the queries that a top-k picks would all seem wrong, so each run picks the reference's.
        model = simulator.simulated({})
        probe = Probe(model, it, simulator.contract, simulator.gpu) if (it := selections(model)) else None
        self._picked = [probe.run(pixels) if probe else [] for pixels in batches]
        self._rows, self._last = self._run({})
        self._variances = [max(float(it.var()), 1e-12) for it in self._last]

    def of(self, scales: Scales) -> Error:
        rows, last = self._run(scales)
        match_rows = matcher_for(self._simulator.contract.head)
        squares = np.concatenate(
            [_squares(it, match_rows(it, ours)) for it, ours in zip(self._rows, rows, strict=True)]
        )
        triples = zip(last, self._last, self._variances, strict=True)
        overall = np.mean([np.mean(np.square(ours - theirs)) / variance for ours, theirs, variance in triples])
        return Error(float(squares.sum()) / max(len(squares), 1), float(overall))

    def _run(self, scales: Scales) -> tuple[list[Rows], list[Array]]:
        contract, model = self._simulator.contract, self._simulator.simulated(scales)
        given = [ir.val(f"picked:{index}", it.dtype, it.shape) for index, it in enumerate(selections(model))]
        ranked = [inputs(node)[0] for it in selections(model) if (node := it.producer())]
        wanted = [model.graph.outputs[0], *(node.outputs[0] for node in last_layers(model.graph)), *ranked]
        model.graph.inputs.extend(given)
        pin_selections(model, given)
        probe = Probe(model, wanted, contract, self._simulator.gpu)
        firsts, *last = zip(*map(probe.run, self._batches, self._picked), strict=True)
        rows = [prediction(contract, {"first": it}, slot).candidates for it in firsts for slot in range(len(it))]
        return list(map(finite, rows)), list(map(np.array, last))


def _squares(expected: Rows, found: Rows) -> Array:
    """For each likely object. Past one logit, an error counts in proportion, or one box would decide."""
    likely = np.maximum(expected[:, 4], found[:, 4]) > _LIKELY
    expected, found = expected[likely], found[likely]
    sides = np.tile(np.abs(expected[:, 2:4] - expected[:, :2]), 2) + 4
    errors = np.column_stack([logits(found) - logits(expected), BOX_WEIGHT * (found - expected)[:, :4] / sides])
    return np.asarray(np.minimum(errors**2, np.abs(errors)).sum(axis=1))
