"""Writing a matched attention in the form that TensorRT fuses."""

import math
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from tfexport.core.errors import BadInput
from tfexport.graph.attention.matching import VIEWS, Match, Step, find_attentions, swaps_last_axes
from tfexport.graph.editing import (
    Builder,
    Shape,
    attribute,
    constant,
    inputs,
    producer,
    replace,
    resized,
    shape,
    sole_consumer,
)
from tfexport.graph.naming import module_of
from tfexport.graph.passes import FP32, STATIC_SHAPES, graph_pass

_SMALLEST_HEAD = 16
_HEAD_MULTIPLE = 8
MAX_TOKENS = 2**15  # P4 of a whole 4K frame
MAX_SCORES = 2**34  # in one batch
_IN_ONE_PIECE = 2**28  # scores
_PIECE = 2**27  # enough queries to fill a large GPU
_ARITHMETIC = {"Add": np.add, "Sub": np.subtract, "Mul": np.multiply, "Div": np.divide}


@dataclass
class _Scores:
    """They equal `scale * query @ key + bias`, as they are followed from the first product to the second."""

    build: Builder
    query: ir.Value
    key: ir.Value
    scale: float = 1
    bias: ir.Value | None = None

    def follow(self, step: Step) -> None:
        node, kind = step.node, step.node.op_type
        if kind == "Transpose":
            self.transpose(list(attribute(node, "perm")))
        elif kind in VIEWS:
            self.regroup(shape(node.outputs[0])[:-2])
        elif kind == "Where":
            shown = np.asarray(constant(node.inputs[0])) == (step.scores == 1)
            self._add("Add", self.build.constant(np.where(shown, 0, -np.inf), np.float32))
        elif kind in ("Add", "Sub"):
            self._add(kind, inputs(node)[1 - step.scores])
        elif kind in ("Mul", "Div"):
            self._multiply(kind, inputs(node)[1 - step.scores])

    @property
    def batch(self) -> Shape:
        return np.broadcast_shapes(shape(self.query)[:-2], shape(self.key)[:-2])

    def transpose(self, order: list[int]) -> None:
        self.query, self.key = (_moved(self.build, it, order) for it in (self.query, self.key))
        self.bias = self.bias and _moved(self.build, self.bias, order)
        if order[-1] < order[-2]:
            self.query, self.key = self.key, self.query

    def regroup(self, batch: Shape) -> None:
        before = self.batch
        self.query, self.key = (_regrouped(self.build, it, before, batch) for it in (self.query, self.key))
        self.bias = self.bias and _regrouped(self.build, self.bias, before, batch)

    def _add(self, kind: str, term: ir.Value) -> None:
        if (known := constant(term)) is not None and not known.any():  # a mask that hides nothing
            return
        start = self.bias or (None if kind == "Add" else self.build.constant(0, np.float32))
        self.bias = _computed(self.build, kind, start, term) if start else term

    def _multiply(self, kind: str, factor: ir.Value) -> None:
        self.bias = self.bias and _computed(self.build, kind, self.bias, factor)
        if (known := constant(factor)) is not None and known.size == 1:
            self.scale *= known.item() ** (1 if kind == "Mul" else -1)
        else:
            self.query = self.build.op(kind, [self.query, factor])


@graph_pass("make_fusable", STATIC_SHAPES, FP32)
def make_fusable(model: ir.Model) -> None:
    for match in find_attentions(model):
        _require_within_limit(match)
        build = Builder(match.softmax)
        (query, key), value = inputs(match.scores), inputs(match.mix)[1]
        scores = _Scores(build, query, key)
        for step in match.steps:
            scores.follow(step)
        if match.transposed:
            rank = len(scores.batch) + 2
            scores.transpose([*range(rank - 2), rank - 1, rank - 2])
            value = build.swap_last_axes(inputs(match.mix)[0])
        batch, width = shape(match.mix.outputs[0])[:-2], shape(value)[-1]
        if len(batch) != 2 and batch == scores.batch:  # the kernel knows images and heads
            scores.regroup(merged := (math.prod(batch[:-1]), math.prod(batch[-1:])))
            value = _regrouped(build, value, batch, merged)
        result = build.slice(_attend(scores, value), -1, 0, width)
        result, old = build.swap_last_axes(result) if match.transposed else result, match.mix.outputs[0]
        if (turn := sole_consumer(old, "Transpose")) and swaps_last_axes(turn) and shape(result) != shape(old):
            result, old = build.swap_last_axes(result), turn.outputs[0]  # the view comes last here too
        replace(old, build.reshape(result, shape(old)))


