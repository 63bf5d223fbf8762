"""An ONNX graph that PyTorch runs, node by node."""

from collections.abc import Callable, Sequence

import numpy as np
import onnx_ir as ir
import torch
from onnx.reference import ReferenceEvaluator
from torch import Tensor

from tfexport.calib.layers import is_silu, last_layers
from tfexport.calib.qat.operators import OPERATORS
from tfexport.graph.editing import OPSET, attribute, constant, sole_consumer

Operands = list[Tensor | None]
Step = Callable[[ir.Node, Operands], Sequence[Tensor]]


def compute(node: ir.Node, operands: Operands) -> Sequence[Tensor]:
    """No gradient passes an operator that only ONNX's own reference can compute."""
    if is_silu(node):
        assert operands[0] is not None
        return [torch.nn.functional.silu(operands[0])]
    result = OPERATORS[node.op_type](node, *operands) if node.op_type in OPERATORS else None
    if result is not None:
        return [result] if isinstance(result, Tensor) else result
    given = {str(value.name): it for value, it in zip(node.inputs, operands, strict=True) if value and it is not None}
    arrays = {name: it.detach().cpu().numpy() for name, it in given.items()}
    results = ReferenceEvaluator(ir.to_proto(node), {"": OPSET}).run(None, arrays)
    return [torch.from_numpy(np.array(it)).to(next(iter(given.values())).device) for it in results]


class Network:
    def __init__(self, model: ir.Model, device: torch.device) -> None:
        graph = model.graph
        self._constants = {
            it: torch.from_numpy(np.array(constant(it))).to(device) for it in graph.initializers.values()
        }
        self._nodes = [node for node in graph if not _is_gate(node)]
        self._last_reader = {value: node for node in self._nodes for value in node.inputs}
        self._input, self._wanted = graph.inputs[0], [graph.outputs[0], *(it.outputs[0] for it in last_layers(graph))]

    def run(self, x: Tensor, picked: dict[ir.Node, Tensor], step: Step = compute) -> list[Tensor]:
        """The first output, then the last layers'. A top-k keeps to what is in `picked`, or leaves its choice there."""
        values = {**self._constants, self._input: x}
        for node in self._nodes:
            operands = [values.get(it) if it else None for it in node.inputs]
            if node in picked and (scores := operands[0]) is not None:
                results: Sequence[Tensor] = scores.gather(attribute(node, "axis", -1), picked[node]), picked[node]
            else:
                results = step(node, operands)
            if node.op_type == "TopK":
                picked[node] = results[1]
            values.update(zip(node.outputs, results, strict=False))
            for value in node.inputs:
                if value and self._last_reader[value] is node and value not in self._wanted:
                    values.pop(value, None)
        return [values[it] for it in self._wanted]


def _is_gate(node: ir.Node) -> bool:
    """SiLU's Sigmoid, which its Mul computes as well."""
    return node.op_type == "Sigmoid" and (mul := sole_consumer(node.outputs[0], "Mul")) is not None and is_silu(mul)
