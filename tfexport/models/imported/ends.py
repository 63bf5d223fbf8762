"""Our layout's input and outputs, in place of those of Ultralytics' file."""

from typing import Any

import numpy as np
import onnx_ir as ir

from tfexport.artifact.contract import Contract
from tfexport.artifact.foreign import ForeignContract
from tfexport.graph.editing import (
    CHANNELS_FIRST,
    CHANNELS_LAST,
    Builder,
    constant,
    inputs,
    producer,
    replace,
    resized,
    scalar,
    shape,
    sole_consumer,
    tidy,
)
from tfexport.graph.rewrites.convolution import Convolution
from tfexport.models.imported.arranging import Arranger
from tfexport.runtime.letterbox import in_graph

_FLOAT = ir.DataType.FLOAT


def take_our_input(model: ir.Model, contract: Contract, fold: bool = True) -> None:
    """With `fold`, a first convolution takes BGR from 0 to 255. Zero padding is zero at either scale."""
    graph, planes, spec = model.graph, model.graph.inputs[0], contract.input
    if not contract.tensors.takes_pixels:
        planes.name = spec.name
        return
    planes.name, pixels = "planes", ir.val(spec.name, ir.DataType.UINT8, spec.shape)
    uses, first, build = list(planes.uses()), Convolution.of(sole_consumer(planes, "Conv")), Builder(graph[0])
    x = _fitted(build, build.transpose(build.cast(pixels, _FLOAT), CHANNELS_FIRST), contract)
    flips = contract.channels == 3
    if first and fold:
        replace(first.output, first.rebuilt(x, (first.weight[:, ::-1] if flips else first.weight) / np.float32(255)))
    else:
        x = build.op("Gather", [x, build.constant([2, 1, 0], np.int64)], shape(x), axis=1) if flips else x
        x = build.op("Div", [x, build.constant(255, np.float32)])
        for use in uses:
            use.node.replace_input_with(use.idx, x)
    graph.inputs[0] = pixels
    tidy(model)


def _fitted(build: Builder, x: ir.Value, contract: Contract) -> ir.Value:
    if (transform := in_graph(contract)) is None:
        return x
    (rows, columns), outer = transform.window, shape(x)[:2]
    inner = (*outer, rows.stop - rows.start, columns.stop - columns.start)
    if inner != shape(x):
        x = build.op("Resize", [x, None, None, build.constant(inner, np.int64)], inner, mode="linear")
    pads = [0, 0, rows.start, columns.start, 0, 0, contract.height - rows.stop, contract.width - columns.stop]
    operands = [x, build.constant(pads, np.int64), build.constant(contract.preprocessing.padding, np.float32)]
    return build.op("Pad", operands, (*outer, contract.height, contract.width)) if any(pads) else x


def give_our_outputs(model: ir.Model, theirs: ForeignContract, contract: Contract) -> None:
    graph = model.graph
    first, *prototypes = graph.outputs
    graph.append(end := ir.node("Identity", [first]))  # new nodes go before this one
    build = Builder(end)
    if contract.classifies:
        made = [first]
    else:
        made = [_candidates(build, Arranger(graph, build), first, theirs, contract)]
        if theirs.form == "objectness":
            order, axis = build.constant(theirs.in_our_order()), 2 if contract.tensors.all_scores else 1
            made = [build.op("Gather", [made[0], order], shape(made[0]), axis=axis)]
        made += [it if contract.tensors.all_scores else build.transpose(it, CHANNELS_LAST) for it in prototypes]
    graph.outputs.clear()
    graph.outputs.extend(made)
    for value in (first, *prototypes):
        value.name = f"{value.name}:theirs"
    for value, spec in zip(made, contract.predictions, strict=True):
        value.name = spec.name
    tidy(model)


def _candidates(
    build: Builder, arranger: Arranger, output: ir.Value, theirs: ForeignContract, contract: Contract
) -> ir.Value:
    axis = 1 if theirs.form == "planes" else 2
    width, classes = shape(output)[axis], len(contract.names)

    def columns(start: int, stop: int) -> ir.Value:
        part = arranger.part(output, axis, start, stop)
        return arranger.arranged(part, (0, 2, 1)) if axis == 1 else part

    start = 4 + (theirs.form == "objectness")
    stop = 6 if theirs.form == "rows" else start + classes
    boxes, scores, extra = columns(0, 4), columns(start, stop), [columns(stop, width)] if width > stop else []
    if theirs.form == "objectness":
        scores = build.op("Mul", [scores, columns(4, 5)])
    if contract.tensors.all_scores:
        boxes = boxes if theirs.centres else _mixed(build, boxes, [0.5, 0.5, -1, -1], [0.5, 0.5, 1, 1])
        return build.swap_last_axes(_joined(build, [boxes, scores, *extra]))
    if theirs.centres:
        boxes = _corners(build, boxes)
    if theirs.relative:
        boxes = build.op("Mul", [boxes, build.constant([contract.width, contract.height] * 2, np.float32)])
    return _joined(build, [boxes, *([scores] if theirs.form == "rows" else _best(build, scores)), *extra])


def _corners(build: Builder, boxes: ir.Value) -> ir.Value:
    """Ultralytics makes centres and sizes from corners, and then multiplies by the strides. That is undone."""
    scaled = producer(boxes, "Mul")
    joined = producer(scaled.inputs[0], "Concat") if scaled and constant(scaled.inputs[1]) is not None else None
    if scaled and joined and len(joined.inputs) == 2 and shape(scaled.inputs[1])[-1:] == (1,):
        half, size = producer(joined.inputs[0], "Div"), producer(joined.inputs[1], "Sub")
        total = producer(half.inputs[0], "Add") if half and scalar(half.inputs[1]) == 2 else None
        if total and size and set(total.inputs) == set(size.inputs):
            return build.op("Mul", [_joined(build, inputs(size)[::-1]), scaled.inputs[1]])
    return _mixed(build, boxes, 1, [-0.5, -0.5, 0.5, 0.5])


def _mixed(build: Builder, boxes: ir.Value, *weights: Any) -> ir.Value:
    """Each of four columns is a weighted sum of a box's first pair and its second."""
    pairs = (_joined(build, [build.slice(boxes, 2, it, it + 2)] * 2) for it in (0, 2))
    terms = [build.op("Mul", [pair, build.constant(it, np.float32)]) for pair, it in zip(pairs, weights, strict=True)]
    return build.op("Add", terms)


def _best(build: Builder, scores: ir.Value) -> list[ir.Value]:
    """A sigmoid keeps order, so only the best logit needs it."""
    sigmoid = producer(scores, "Sigmoid")
    logits, result = inputs(sigmoid)[0] if sigmoid else scores, resized(shape(scores), 2, 1)
    best = build.op("ReduceMax", [logits, build.constant([2], np.int64)], result)
    class_id = build.cast(build.op("ArgMax", [logits], result, ir.DataType.INT64, axis=2), _FLOAT)
    return [build.op("Sigmoid", [best]) if sigmoid else best, class_id]


def _joined(build: Builder, parts: list[ir.Value]) -> ir.Value:
    return build.op("Concat", parts, resized(shape(parts[0]), 2, sum(shape(it)[2] for it in parts)), axis=2)
