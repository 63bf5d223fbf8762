"""A Pad with zeros becomes the padding of the convolutions and poolings that read it."""

import numpy as np
import onnx_ir as ir

from tfexport.graph.editing import attribute, constant, inputs, producer, scalar, shape


def apply(model: ir.Model) -> int:
    return sum(_rewrite(node) for node in list(model.graph) if node.op_type == "Pad")


def _rewrite(pad: ir.Node) -> bool:
    (source, amounts, *fill), padded = inputs(pad), pad.outputs[0]
    known, zeros = constant(amounts), attribute(pad, "mode", "constant") == "constant"
    if known is None or known.size != 8 or not zeros or [scalar(it) for it in fill] not in ([], [0]):
        return False
    others, pads = (it.ravel() for it in np.hsplit(known.reshape(2, 4), 2))
    if others.any() or (pads < 0).any() or padded.is_graph_output():
        return False
    if not all(index == 0 and _takes(reader, source, pads.max()) for reader, index in padded.uses()):
        return False
    for reader in padded.consumers():
        reader.attributes.add(ir.AttrInt64s("pads", (pads + attribute(reader, "pads", 0)).tolist()))
        reader.replace_input_with(0, source)
    return True


def _takes(reader: ir.Node, source: ir.Value, most: int) -> bool:
    if attribute(reader, "auto_pad", "NOTSET") != "NOTSET" or len(shape(source)) != 4:
        return False
    if reader.op_type != "MaxPool":
        return reader.op_type == "Conv"
    # A pooling ignores its padding. Beside a number that is not negative, so is a zero ignored.
    steps = {*attribute(reader, "strides", ()), *attribute(reader, "dilations", ())}
    plain = steps <= {1} and not any(attribute(reader, "pads", ())) and len(reader.outputs) == 1
    return plain and most < min(attribute(reader, "kernel_shape")) and producer(source, "Relu") is not None
