"""A fixed mask of tokens, as RT-DETR has for the border, comes after the matrix product that reads them.

There it joins the next kernel, and no masked copy of all tokens is made.
"""

import onnx_ir as ir

from tfexport.graph.editing import Builder, constant, inputs, replace, shape, sole_consumer


def apply(model: ir.Model) -> int:
    return sum(_rewrite(node) for node in list(model.graph) if node.op_type == "Mul")


def _rewrite(masking: ir.Node) -> bool:
    product = sole_consumer(masking.outputs[0], "MatMul")
    tokens, mask = sorted(inputs(masking), key=lambda it: constant(it) is not None)
    if not product or constant(product.inputs[1]) is None or len(shape(product.inputs[1])) != 2:
        return False
    if (known := constant(mask)) is None or known.shape[-1:] != (1,) or not ((known == 0) | (known == 1)).all():
        return False
    build = Builder(product)
    replace(product.outputs[0], build.op("Mul", [build.matmul(tokens, inputs(product)[1]), mask]))
    return True