def _attend(scores: _Scores, value: ir.Value) -> ir.Value:
    """A long attention takes its queries in pieces: a runtime that does not fuse it holds all of a piece's scores."""
    build, query, bias = scores.build, scores.query, scores.bias
    # Zeros add nothing to a dot product, so padding changes no result.
    size = -(-max(shape(query)[-1], shape(value)[-1], _SMALLEST_HEAD) // _HEAD_MULTIPLE) * _HEAD_MULTIPLE
    if scores.scale != 1:  # before the product, which then stays further from FP16's limit
        query = build.op("Mul", [query, build.constant(scores.scale, np.float32)])
    query, key, value = build.pad(query, -1, size), build.pad(scores.key, -2, size), build.pad(value, -1, size)
    tokens = shape(query)[-2]
    count = math.prod(scores.batch) * tokens * shape(key)[-1]
    step = tokens if count <= _IN_ONE_PIECE else math.ceil(tokens / math.ceil(count / _PIECE))
    pieces = []
    for start in range(0, tokens, step):
        rows = -2, start, min(start + step, tokens)
        logits = build.matmul(build.slice(query, *rows), key)
        if bias:
            logits = build.op("Add", [logits, build.slice(bias, *rows) if shape(bias)[-2:-1] == (tokens,) else bias])
        pieces.append(build.matmul(build.op("Softmax", [logits], axis=-1), value))
    if len(pieces) == 1:
        return pieces[0]
    return build.op("Concat", pieces, resized(shape(pieces[0]), -2, tokens), axis=-2)


def _computed(build: Builder, kind: str, left: ir.Value, right: ir.Value) -> ir.Value:
    """A table and a mask become one constant, in which infinity stays infinity."""
    if (a := constant(left)) is None or (b := constant(right)) is None:
        return build.op(kind, [left, right])
    return build.constant(_ARITHMETIC[kind](a, b), np.float32)


def _moved(build: Builder, x: ir.Value, order: list[int]) -> ir.Value:
    dims = (1,) * (len(order) - len(shape(x))) + shape(x)
    if (known := constant(x)) is not None:
        return build.constant(known.reshape(dims).transpose(order))
    return build.transpose(x if dims == shape(x) else build.reshape(x, dims), order)


def _regrouped(build: Builder, x: ir.Value, before: Shape, after: Shape) -> ir.Value:
    """Matrices that broadcast to the batch `before`, for a view of that batch as `after`."""
    own, matrix = shape(x)[:-2], (1, 1, *shape(x))[-2:]
    kept = own[next((index for index, size in enumerate(own) if size > 1), len(own)) :]
    if own != before and (not kept or kept == before[-len(kept) :] == after[-len(kept) :]):
        before = after = kept  # it broadcasts to the view just as well
    if (known := constant(x)) is not None:
        return build.constant(np.broadcast_to(known.reshape(kept + matrix), before + matrix).reshape(after + matrix))
    if math.prod(own) != math.prod(before):
        x = build.op("Expand", [x, build.constant(before + matrix, np.int64)], before + matrix)
    turn = producer(x, "Transpose")
    if turn and swaps_last_axes(turn) and shape(x) != after + matrix:  # TensorRT does not fuse a view of a transpose
        return build.swap_last_axes(build.reshape(build.swap_last_axes(x), after + matrix[::-1]))
    return build.reshape(x, after + matrix)


def _require_within_limit(match: Match) -> None:
    dims = shape(match.softmax.outputs[0])
    tokens, count = max(dims[-2:]), math.prod(dims)
    if tokens > MAX_TOKENS or count > MAX_SCORES:
        raise BadInput(
            f"{module_of(match.softmax)} attends over {tokens:,} tokens, with {count:,} scores in a batch. "
            f"The limits are {MAX_TOKENS:,} tokens and 2**34 scores.",
            "Use a smaller --imgsz or --batch, or keep attention to the coarsest level (-tf-p5).",
        )
