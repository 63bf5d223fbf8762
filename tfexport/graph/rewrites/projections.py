"""The projections of one tensor into attention heads become one matrix product, which is cut along its heads.

A position table that is added first goes into the bias. One kernel then gathers queries, keys and values.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from tfexport.graph.attention.matching import VIEWS, find_attentions
from tfexport.graph.editing import MODULE, Array, Builder, attribute, constant, inputs, producer, replace, scalar, shape
from tfexport.graph.naming import common_module, matches, module_of


class _Projection(NamedTuple):
    source: ir.Value
    orders: list[Sequence[int]]  # of the transposes of its tokens, between there and the product
    product: ir.Node
    weight: Array
    bias: Array  # a row for each token, if there is a table
    heads: ir.Value  # the result, as [..., heads, head size]


def apply(model: ir.Model, apart: Sequence[str] = ()) -> int:
    """The modules that match `apart` keep their own products."""
    groups: dict[tuple[ir.Value, int], dict[ir.Value, _Projection]] = defaultdict(dict)
    for match in find_attentions(model):
        for found in filter(None, map(_projection, (*inputs(match.scores), inputs(match.mix)[1]))):
            if not matches(module_of(found.product), apart):
                groups[found.source, shape(found.heads)[-1]][found.heads] = found
    merged = [list(it.values()) for it in groups.values() if len(it) > 1]
    for group in merged:
        _merge(group)
    return len(merged)


def _projection(operand: ir.Value) -> _Projection | None:
    heads = None
    while (node := producer(operand, *VIEWS, "Mul")) and (node.op_type != "Mul" or scalar(node.inputs[1])):
        heads, operand = operand if node.op_type == "Reshape" else None, inputs(node)[0]
    add = producer(operand, "Add")
    product = producer(add.inputs[0] if add else operand, "MatMul")
    if not heads or not product or len(operand.uses()) > 1 or len(product.outputs[0].uses()) > 1:
        return None
    weight, bias = constant(product.inputs[1]), constant(add.inputs[1]) if add else np.zeros(1)
    if weight is None or bias is None or weight.ndim != 2 or bias.ndim > 1 or weight.shape[1] % shape(heads)[-1]:
        return None
    source, orders = inputs(product)[0], list[Sequence[int]]()
    while (turn := producer(source, "Transpose")) and (order := attribute(turn, "perm"))[-1] == len(order) - 1:
        source, orders = inputs(turn)[0], [order, *orders]
    bias = np.broadcast_to(bias, weight.shape[1:]).astype(np.float64)
    if (placed := producer(source, "Add")) and (table := _table(placed)) is not None:
        source, bias = inputs(placed)[0], table.astype(np.float64) @ weight + bias
    return _Projection(source, orders, product, weight, bias, heads)


def _table(add: ir.Node) -> Array | None:
    """As [tokens, channels], if it is alike for all images. TensorRT-RTX fails on a bias that varies otherwise."""
    table, dims = constant(add.inputs[1]), shape(add.outputs[0])
    if table is None or shape(add.inputs[0]) != dims or table.shape[-2:] != dims[-2:] or dims[-2:-1] in ((), (1,)):
        return None
    each = table.reshape(-1, *dims[-2:])
    return each[0] if (each == each[0]).all() else None


def _merge(group: list[_Projection]) -> None:
    first, size = group[0], shape(group[0].heads)[-1]
    first.product.meta[MODULE] = common_module(it.product for it in group)
    build, rows = Builder(first.product), np.broadcast_shapes(*(it.bias.shape[:-1] for it in group))
    bias = np.hstack([np.broadcast_to(it.bias, (*rows, it.bias.shape[-1])) for it in group])
    product = build.matmul(first.source, build.constant(np.hstack([it.weight for it in group])))
    total = build.op("Add", [product, build.constant(bias, np.float32)])
    *tokens, width = shape(total)
    heads, stop = build.reshape(total, (*tokens, width // size, size)), 0
    for it in group:
        start, stop = stop, stop + it.weight.shape[1] // size
        own = build.slice(heads, len(tokens), start, stop)
        for order in it.orders:
            own = build.transpose(own, [*order, len(order)])
        replace(it.heads, build.reshape(own, shape(it.heads)))
