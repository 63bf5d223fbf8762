"""What the training may change: each quantized layer's weights and bias, and each group's scale."""

import base64
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir
import torch
from torch import Tensor

from tfexport.artifact.quantization import LayerScales, TrainedWeights
from tfexport.calib.formats import FORMATS
from tfexport.calib.layers import Layer
from tfexport.calib.qat.network import Operands, compute
from tfexport.calib.qdq import weights_of
from tfexport.calib.region import Group
from tfexport.calib.scales import as_scale, halves
from tfexport.calib.simulator import Scales
from tfexport.graph.editing import shape

_LARGEST = FORMATS["int8"].largest


class _Quantize(torch.autograd.Function):
    """Gradients pass straight through the rounding. The scale's is that of learned step size quantization."""

    @staticmethod
    def forward(context: Any, x: Tensor, scale: Tensor) -> Tensor:
        steps = x / scale
        result = steps.round().clamp_(-_LARGEST - 1, _LARGEST)
        context.save_for_backward(steps, result)
        return result * scale

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, Tensor]:
        steps, result = context.saved_tensors
        passed = torch.ops.aten.hardtanh_backward(gradient, steps, -_LARGEST - 1.5, _LARGEST + 0.5)
        return passed, (gradient * result).addcmul_(passed, steps, value=-1).sum()


class _Weights:
    """Counted in steps, so that one learning rate suits every layer."""

    def __init__(self, layer: Layer, scales: LayerScales, device: torch.device) -> None:
        rounded, steps, change = weights_of(layer, scales, FORMATS["int8"])
        exact = layer.weight / steps[:, None, None].astype(np.float32)
        self._layer, self._steps = layer, torch.tensor(steps, dtype=torch.float32, device=device)
        self.values = torch.tensor(exact.clip(rounded - 0.49, rounded + 0.49), dtype=torch.float32, device=device)
        # A bias moves in units of the noise that rounding the input makes in its channel.
        noise = np.sqrt(np.square(layer.weight).sum(axis=(1, 2))) * scales.scale
        self._change, self._unit = (torch.tensor(it, dtype=torch.float32, device=device) for it in (change, noise))
        self.shift = torch.zeros_like(self._unit)

    @property
    def rounded(self) -> Tensor:
        return self.values.detach().round().clamp(-_LARGEST, _LARGEST)

    @property
    def bias_change(self) -> Tensor:
        return self._change + self.shift * self._unit

    def apply(self, node: ir.Node, x: Tensor | None, bias: Tensor | None) -> Tensor:
        weight = (self.values - self.values.detach() + self.rounded) * self._steps[:, None, None]
        if node.op_type == "MatMul":
            return compute(node, [x, weight[:, :, 0].T])[0] + self.bias_change
        bias = self.bias_change if bias is None else bias + self.bias_change
        return compute(node, [x, weight.reshape(shape(node.inputs[1])), bias])[0]

    def stored(self) -> TrainedWeights:
        return TrainedWeights(
            rounded=base64.b64encode(self.rounded.to(torch.int8).cpu().numpy().tobytes()).decode(),
            steps=halves(self._steps.cpu().numpy()),
            bias_change=halves(self.bias_change.detach().cpu().numpy()),
        )


class Student:
    def __init__(self, groups: Sequence[Group], scales: Scales, device: torch.device) -> None:
        self._scales = scales
        self._readers = {it.node.name: (it, group) for group in groups for it in group.readers if it.name in scales}
        self._growth = {group: torch.zeros((), device=device) for _, group in self._readers.values()}  # its logarithm
        layers = (it for it, _ in self._readers.values() if isinstance(it, Layer))
        self._weights = {it.name: _Weights(it, scales[it.name], device) for it in layers}
        self.parameters = {
            "weights": [it.values.requires_grad_() for it in self._weights.values()],
            "biases": [it.shift.requires_grad_() for it in self._weights.values()],
            "scales": [it.requires_grad_() for it in self._growth.values()],
        }

    def step(self, node: ir.Node, operands: Operands) -> Sequence[Tensor]:
        if node.name not in self._readers:
            return compute(node, operands)
        reader, group = self._readers[node.name]
        scale = self._scales[reader.name].scale * self._growth[group].exp()
        operands[reader.operand] = _Quantize.apply(operands[reader.operand], scale)
        if weights := self._weights.get(reader.name):
            return [weights.apply(node, operands[0], operands[2] if len(operands) > 2 else None)]
        return compute(node, operands)

    def scales(self) -> Scales:
        return {
            reader.name: LayerScales(
                signature=reader.signature,
                scale=as_scale(self._scales[reader.name].scale * float(self._growth[group].detach().exp())),
                trained=self._weights[reader.name].stored() if reader.name in self._weights else None,
            )
            for reader, group in self._readers.values()
        }
