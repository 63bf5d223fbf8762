"""What the training may change: each quantized layer's weights and bias, and each group's scale."""

import base64
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import onnx_ir as ir
import torch
from torch import Tensor

from tfexport.artifact.quantization import LayerScales, TrainedWeights
from tfexport.calib.formats import FORMATS
from tfexport.calib.layers import Layer, Reader
from tfexport.calib.qat.network import Operands, compute
from tfexport.calib.region import Group
from tfexport.calib.scales import as_scale, halves
from tfexport.calib.simulator import Scales
from tfexport.graph.editing import Array, shape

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
    """They learn as floats. A gradient through their rounding would move nothing for long, and then too much."""

    def __init__(self, layer: Layer, scales: LayerScales, device: torch.device) -> None:
        weight = layer.weight
        self._tensor = partial(torch.tensor, dtype=torch.float32, device=device)
        self._rounded: tuple[Array, Array] | None = None
        # Both change in units of about the noise that rounding makes, so that one learning rate suits every layer.
        weight_unit = np.abs(weight).max(axis=(1, 2), keepdims=True) / _LARGEST / np.sqrt(weight[0].size)
        bias_unit = np.sqrt(np.square(weight).sum(axis=(1, 2))) * scales.scale
        self._weight, self._weight_unit, self._bias_unit = map(self._tensor, (weight, weight_unit, bias_unit))
        self._mean = self._tensor((np.array(scales.mean) + scales.drift)[layer.reads])
        self._output_mean = self._tensor((weight.sum(axis=2) * np.array(scales.mean)[layer.reads]).sum(axis=1))
        self.change, self.shift = torch.zeros_like(self._weight), torch.zeros_like(self._bias_unit)

    @property
    def weight(self) -> Tensor:
        return self._weight if self._rounded else self._weight + self.change * self._weight_unit

    def bias_change(self, weight: Tensor) -> Tensor:
        """It keeps the output's mean, whatever the weights become, so that they do not all chase that."""
        return self._output_mean - (weight.sum(dim=2) * self._mean).sum(dim=1) + self.shift * self._bias_unit

    def round(self) -> tuple[Array, Array]:
        if self._rounded is None:
            self._rounded = rounded, steps = FORMATS["int8"].quantize_rows(self.weight.detach().cpu().numpy())
            self._weight = self._tensor(rounded * steps[:, None, None].astype(np.float32))
        return self._rounded

    def apply(self, node: ir.Node, x: Tensor | None, bias: Tensor | None) -> Tensor:
        change = self.bias_change(weight := self.weight)
        if node.op_type == "MatMul":
            return compute(node, [x, weight[:, :, 0].T])[0] + change
        return compute(node, [x, weight.reshape(shape(node.inputs[1])), change if bias is None else bias + change])[0]

    def stored(self) -> TrainedWeights:
        rounded, steps = self.round()
        change = self.bias_change(self.weight).detach().cpu().numpy()
        return TrainedWeights(
            rounded=base64.b64encode(rounded.tobytes()).decode(), steps=halves(steps), bias_change=halves(change)
        )


class Student:
    def __init__(self, groups: Sequence[Group], scales: Scales, device: torch.device) -> None:
        self._scales = scales
        self._readers = {it.node.name: (it, group) for group in groups for it in group.readers if it.name in scales}
        self._growth: dict[Group, Tensor] = {}  # the logarithm of each scale's
        self._weights: dict[str, _Weights] = {}
        self.parameters: dict[str, dict[str, Tensor]] = {}  # for each reader, from the image onwards
        for node in groups[0].readers[0].node.graph or ():
            if node.name in self._readers:
                self._add(*self._readers[node.name], device)

    def _add(self, reader: Reader, group: Group, device: torch.device) -> None:
        own = self.parameters[reader.name] = {}
        if group not in self._growth:
            own["scales"] = self._growth[group] = torch.zeros((), device=device)
        if isinstance(reader, Layer):
            weights = self._weights[reader.name] = _Weights(reader, self._scales[reader.name], device)
            own.update(weights=weights.change, biases=weights.shift)
        for parameter in own.values():
            parameter.requires_grad_()

    def step(self, node: ir.Node, operands: Operands) -> Sequence[Tensor]:
        if node.name not in self._readers:
            return compute(node, operands)
        reader, group = self._readers[node.name]
        scale = self._scales[reader.name].scale * self._growth[group].exp()
        operands[reader.operand] = _Quantize.apply(operands[reader.operand], scale)
        if weights := self._weights.get(reader.name):
            return [weights.apply(node, operands[0], operands[2] if len(operands) > 2 else None)]
        return compute(node, operands)

    def settle(self, name: str) -> None:
        """The reader's weights are rounded, and it learns no more."""
        if name in self._weights:
            self._weights[name].round()
        for parameter in self.parameters[name].values():
            parameter.requires_grad_(False)

    def scales(self) -> Scales:
        return {
            reader.name: LayerScales(
                signature=reader.signature,
                scale=as_scale(self._scales[reader.name].scale * float(self._growth[group].detach().exp())),
                trained=self._weights[reader.name].stored() if reader.name in self._weights else None,
            )
            for reader, group in self._readers.values()
        }
