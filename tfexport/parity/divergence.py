"""Each module's output in the graph, against the same module's in the original."""

import math
from collections import defaultdict
from collections.abc import Collection, Mapping

import numpy as np
import onnx_ir as ir

from tfexport.artifact.contract import Contract
from tfexport.core.images import Image
from tfexport.core.options import Precision
from tfexport.graph.editing import Array, Builder, shape
from tfexport.graph.naming import parse_tap
from tfexport.graph.probe import Probe
from tfexport.graph.ranges import FLOATS
from tfexport.graph.selections import selections
from tfexport.graph.simulation.rounding import rounded
from tfexport.models.original import Original
from tfexport.parity.references import open_reference

# Rounding alone stays under the first figure or creeps past it; it never jumps, nor reaches the second.
_THRESHOLDS: dict[Precision, tuple[float, float]] = {"fp32": (1e-4, 1e-3), "fp16": (5e-3, 5e-2)}
_EIGHT_BITS = (0.15, 0.5)
_JUMP = 4


def module_errors(graph: ir.Model, contract: Contract, model: Original, pixels: Image, slot: int) -> dict[str, float]:
    """Relative RMS error on one image of a batch, in the order that the modules finish, with FP16's rounding."""
    reference = open_reference(model, contract)
    tapped, chosen = _tapped(graph, set(reference.modules), contract, pixels, slot)
    taps: dict[str, list[str]] = defaultdict(list)
    for tap in tapped:
        taps[parse_tap(tap)[0]].append(tap)
    by_tap: dict[str, float | None] = {}

    def record(module: str, output: Array) -> None:
        for tap in taps[module]:  # a module's last call is the tapped one
            by_tap[tap] = _error(output[:, parse_tap(tap)[1]], tapped[tap])

    reference.input[:] = pixels[slot]
    reference.watch(list(taps), record, chosen)
    errors: dict[str, float] = {}
    for tap, error in by_tap.items():
        if error is not None:
            name = parse_tap(tap)[0]
            errors[name] = max(error, errors.get(name, 0))
    return errors


def first_divergent(errors: Mapping[str, float], precision: Precision) -> str | None:
    suspicious, certain = _THRESHOLDS.get(precision, _EIGHT_BITS)
    highest = 0.0
    for name, error in errors.items():
        if error > certain or error > max(suspicious, _JUMP * highest):
            return name
        highest = max(highest, error)
    return None


def _tapped(
    graph: ir.Model, modules: Collection[str], contract: Contract, pixels: Image, slot: int
) -> tuple[dict[str, Array], list[Array]]:
    """And the queries that the graph picked, which the reference is then given too."""
    copy, taps = rounded(graph), {}
    picked = selections(copy)
    for node in list(copy.graph):
        for value in node.outputs:
            is_tap = parse_tap(str(value.name))[0] in modules and value.dtype in FLOATS
            if is_tap and value.shape and shape(value)[0] == contract.batch:
                taps[str(value.name)] = Builder(node).slice(value, 0, slot, slot + 1)
    if not taps:
        return {}, []
    arrays = Probe(copy, [*taps.values(), *picked], contract, as_written=True).run(pixels)
    return dict(zip(taps, arrays, strict=False)), [it[slot : slot + 1] for it in arrays[len(taps) :]]


def _error(expected: Array, found: Array) -> float | None:
    """None if the two are not comparable. The graph may hold a feature map with its channels last."""
    layouts = [expected] if expected.shape == found.shape else []
    if expected.ndim == 4 and expected.size == found.size:
        layouts += [it for it in (expected, np.moveaxis(expected, 1, -1)) if it.shape[-1] == found.shape[-1]]
    if not layouts:
        return None
    if not np.isfinite(found).all():
        return math.inf
    distance = min(_length(it.reshape(found.shape) - found) for it in layouts)
    return distance / max(_length(expected), 1e-20)


def _length(array: Array) -> float:
    return math.sqrt(np.square(array, dtype=np.float64).sum())
