"""Deformable attention as one Gather from the values as they lie in memory, token by token.

As it is written, each layer copies all values into a map per head and level, for a GridSample to read a few.
"""

import math
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from tfexport.graph.editing import Array, Builder, attribute, constant, inputs, producer, replace, shape, sole_consumer
from tfexport.graph.views import RESHAPES, shortened, traced, unreshaped

_PLAIN = {"mode": "bilinear", "padding_mode": "zeros", "align_corners": 0}
_CORNERS = np.array([[0, 1, 0, 1], [0, 0, 1, 1]])  # x and y
_MOST_GATHERED = 2**28  # numbers, all of which a runtime that does not fuse holds at once


class _Table(NamedTuple):
    """The values, as rows of one head's channels."""

    values: ir.Value
    heads: int  # and so the rows from one token to the next
    first: Array  # the row of each map's first token, as [images * heads, levels]


def apply(model: ir.Model) -> int:
    return sum(_rewrite(node) for node in list(model.graph) if node.op_type == "ReduceSum")


def _rewrite(total: ir.Node) -> bool:
    product = producer(total.inputs[0], "Mul")
    axes = constant(total.inputs[1]) if len(total.inputs) > 1 else None
    if not product or len(shape(total.inputs[0])) != 4 or axes is None or (axes % 4).tolist() != [3]:
        return False
    (samples, weights), (maps, channels, queries, points) = inputs(product), shape(total.inputs[0])
    if (shape(samples), shape(weights)) != (shape(total.inputs[0]), (maps, 1, queries, points)):
        return False
    if 4 * math.prod(shape(samples)) > _MOST_GATHERED or not (samplers := _samplers(samples)):
        return False
    if not (table := _table([inputs(it)[0] for it in samplers])):
        return False

    build, lead = Builder(total), (maps // table.heads, queries, table.heads)

    def by_query(x: ir.Value, *rest: int) -> ir.Value:
        apart = build.reshape(x, (lead[0], table.heads, queries, math.prod(rest)))
        return shortened(build, build.reshape(build.transpose(apart, (0, 2, 1, 3)), (*lead, *rest)))

    grid = build.op("Concat", [it.inputs[1] for it in samplers], (maps, queries, points, 2), axis=2)
    rows, shares = _corners(build, by_query(grid, points, 2, 1), samplers, table)
    shares = build.reshape(build.op("Mul", [shares, by_query(weights, points, 1, 1)]), (*lead, 4 * points, 1))
    values = build.reshape(table.values, (math.prod(shape(table.values)) // channels, channels))
    read = build.op("Gather", [values, build.reshape(rows, (*lead, 4 * points))], (*lead, 4 * points, channels))
    terms = [build.op("Mul", [read, shares]), build.constant([3], np.int64)]
    mixed = build.op("ReduceSum", terms, (*lead, channels), keepdims=0)

    result = build.reshape(build.transpose(mixed, (0, 2, 3, 1)), shape(total.outputs[0]))
    replace(total.outputs[0], result)
    while view := sole_consumer(result, *RESHAPES, "Transpose"):
        result = view.outputs[0]
    if (direct := shortened(build, result)) is not result:
        replace(result, direct)
    return True


def _samplers(samples: ir.Value) -> list[ir.Node]:
    """Each level's GridSample, if `samples` has their points one after another."""
    joined = producer(unreshaped(samples), "Concat")
    parts, lead = inputs(joined) if joined else [samples], shape(samples)[:3]
    if joined and shape(parts[0])[: attribute(joined, "axis")] != lead:
        return []
    found = [
        node
        for node in (producer(unreshaped(it), "GridSample") for it in parts)
        if node
        and shape(node.outputs[0])[:3] == lead
        and min(shape(node.inputs[0])[2:]) > 1
        and all(attribute(node, name, usual) == usual for name, usual in _PLAIN.items())
    ]
    return found if len(found) == len(parts) else []


def _table(images: list[ir.Value]) -> _Table | None:
    origins, levels = zip(*map(traced, images), strict=True)
    maps, channels = levels[0].shape[:2]
    heads = int(levels[0][0, 0, 0, 1] - levels[0][0, 0, 0, 0]) // channels
    if len(set(origins)) > 1 or heads < 1 or maps % heads or math.prod(shape(origins[0])) % channels:
        return None
    first = np.stack([it[:, 0, 0, 0] for it in levels], axis=1) // channels
    for start, level in zip(first.T, levels, strict=True):
        rows = start[:, None, None] + heads * np.arange(level[0, 0].size)
        if not np.array_equal(level.reshape(maps, channels, -1), channels * rows + np.arange(channels)[:, None]):
            return None
    return _Table(origins[0], heads, first)


def _corners(build: Builder, grid: ir.Value, samplers: list[ir.Node], table: _Table) -> tuple[ir.Value, ir.Value]:
    """The rows of the four tokens around each point, and their shares in it.

    A point past the border takes the nearest four. Their shares fall to zero with distance, as padding would give.
    """

    def op(kind: str, x: ir.Value, known: Array | float) -> ir.Value:
        assert x.dtype
        return build.op(kind, [x, build.constant(known, x.dtype.numpy())])

    def axis(x: ir.Value, index: int) -> ir.Value:
        return build.slice(x, 4, index, index + 1)

    counts = [shape(it.outputs[0])[3] for it in samplers]
    sizes = np.repeat([shape(it.inputs[0])[:1:-1] for it in samplers], counts, axis=0)[..., None]
    place = op("Add", op("Mul", grid, sizes / 2), (sizes - 1) / 2)
    nearest = op("Min", op("Max", build.cast(place, ir.DataType.INT32), 0), sizes - 2)
    corners = op("Add", nearest, _CORNERS)
    distance = build.op("Abs", [build.op("Sub", [build.cast(corners, ir.DataType.FLOAT), place])])
    shares = build.op("Relu", [build.op("Sub", [build.constant(1, np.float32), distance])])

    token = build.op("Add", [op("Mul", axis(corners, 1), sizes[:, :1]), axis(corners, 0)])
    first = np.repeat(table.first, counts, axis=1).reshape(-1, 1, table.heads, len(sizes), 1, 1)
    return op("Add", op("Mul", token, table.heads), first), build.op("Mul", [axis(shares, 0), axis(shares, 1)])
