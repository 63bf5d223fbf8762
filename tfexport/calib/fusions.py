"""Which convolutions read and write eight bits.

Standard TensorRT fuses a convolution, its activation and the next QuantizeLinear into one kernel only if nothing reads
the float result, and only if a residual that is added to it is quantized too.
"""

import math
from collections.abc import Callable, Collection

import onnx_ir as ir

from tfexport.artifact.quantization import Coverage
from tfexport.calib.layers import is_silu, repeats
from tfexport.graph.editing import producer, shape, sole_consumer

Use = tuple[ir.Node, int]  # a node, and which of its inputs


def moves(node: ir.Node) -> bool:
    """Whether it only picks, joins or repeats numbers, so that a quantizer after it can move before it."""
    return repeats(node) or node.op_type in ("Concat", "MaxPool", "Slice", "Split")


def destinations(value: ir.Value, is_skip: Callable[[Use], bool], activations: Collection[str]) -> set[Use | None]:
    """Where a convolution's result ends, past all that can join its kernel. None stands for a graph's output.

    The skip of each residual that it passes is among them, since that must be quantized as well.
    """
    found: set[Use | None] = set()
    values = [value]
    for current in values:
        found.update([None] * current.is_graph_output())
        for node, index in current.uses():
            gated = node.op_type == "Sigmoid" and (mul := sole_consumer(node.outputs[0], "Mul")) and is_silu(mul)
            residual = node.op_type == "Add" and is_skip((node, 1 - index))
            found.update([(node, 1 - index)] * residual)
            if residual or moves(node) or is_silu(node) or node.op_type in activations:
                values += [it for it in node.outputs if it not in values]
            elif not gated:
                found.add((node, index))
    return found


def coverage(graph: ir.Graph) -> Coverage:
    """Of any graph with Q/DQ nodes. Of the activations, only SiLU and ReLU count."""

    def dequantized(use: Use) -> bool:
        return producer(use[0].inputs[use[1]], "DequantizeLinear") is not None

    def fused(node: ir.Node) -> bool:
        ends = destinations(node.outputs[0], dequantized, ["Relu"])
        quantized = all(it and (it[0].op_type == "QuantizeLinear" or dequantized(it)) for it in ends)
        return quantized and dequantized((node, 0)) and dequantized((node, 1))

    sizes = {node: math.prod(shape(node.outputs[0])) for node in graph if node.op_type == "Conv"}
    narrow = [size for node, size in sizes.items() if fused(node)]
    return Coverage(convolutions=len(sizes), fused=len(narrow), activations=sum(narrow) / max(sum(sizes.values()), 1))
