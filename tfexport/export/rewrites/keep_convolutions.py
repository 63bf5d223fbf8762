"""A 1x1 convolution gets a dilation of 2, which for a single tap changes nothing.

TensorRT-RTX turns plain 1x1 convolutions on small maps into matrix products in another memory layout,
with a copy on each side and often a separate kernel for the activation. A dilated one it leaves alone.
"""

import onnx_ir as ir

from tfexport.export.rewrites.convolution import Convolution


def apply(model: ir.Model) -> int:
    chosen = [it.node for node in model.graph if (it := Convolution.of(node)) and it.pointwise]
    for node in chosen:
        node.attributes.add(ir.AttrInt64s("dilations", [2, 2]))
    return len(chosen)
