"""Greedy NMS in plain operators of fixed shapes, which every TensorRT builds and a CUDA graph can hold.

A candidate stays if no better one that stays overlaps it. Applied to all at once, that rule settles one more
link of each chain of overlaps in every round, and its fixed point is the greedy result.
"""

from typing import Any

import numpy as np
import onnx_ir as ir

from tfexport.artifact.contract import Contract
from tfexport.core.options import MAX_CANDIDATES, NmsOptions
from tfexport.graph.editing import Builder, shape
from tfexport.graph.passes import STATIC_SHAPES, graph_pass
from tfexport.runtime.letterbox import in_graph

ROUNDS = 16  # crowded scenes settle in 4 to 11
_BOOL, _FLOAT, _HALF, _INT = ir.DataType.BOOL, ir.DataType.FLOAT, ir.DataType.FLOAT16, ir.DataType.INT32


@graph_pass("add_suppression", STATIC_SHAPES)
def add_suppression(model: ir.Model, contract: Contract) -> None:
    """Put `detections`, `count` and `overflow` before the graph's outputs. Geometry is FP32: areas overflow FP16."""
    nms, candidates = contract.nms, model.graph.outputs[0]
    last = candidates.producer()
    assert nms and last
    build, batch = _Builder(last), contract.batch
    scores = build.reshape(build.slice(candidates, 2, 4, 5), (batch, contract.anchors))
    best, anchors = build.top(scores, min(MAX_CANDIDATES, contract.anchors))
    rows, valid = build.take(candidates, anchors), build.number(build.test("Greater", best, nms.conf))
    excess = build.op("Sub", [build.total(build.number(build.test("Greater", scores, nms.conf))), build.total(valid)])
    kept = valid
    if not contract.head.nms_free:
        kept, unsettled = _settle(build, valid, _suppresses(build, rows, anchors, nms))
        excess = build.op("Add", [excess, unsettled])

    final, places = build.top(build.op("Mul", [best, kept]), min(nms.max_det, shape(best)[1]))
    used, found = build.number(build.test("Greater", final, 0)), build.take(rows, places)
    if contract.frame:
        found = _in_frame(build, found, contract)
    found = build.op("Mul", [found, build.reshape(used, (*shape(used), 1))])
    overflow = build.cast(build.test("Greater", excess, 0), _INT)
    added = [build.pad(found, 1, nms.max_det), build.cast(build.total(used), _INT), overflow]
    for index, (value, spec) in enumerate(zip(added, contract.outputs, strict=False)):
        value.name = spec.name
        model.graph.outputs.insert(index, value)


def _suppresses(build: "_Builder", rows: ir.Value, anchors: ir.Value, nms: NmsOptions) -> ir.Value:
    """[B, i, j] is 1 where i is the better box and too like j."""
    batch, count, _ = shape(rows)

    def both(column: ir.Value) -> list[ir.Value]:
        return [build.reshape(column, (batch, count, 1)), build.reshape(column, (batch, 1, count))]

    def shared(low: ir.Value, high: ir.Value) -> ir.Value:
        return build.op("Relu", [build.op("Sub", [build.op("Min", both(high)), build.op("Max", both(low))])])

    x1, y1, x2, y2, score, class_id = (build.slice(rows, 2, index, index + 1) for index in range(6))
    area = build.op("Mul", [build.op("Sub", [x2, x1]), build.op("Sub", [y2, y1])])
    common = build.op("Mul", [shared(x1, x2), shared(y1, y2)])
    union = build.op("Sub", [build.op("Add", both(area)), common])
    alike = build.test("Greater", common, build.op("Mul", [union, build.constant(nms.iou, np.float32)]))
    if not nms.agnostic:
        alike = build.op("And", [alike, build.test("Equal", *both(class_id))])
    # FP16 scores often tie, and TopK leaves ties in any order. As on the host, the earlier anchor wins.
    earlier = build.test("Less", *both(build.number(anchors)))
    wins_tie = build.op("And", [build.test("Equal", *both(score)), earlier])
    better = build.op("Or", [build.test("Greater", *both(score)), wins_tie])
    return build.cast(build.op("And", [alike, better]), _HALF)


def _settle(build: "_Builder", valid: ir.Value, suppresses: ir.Value) -> tuple[ir.Value, ir.Value]:
    """Which candidates stay, and how many of them the last round still changed.

    The rounds only count, to 1,024 at most, which FP16 does exactly. Turing has no FP32 matrix product.
    """
    flat = shape(valid)
    kept = before = start = build.cast(build.reshape(valid, (flat[0], 1, flat[1])), _HALF)
    for _ in range(ROUNDS):
        before, kept = kept, build.op("Relu", [build.op("Sub", [start, build.matmul(kept, suppresses)])])
    changed = build.number(build.op("Abs", [build.op("Sub", [kept, before])]))
    return build.reshape(build.number(kept), flat), build.total(build.reshape(changed, flat))


def _in_frame(build: "_Builder", rows: ir.Value, contract: Contract) -> ir.Value:
    """A client that sends whole frames gets boxes in their pixels."""
    transform = in_graph(contract)
    assert transform
    height, width = transform.size
    steps = {
        "Sub": [*transform.offset, 0, 0],
        "Div": [*transform.gain, 1, 1],
        "Min": [width, height, width, height, 1, len(contract.names)],
    }
    for op_type, operand in steps.items():
        rows = build.op(op_type, [rows, build.constant(operand, np.float32)])
    return build.op("Relu", [rows])


class _Builder(Builder):
    def test(self, op_type: str, a: ir.Value, b: Any) -> ir.Value:
        return self.op(op_type, [a, b if isinstance(b, ir.Value) else self.constant(b, np.float32)], dtype=_BOOL)

    def number(self, x: ir.Value) -> ir.Value:
        return self.cast(x, _FLOAT)

    def total(self, x: ir.Value) -> ir.Value:
        return self.op("ReduceSum", [x, self.constant([1], np.int64)], shape(x)[:1], keepdims=0)

    def top(self, x: ir.Value, count: int) -> tuple[ir.Value, ir.Value]:
        """The largest values of each row, best first, and their places."""
        result = shape(x)[0], count
        values = self.op("TopK", [x, self.constant([count], np.int64)], result)
        node = values.producer()
        assert node
        node.resize_outputs(2)
        places = node.outputs[1]
        places.shape, places.dtype = ir.Shape(result), ir.DataType.INT64
        return values, places

    def take(self, rows: ir.Value, places: ir.Value) -> ir.Value:
        result = *shape(places), shape(rows)[2]
        column = self.reshape(places, (*shape(places), 1))
        spread = self.op("Expand", [column, self.constant(result, np.int64)], result)
        return self.op("GatherElements", [rows, spread], result, axis=1)
