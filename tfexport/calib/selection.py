"""Which layers to quantize: most of the arithmetic, for the fewest added kernels and bytes.

In TensorRT-RTX's listing, an eight-bit layer is two kernels with an FP32 tensor between them, where an FP16 layer
is one. So is an FP16 layer whose result is quantized. Small layers are not worth that.
"""

import math
from collections.abc import Collection, Sequence

import onnx_ir as ir

from tfexport.calib.layers import Layer
from tfexport.export.decoding import LEARNED
from tfexport.export.graph import inputs, shape

WANTED_SHARE = 0.82
_KERNEL_BYTES = 2e6  # a launch takes about as long as moving this much


def select(candidates: Sequence[Layer], wanted: float = WANTED_SHARE) -> list[Layer]:
    """Greedily by arithmetic per cost, then without any layer that the share can spare."""
    makers = {source.value: _maker(source.value) for layer in candidates for source, _ in layer.parts}

    def cost(layers: Collection[Layer]) -> float:
        nodes, read = {it.node for it in layers}, {source.value for it in layers for source, _ in it.parts}
        split_off = (_KERNEL_BYTES + 3 * _size(value) for value in read if makers[value] not in nodes)
        return sum(_KERNEL_BYTES + 7 * _size(node.outputs[0]) for node in nodes) + sum(split_off)

    chosen: list[Layer] = []
    while len(chosen) < len(candidates) and share_of(chosen) < wanted:
        now = cost(chosen)
        rest = [layer for layer in candidates if layer not in chosen]
        chosen.append(min(rest, key=lambda layer: (cost([*chosen, layer]) - now) / layer.share))
    return [layer for layer in candidates if layer in chosen]


def share_of(layers: Collection[Layer]) -> float:
    return sum(layer.share for layer in layers)


def _maker(value: ir.Value) -> ir.Node | None:
    """The layer whose activation kernel writes `value`: the nearest one behind elementwise nodes."""
    nodes = [value.producer()]
    for node in nodes:
        if node and node.op_type in LEARNED:
            return node
        if node and node.op_type in ("Add", "Mul", "Sigmoid", "Relu"):
            nodes += [it.producer() for it in inputs(node)[::-1]]
    return None


def _size(value: ir.Value) -> int:
    return math.prod(shape(value))
