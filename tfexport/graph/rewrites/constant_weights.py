"""`MultiheadAttention` cuts its weights in three each time that it runs. Here that is done once."""

import onnx_ir as ir

from tfexport.graph.editing import Builder, constant, replace
from tfexport.graph.views import traced


def apply(model: ir.Model) -> int:
    count = 0
    for node in list(model.graph):
        if node.op_type in ("Split", "Transpose") and constant(node.inputs[0]) is not None:
            count += node.op_type == "Split"
            for value in node.outputs:
                origin, indices = traced(value)
                if (known := constant(origin)) is not None and not value.is_graph_output():
                    replace(value, Builder(node).constant(known.take(indices)))
    return count
