"""The end of a head's graph with its axes in another order, so that no large tensor has to be transposed.

Ultralytics decodes with the anchors last. TensorRT keeps feature maps with their channels last.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from tfexport.graph.decoding import decoding_nodes
from tfexport.graph.editing import CHANNELS_LAST, Builder, attribute, constant, inputs, producer, resized, shape

Order = tuple[int, ...]

_ELEMENTWISE = ("Add", "Cos", "Div", "Exp", "Mul", "Neg", "Pow", "Relu", "Sigmoid", "Sin", "Sub", "Tanh")


class Arranger:
    def __init__(self, graph: ir.Graph, build: Builder) -> None:
        self._build, self._body = build, set(graph) - decoding_nodes(graph)
        self._made: dict[tuple[ir.Value, Order], ir.Value] = {}

    def part(self, x: ir.Value, axis: int, start: int, stop: int) -> ir.Value:
        """A slice, taken from whatever was joined to make `x`."""
        node, build = x.producer(), self._build
        if (start, stop) == (0, shape(x)[axis]):
            return x
        result = resized(shape(x), axis, stop - start)
        if node is None or node in self._body:
            node = producer(x, "Concat")
        if node and node.op_type == "Concat":
            along, pieces, offset = attribute(node, "axis") % len(result), [], 0
            for piece in inputs(node):
                low, high = max(start - offset, 0), min(stop - offset, shape(piece)[axis])
                pieces += [self.part(piece, axis, low, high)] if low < high else []
                offset += shape(piece)[axis] * (along == axis)
            return pieces[0] if len(pieces) == 1 else build.like(node, pieces, result)
        if node and node.op_type == "Reshape" and shape(node.inputs[0])[: axis + 1] == shape(x)[: axis + 1]:
            return build.reshape(self.part(inputs(node)[0], axis, start, stop), result)
        return build.slice(x, axis, start, stop)

    def arranged(self, x: ir.Value, order: Order) -> ir.Value:
        """`x`, transposed by `order`."""
        if (x, order) not in self._made:
            node = x.producer()
            moved = None if node is None or node in self._body else self._through(node, x, order)
            self._made[x, order] = moved or self._transposed(x, order)
        return self._made[x, order]

    def _transposed(self, x: ir.Value, order: Order) -> ir.Value:
        dims = (1,) * (len(order) - len(shape(x))) + shape(x)
        if (array := constant(x)) is not None:
            return self._build.constant(array.reshape(dims).transpose(order)) if array.ndim else x
        return self._build.transpose(self._build.reshape(x, dims), order)

    def _through(self, node: ir.Node, x: ir.Value, order: Order) -> ir.Value | None:
        build, source, result = self._build, inputs(node)[0], tuple(shape(x)[it] for it in order)
        if node.op_type in _ELEMENTWISE or node.op_type in ("Concat", "Softmax"):
            if any(len(shape(it)) != len(order) and constant(it) is None for it in inputs(node)):
                return None
            along: dict[str, Any] = {}
            if node.op_type not in _ELEMENTWISE:
                along["axis"] = order.index(attribute(node, "axis", -1) % len(order))
            return build.op(node.op_type, [self.arranged(it, order) for it in inputs(node)], result, **along)
        if node.op_type == "Transpose":
            return self.arranged(source, tuple(attribute(node, "perm")[it] for it in order))
        if span := _span(node, x):
            axis, start, stop = span
            taken = self.part(source, axis, start, stop)
            if (cut := producer(taken, "Slice")) and inputs(cut)[0] is source:
                return build.slice(self.arranged(source, order), order.index(axis), start, stop)
            return self.arranged(taken, order)
        if node.op_type == "Conv" and (bins := constant(node.inputs[1])) is not None and len(inputs(node)) == 2:
            if bins.shape[2:] != (1, 1) or order != (0, 3, 1, 2):  # only a sum over a Softmax's bins is decoding
                return None
            weighted = build.op("Mul", [self.arranged(source, (0, 3, 2, 1)), build.constant(bins.ravel())])
            total = build.op("ReduceSum", [weighted, build.constant([3], np.int64)], shape(weighted)[:3], keepdims=0)
            return build.reshape(total, result)
        return self._view(source, x, order) if node.op_type == "Reshape" else None

    def _view(self, source: ir.Value, x: ir.Value, order: Order) -> ir.Value | None:
        before, after = shape(source), shape(x)
        rank, by_anchor = len(after), (after[0], after[-1], *after[1:-1])
        if order[:2] != (0, rank - 1) or before[0] != after[0]:
            return None
        if (len(before), rank) == (4, 3) and before[1] == after[1]:  # a level's map
            return self._build.reshape(self.arranged(source, CHANNELS_LAST), by_anchor)
        if before[-1] != after[-1]:
            return None
        moved = self._build.reshape(self.arranged(source, _last_to_second(len(before))), by_anchor)
        return self._build.transpose(moved, [_last_to_second(rank).index(it) for it in order])


def _last_to_second(rank: int) -> Order:
    return 0, rank - 1, *range(1, rank - 1)


def _span(node: ir.Node, x: ir.Value) -> Sequence[int] | None:
    """The axis, start and stop, if `x` is a plain slice."""
    whole = shape(node.inputs[0])
    if node.op_type == "Split":
        axis = attribute(node, "axis", 0) % len(whole)
        start = sum(shape(it)[axis] for it in node.outputs[: node.outputs.index(x)])
    elif node.op_type == "Slice":
        bounds = [constant(it) for it in node.inputs[1:]]
        if len(bounds) < 3 or any(it is None or it.size != 1 for it in bounds):
            return None
        start, _, axis, *step = (int(np.asarray(it).item()) for it in bounds)
        if step not in ([], [1]):
            return None
        axis %= len(whole)
        start = slice(start, None).indices(whole[axis])[0]
    else:
        return None
    return axis, start, start + shape(x)[axis]
