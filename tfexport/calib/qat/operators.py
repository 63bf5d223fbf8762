"""ONNX operators in PyTorch, so that gradients pass through a graph of any model family.

Each takes a node and its inputs. It returns None for a form that it does not know.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import onnx_ir as ir
import torch
from torch import Tensor
from torch.nn import functional as nn

from tfexport.graph.editing import attribute, constant, shape

Operator = Callable[..., Tensor | Sequence[Tensor] | None]


def _padding(node: ir.Node) -> list[int] | None:
    """If it is the same on both sides of a plain window."""
    pads = list(attribute(node, "pads", [0] * 4))
    plain = len(shape(node.inputs[0])) == 4 and attribute(node, "auto_pad", "NOTSET") == "NOTSET"
    return pads[:2] if plain and pads[:2] == pads[2:] else None


def _steps(node: ir.Node, name: str) -> list[int]:
    return list(attribute(node, name, [1, 1]))


def _conv(node: ir.Node, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor | None:
    if x.ndim != 4 or attribute(node, "auto_pad", "NOTSET") != "NOTSET":
        return None
    if (padding := _padding(node)) is None:
        top, left, bottom, right = attribute(node, "pads")
        x, padding = nn.pad(x, (left, right, top, bottom)), [0, 0]
    x = x.contiguous(memory_format=torch.channels_last)
    return nn.conv2d(
        x, weight, bias, _steps(node, "strides"), padding, _steps(node, "dilations"), attribute(node, "group", 1)
    )


def _conv_transpose(node: ir.Node, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor | None:
    if (padding := _padding(node)) is None or "output_shape" in node.attributes:
        return None
    extra, groups = list(attribute(node, "output_padding", [0, 0])), attribute(node, "group", 1)
    return nn.conv_transpose2d(
        x, weight, bias, _steps(node, "strides"), padding, extra, groups, _steps(node, "dilations")
    )


def _pool(node: ir.Node, x: Tensor) -> Tensor | None:
    kernel, padding = list(attribute(node, "kernel_shape")), _padding(node)
    if padding is None and node.op_type == "MaxPool" and len(pads := attribute(node, "pads", ())) == 4:
        x, padding = nn.pad(x, (pads[1], pads[3], pads[0], pads[2]), value=-torch.inf), [0, 0]
    if (
        padding is None
        or _steps(node, "dilations") != [1, 1]
        or any(2 * a > b for a, b in zip(padding, kernel, strict=True))
    ):
        return None
    window, ceil = (kernel, _steps(node, "strides"), padding), bool(attribute(node, "ceil_mode"))
    if node.op_type == "MaxPool":
        return nn.max_pool2d(x, *window, ceil_mode=ceil)
    return nn.avg_pool2d(x, *window, ceil, bool(attribute(node, "count_include_pad")))


def _resize(node: ir.Node, x: Tensor, *_: Tensor | None) -> Tensor | None:
    result, mode = shape(node.outputs[0]), attribute(node, "mode", "nearest")
    how = mode, attribute(node, "coordinate_transformation_mode", "half_pixel")
    if x.ndim != 4 or result[:2] != x.shape[:2]:
        return None
    if how == ("nearest", "asymmetric") and attribute(node, "nearest_mode") == "floor":
        return nn.interpolate(x, result[2:])
    if mode == "linear" and how[1] in ("half_pixel", "pytorch_half_pixel", "align_corners"):
        return nn.interpolate(x, result[2:], mode="bilinear", align_corners=how[1] == "align_corners")
    return None


def _numbers(node: ir.Node, index: int) -> list[int] | None:
    array = constant(node.inputs[index]) if index < len(node.inputs) else None
    return None if array is None else list(array.ravel().tolist())


def _slice(node: ir.Node, x: Tensor, *_: Tensor | None) -> Tensor | None:
    starts, ends, axes, steps = (_numbers(node, index) for index in range(1, 5))
    if starts is None or ends is None:
        return None
    for axis, *bounds in zip(axes or range(x.ndim), starts, ends, steps or [1] * len(starts), strict=False):
        kept = range(x.shape[axis])[slice(*bounds)]
        if kept.step == 1:
            x = x.narrow(axis, kept.start, len(kept))
        else:
            x = x.index_select(axis, torch.tensor(kept, dtype=torch.long, device=x.device))
    return x


def _pad(node: ir.Node, x: Tensor, _: Tensor, fill: Tensor | None = None, axes: Tensor | None = None) -> Tensor | None:
    if (pads := _numbers(node, 1)) is None or axes is not None or attribute(node, "mode", "constant") != "constant":
        return None
    sides = [pads[axis + end] for axis in reversed(range(x.ndim)) for end in (0, x.ndim)]
    return nn.pad(x, sides, value=0 if fill is None else float(fill))


def _split(node: ir.Node, x: Tensor, *_: Tensor) -> Sequence[Tensor]:
    axis = attribute(node, "axis", 0)
    return torch.split(x, [shape(it)[axis] for it in node.outputs], axis)


def _gather(node: ir.Node, x: Tensor, indices: Tensor) -> Tensor:
    axis = attribute(node, "axis", 0)
    return x.index_select(axis, indices.flatten() % x.shape[axis]).reshape(shape(node.outputs[0]))


def _gather_elements(node: ir.Node, x: Tensor, indices: Tensor) -> Tensor:
    axis = attribute(node, "axis", 0)
    return x.gather(axis, indices.long() % x.shape[axis])


def _gather_nd(node: ir.Node, x: Tensor, indices: Tensor) -> Tensor | None:
    return None if attribute(node, "batch_dims") else x[indices.unbind(-1)]


def _gemm(node: ir.Node, a: Tensor, b: Tensor, bias: Tensor | None = None) -> Tensor:
    product = (a.T if attribute(node, "transA") else a) @ (b.T if attribute(node, "transB") else b)
    result: Tensor = attribute(node, "alpha", 1) * product + attribute(node, "beta", 1) * (0 if bias is None else bias)
    return result


def _top_k(node: ir.Node, x: Tensor, _: Tensor) -> Sequence[Tensor]:
    axis = attribute(node, "axis", -1)
    return x.topk(shape(node.outputs[0])[axis], axis, bool(attribute(node, "largest", 1)))


def _grid_sample(node: ir.Node, x: Tensor, grid: Tensor) -> Tensor | None:
    if attribute(node, "mode", "bilinear") != "bilinear":
        return None
    border, corners = attribute(node, "padding_mode", "zeros"), bool(attribute(node, "align_corners"))
    return nn.grid_sample(x, grid, padding_mode=border, align_corners=corners)


def _layer_norm(node: ir.Node, x: Tensor, scale: Tensor, bias: Tensor | None = None) -> Tensor:
    normal = nn.layer_norm(x, x.shape[attribute(node, "axis", -1) :], eps=attribute(node, "epsilon", 1e-5)) * scale
    return normal if bias is None else normal + bias


def _reduction(function: Callable[..., Tensor]) -> Operator:
    def reduce(node: ir.Node, x: Tensor, *_: Tensor) -> Tensor:
        return function(x, _numbers(node, 1) or list(range(x.ndim))).reshape(shape(node.outputs[0]))

    return reduce


def _cast(node: ir.Node, x: Tensor) -> Tensor:
    return x.to(getattr(torch, ir.DataType(attribute(node, "to")).numpy().name))


def _plain(function: Callable[..., Any]) -> Operator:
    return lambda node, *operands: function(*operands)


_ALIKE = "Abs Add Cos Erf Exp Floor Greater Less Log MatMul Mul Neg Pow Reciprocal Relu Sigmoid Sin Sqrt Sub Tanh Where"

OPERATORS: dict[str, Operator] = {
    **{name: _plain(getattr(torch, name.lower())) for name in _ALIKE.split()},
    **dict.fromkeys(
        ["Flatten", "Identity", "Reshape", "Squeeze", "Unsqueeze"],
        lambda node, x, *_: x.reshape(shape(node.outputs[0])),
    ),
    "AveragePool": _pool,
    "Cast": _cast,
    "Clip": lambda node, x, low=None, high=None: x.clamp(low, high),
    "Concat": lambda node, *parts: torch.cat(parts, attribute(node, "axis")),
    "Conv": _conv,
    "ConvTranspose": _conv_transpose,
    "Div": lambda node, a, b: torch.div(a, b, rounding_mode=None if a.is_floating_point() else "trunc"),
    "Equal": _plain(torch.eq),
    "Expand": lambda node, x, _: x.expand(shape(node.outputs[0])),
    "Gather": _gather,
    "GatherElements": _gather_elements,
    "GatherND": _gather_nd,
    "Gemm": _gemm,
    "GlobalAveragePool": lambda node, x: x.mean(tuple(range(2, x.ndim)), keepdim=True),
    "GridSample": _grid_sample,
    "HardSigmoid": lambda node, x: (x * attribute(node, "alpha", 0.2) + attribute(node, "beta", 0.5)).clamp(0, 1),
    "HardSwish": _plain(nn.hardswish),
    "LayerNormalization": _layer_norm,
    "LeakyRelu": lambda node, x: nn.leaky_relu(x, attribute(node, "alpha", 0.01)),
    "Max": lambda node, *parts: functools.reduce(torch.maximum, parts),
    "MaxPool": _pool,
    "Min": lambda node, *parts: functools.reduce(torch.minimum, parts),
    "Mish": _plain(nn.mish),
    "Pad": _pad,
    "ReduceMax": _reduction(torch.amax),
    "ReduceMean": _reduction(torch.mean),
    "ReduceMin": _reduction(torch.amin),
    "ReduceSum": _reduction(torch.sum),
    "Resize": _resize,
    "Sign": _plain(torch.sign),
    "Slice": _slice,
    "Softmax": lambda node, x: x.softmax(attribute(node, "axis", -1)),
    "Softplus": _plain(nn.softplus),
    "Split": _split,
    "Tile": lambda node, x, repeats: x.repeat(repeats.tolist()),
    "TopK": _top_k,
    "Transpose": lambda node, x: x.permute(list(attribute(node, "perm"))),
}
