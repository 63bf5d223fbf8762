"""Where the elements of a chain of views come from, however that chain is spelled.

The views are applied to an array of indices, so no rule is needed for any sequence of them.
"""

import math

import numpy as np
import onnx_ir as ir

from tfexport.graph.editing import Array, Builder, attribute, constant, inputs, producer, shape

RESHAPES = ("Flatten", "Reshape", "Squeeze", "Unsqueeze")


def traced(value: ir.Value) -> tuple[ir.Value, Array]:
    """The tensor that `value` is a view of, and each element's flat index in it."""
    node = value.producer()
    if node and node.op_type == "Concat":
        origins, parts = zip(*map(traced, inputs(node)), strict=True)
        if len(set(origins)) == 1:
            return origins[0], np.concatenate(parts, attribute(node, "axis"))
    elif node and (node.op_type in (*RESHAPES, "Transpose") or _cut(node, value)):
        origin, indices = traced(inputs(node)[0])
        if node.op_type == "Transpose":
            return origin, indices.transpose(attribute(node, "perm"))
        return origin, indices[_cut(node, value) or ...].reshape(shape(value))
    return value, np.arange(math.prod(shape(value)), dtype=np.int32).reshape(shape(value))


def shortened(build: Builder, value: ir.Value) -> ir.Value:
    """One Reshape, if the views that make `value` undo each other."""
    origin, indices = traced(value)
    in_order = indices.size == math.prod(shape(origin)) and np.array_equal(indices.ravel(), np.arange(indices.size))
    return build.reshape(origin, shape(value)) if in_order else value


def unreshaped(value: ir.Value) -> ir.Value:
    while node := producer(value, *RESHAPES):
        value = inputs(node)[0]
    return value


def _cut(node: ir.Node, value: ir.Value) -> tuple[slice, ...] | None:
    """The part of its input that a Split or a Slice gives."""
    if node.op_type not in ("Split", "Slice"):
        return None
    cuts = [slice(None)] * len(shape(value))
    if node.op_type == "Split":
        axis = attribute(node, "axis", 0)
        start = sum(shape(it)[axis] for it in node.outputs[: value.index()])
        cuts[axis] = slice(start, start + shape(value)[axis])
        return tuple(cuts)
    given = [it.tolist() for it in map(constant, node.inputs[1:]) if it is not None]
    if len(given) != len(node.inputs) - 1:
        return None
    usual = [range(len(given[0])), [1] * len(given[0])]
    starts, ends, axes, steps = given + usual[len(given) - 2 :]
    for axis, *bounds in zip(axes, starts, ends, steps, strict=True):
        cuts[axis] = slice(*bounds)
    return tuple(cuts)
