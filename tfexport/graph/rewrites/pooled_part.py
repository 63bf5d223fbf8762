"""A convolution over a pooling joined to another map, as in HGStem, reads each where it lies.

TensorRT's pooling cannot write into the joined tensor, so its result would be copied there.
"""

import math

import numpy as np
import onnx_ir as ir

from tfexport.graph.editing import Builder, inputs, producer, replace, shape
from tfexport.graph.rewrites.convolution import along_channels, channel_ranges, readers_of


def apply(model: ir.Model) -> int:
    return sum(_rewrite(node) for node in list(model.graph) if node.op_type == "Concat" and along_channels(node))


def _rewrite(concat: ir.Node) -> bool:
    parts, readers = inputs(concat), readers_of(concat.outputs[0])
    pooled = [it for it in parts if producer(it, "MaxPool")]
    if (len(parts), len(pooled), len(readers)) != (2, 1, 1):
        return False
    (convolution,) = readers
    if math.prod(shape(convolution.output)) >= math.prod(shape(pooled[0])):  # the sum would move more than the copy
        return False
    shares = zip(parts, channel_ranges(parts), (convolution.bias, np.zeros_like(convolution.bias)), strict=True)
    terms = [convolution.rebuilt(part, convolution.weight[:, channels], bias) for part, channels, bias in shares]
    replace(convolution.output, Builder(convolution.node).op("Add", terms))
    return True
