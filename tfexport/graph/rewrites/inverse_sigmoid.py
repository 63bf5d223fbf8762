"""A decoder refines a box by undoing the sigmoid that it has just applied. That is the logit again, within bounds."""

import math

import numpy as np
import onnx_ir as ir

from tfexport.graph.editing import Builder, inputs, producer, replace, scalar

_LARGEST_EPSILON = 1e-5  # past the bounds, the two forms differ by as much


def apply(model: ir.Model) -> int:
    return sum(_rewrite(node) for node in list(model.graph) if node.op_type == "Log")


def _rewrite(log: ir.Node) -> bool:
    if not (odds := producer(log.inputs[0], "Div")):
        return False
    (share, least), (rest, least_rest) = map(_unclamped, inputs(odds))
    sigmoid, one_less = producer(share, "Sigmoid"), producer(rest, "Sub")
    if not sigmoid or not one_less or not 0 < least == least_rest <= _LARGEST_EPSILON:
        return False
    if scalar(one_less.inputs[0]) != 1 or _unclamped(inputs(one_less)[1]) != (share, 0):
        return False
    build = Builder(log)
    bounds = [build.constant(sign * math.log(least), np.float32) for sign in (1, -1)]
    replace(log.outputs[0], build.op("Clip", [sigmoid.inputs[0], *bounds]))
    return True


def _unclamped(value: ir.Value) -> tuple[ir.Value, float]:
    """What lies before any clamps of a number from 0 to 1, and the least that they let through."""
    if not (node := producer(value, "Clip", "Max", "Min")) or len(node.inputs) > 2 + (node.op_type == "Clip"):
        return value, 0
    given = [*[None] * (node.op_type == "Min"), *node.inputs[1:], None, None]
    low, high = (scalar(it) if it else usual for it, usual in zip(given, (0, 1), strict=False))
    if low is None or high is None or high < 1:
        return value, 0
    before, least = _unclamped(inputs(node)[0])
    return before, max(least, low)
