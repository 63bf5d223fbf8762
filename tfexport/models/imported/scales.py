"""The Q/DQ nodes of a file from quantization-aware training. Its scales are kept, so TensorRT must be able to."""

import onnx_ir as ir

from tfexport.core.errors import BadInput
from tfexport.graph.editing import constant, inputs

KEPT = "Its own INT8 scales are kept, and the rest computes in FP16."
_INTEGER_OPERATORS = ("ConvInteger", "DynamicQuantizeLinear", "MatMulInteger")
_REMEDY = "Pass the floating-point file, with --int8 and --calib."


def require_usable(model: ir.Model, name: str) -> None:
    for node in model.graph:
        if node.op_type in _INTEGER_OPERATORS or node.op_type.startswith("QLinear"):
            raise BadInput(f"{name} is quantized with {node.op_type}, which TensorRT does not read.", _REMEDY)
        if node.op_type == "DequantizeLinear":
            x, _, *zero = inputs(node)
            if x.dtype != ir.DataType.INT8 or any(it is None or it.any() for it in map(constant, zero)):
                raise BadInput(f"{name} is not quantized to INT8 with zero points of 0, as TensorRT needs.", _REMEDY)
