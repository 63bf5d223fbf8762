"""FP16 in the graph itself, as strongly typed TensorRT requires, with FP32 where FP16 would do harm."""

from collections.abc import Mapping

import numpy as np
import onnx_ir as ir

from tfexport.graph.coordinates import coordinate_nodes
from tfexport.graph.decoding import LEARNED, decoding_nodes
from tfexport.graph.editing import Builder, constant, inputs, producer, shape
from tfexport.graph.passes import FP32, STATIC_SHAPES, graph_pass
from tfexport.graph.ranges import FP16_MAX, constant_peak
from tfexport.graph.simulation.rounding import SELECTING

HALF, FULL = ir.DataType.FLOAT16, ir.DataType.FLOAT
SAFE_PEAK = FP16_MAX / 8  # other images reach higher than those that were measured
_SMALLEST_NORMAL = float(np.finfo(np.float16).smallest_normal)
_MOVING = SELECTING - {"ReduceMax"}  # a maximum is compared with its inputs, so both come from one FP32 tensor
_SQUARING = frozenset(["InstanceNormalization", "LayerNormalization", "ReduceL2", "ReduceSumSquare"])
# An attribute fixes their type, or this opset gives them no FP16 form.
_ONLY_FULL = frozenset(
    [
        "ConstantOfShape",
        "EyeLike",
        "IsInf",
        "RandomNormal",
        "RandomNormalLike",
        "RandomUniform",
        "RandomUniformLike",
        "Range",
    ]
)
_ALWAYS_FULL_INPUTS = {"Resize": (1, 2)}  # by ONNX's definition


def out_of_range(model: ir.Model, peaks: Mapping[ir.Value, float]) -> list[ir.Node]:
    """The nodes that read or write numbers which FP16 cannot safely hold."""
    unsafe = {value for value, peak in peaks.items() if peak > SAFE_PEAK}
    for value in model.graph.initializers.values():
        peak = constant_peak(value)
        if peak > FP16_MAX:
            unsafe.add(value)
        elif 0 < peak < _SMALLEST_NORMAL and not _is_bias(value):  # an epsilon, or a layer of tiny weights
            unsafe.update([value, *(output for node in value.consumers() for output in node.outputs)])
    return [node for node in model.graph if not unsafe.isdisjoint([*inputs(node), *node.outputs])]


@graph_pass("to_fp16", STATIC_SHAPES, FP32)
def to_fp16(model: ir.Model, keep_fp32: list[ir.Node]) -> None:
    decoding = decoding_nodes(model.graph)  # FP16 resolves only half a pixel past 512
    kept = {*keep_fp32, *coordinate_nodes(model.graph)}
    converted: dict[tuple[ir.Value, ir.DataType], ir.Value] = {}
    for node in list(model.graph):
        operands = {
            index: value
            for index, value in enumerate(node.inputs)
            if value and value.dtype in (HALF, FULL) and index not in _ALWAYS_FULL_INPUTS.get(node.op_type, ())
        }
        exact = node.op_type in _MOVING and all(it.dtype == HALF for it in operands.values())
        rounds_badly = node in kept or node.op_type in _SQUARING or (node in decoding and not exact)
        dtype = FULL if rounds_badly or node.op_type in _ONLY_FULL or node.outputs[0].is_graph_output() else HALF
        for index, value in operands.items():
            if value.dtype != dtype:
                if (value, dtype) not in converted:
                    converted[value, dtype] = _convert(Builder(node), value, dtype)
                node.replace_input_with(index, converted[value, dtype])
        for output in node.outputs:
            if output.dtype == FULL:
                output.type = ir.TensorType(dtype)
                if node.op_type == "Cast":
                    node.attributes.add(ir.AttrInt64("to", dtype))


def _convert(build: Builder, value: ir.Value, dtype: ir.DataType) -> ir.Value:
    array = constant(value)
    return build.cast(value, dtype) if array is None else build.constant(array, dtype.numpy())


def _is_bias(value: ir.Value) -> bool:
    """It may be next to nothing, as the keys' bias is in attention, and nothing is lost if it becomes zero."""
    return all(
        (node.op_type in (*LEARNED, "LayerNormalization") and index == 2)
        or (node.op_type == "Add" and producer(node.inputs[1 - index], "MatMul") and max(shape(value), default=1) > 1)
        for node, index in value.uses()
    )
