"""The nodes of a graph that can read eight bits, and the tensors that they read."""

from collections import Counter
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import onnx_ir as ir

from tfexport.graph.arithmetic import multiply_adds, node_multiply_adds
from tfexport.graph.decoding import decoding_nodes
from tfexport.graph.editing import Array, attribute, constant, inputs, producer, shape, sole_consumer
from tfexport.graph.naming import module_of
from tfexport.graph.rewrites.convolution import along_channels

ACTIVATIONS = ("Relu", "LeakyRelu", "HardSwish", "Mish", "Clip")  # besides SiLU, which is two nodes
# The weights' output and input axes. TensorRT-RTX runs a quantized ConvTranspose in float, so that is left alone.
_WEIGHT_AXES = {"Conv": (0, 1), "MatMul": (1, 0)}
_POOLS = ("MaxPool", "AveragePool")


@dataclass(frozen=True)
class Activation:
    """A tensor that is quantized where it is made, once for all of its readers."""

    value: ir.Value
    axis: int  # of its channels

    @property
    def channels(self) -> int:
        return shape(self.value)[self.axis]


@dataclass(frozen=True, eq=False)
class Reader:
    """A node with an input to quantize. One with no weights is a pool, or the Add of a residual."""

    name: str
    node: ir.Node
    operand: int

    @property
    def input(self) -> ir.Value:
        return inputs(self.node)[self.operand]

    @property
    def axis(self) -> int:
        return -1 if self.node.op_type == "MatMul" else 1

    @property
    def signature(self) -> str:
        return self.node.op_type

    @cached_property
    def parts(self) -> list[tuple[Activation, slice]]:
        """Each source, with its place among the input's channels."""
        sources = [Activation(value, self.axis) for value in _origins(self.input, self.axis)]
        ends = np.cumsum([source.channels for source in sources]).tolist()
        return [(source, slice(end - source.channels, end)) for source, end in zip(sources, ends, strict=True)]


@dataclass(frozen=True, eq=False)
class Layer(Reader):
    """An FP16 convolution or matrix product with constant weights. A module's second layer is `name#2`."""

    share: float  # of the graph's multiply-adds

    @property
    def signature(self) -> str:
        return f"{self.node.op_type} {'x'.join(map(str, shape(self.node.inputs[1])))}"

    @property
    def weight_axes(self) -> tuple[int, int]:
        return _WEIGHT_AXES[self.node.op_type]

    @property
    def weight(self) -> Array:
        """As [outputs, inputs of a group, taps]."""
        stored = np.moveaxis(np.asarray(constant(self.node.inputs[1]), np.float32), self.weight_axes, (0, 1))
        return stored.reshape(*stored.shape[:2], -1)

    @property
    def groups(self) -> int:
        return int(attribute(self.node, "group", 1))

    @property
    def reads(self) -> Array:
        """[outputs, inputs of a group]: the input channel that each kernel reads."""
        outputs, width = (shape(self.node.inputs[1])[axis] for axis in self.weight_axes)
        return np.add.outer(np.arange(outputs) // (outputs // self.groups) * width, np.arange(width))

    @cached_property
    def importance(self) -> Array:
        """For each input channel, the squared error in the outputs that a unit of its noise makes."""
        return np.bincount(self.reads.ravel(), np.square(self.weight).sum(axis=2).ravel())

    @property
    def takes_offset(self) -> bool:
        """Whether a bias can undo a constant added to the input. Zero padding would not carry that constant."""
        return not any(attribute(self.node, "pads", ())) and "SAME" not in attribute(self.node, "auto_pad", "")


def find_layers(model: ir.Model) -> list[Layer]:
    """Attention's products have no constant side, so they are never among these; nor is the decoding."""
    decoding, total = decoding_nodes(model.graph), multiply_adds(model)
    seen: Counter[str] = Counter()
    layers = []
    for node in model.graph:
        if node.op_type in _WEIGHT_AXES and node not in decoding and all(map(_is_constant, inputs(node)[1:])):
            seen[module := module_of(node)] += 1
            # What was kept in FP32 has numbers too large for FP16 scales.
            if _is_half(inputs(node)[0]) and len(shape(node.inputs[1])) == (2 if node.op_type == "MatMul" else 4):
                name = module if seen[module] == 1 else f"{module}#{seen[module]}"
                layers.append(Layer(name, node, 0, node_multiply_adds(node) / total))
    return layers


def find_readers(model: ir.Model) -> list[Reader]:
    """The layers, then the pools and residuals. Those are named `module/Add#1` and so on."""
    readers: list[Reader] = [*find_layers(model)]
    decoding, place = decoding_nodes(model.graph), {node: index for index, node in enumerate(model.graph)}
    seen: Counter[str] = Counter()
    for node in model.graph:
        if node.op_type in (*_POOLS, "Add") and node not in decoding and _is_map(node):
            branches = {index: place[it] for index, value in enumerate(inputs(node)) if (it := convolution_of(value))}
            if node.op_type in _POOLS or branches:
                seen[kind := f"{module_of(node)}/{node.op_type}"] += 1
                skip = 0 if node.op_type in _POOLS else 1 - max(branches, key=branches.__getitem__)
                readers.append(Reader(f"{kind}#{seen[kind]}", node, skip))
    return readers


def convolution_of(value: ir.Value) -> ir.Node | None:
    """The convolution that makes `value`, with or without an activation, for one reader alone."""
    if len(value.uses()) != 1:
        return None
    last = producer(value, "Mul", *ACTIVATIONS)
    source = inputs(last)[0] if last and (last.op_type != "Mul" or is_silu(last)) else value
    return producer(source, "Conv")


def is_silu(node: ir.Node) -> bool:
    """Whether it is the Mul of x * sigmoid(x)."""
    gate = producer(node.inputs[1], "Sigmoid") if node.op_type == "Mul" else None
    return bool(gate and gate.inputs[0] is node.inputs[0] and sole_consumer(gate.outputs[0], "Mul"))


def repeats(node: ir.Node) -> bool:
    return node.op_type == "Resize" and attribute(node, "mode", "nearest") == "nearest"


def last_layers(graph: ir.Graph) -> list[ir.Node]:
    """The nodes whose results are decoded: each head's logits, distances, coefficients and so on."""
    decoding = decoding_nodes(graph)
    return [node for node in graph if node not in decoding and decoding.issuperset(node.successors())]


def passed_through(value: ir.Value, axis: int) -> list[ir.Value]:
    """The tensors whose channels `value` only joins or repeats. TensorRT does that in eight bits."""
    node = value.producer()
    if node is None or axis != 1:
        return []
    if node.op_type == "Concat" and along_channels(node) and not any(map(_is_constant, inputs(node))):
        return inputs(node)
    return inputs(node)[:1] if repeats(node) and shape(node.inputs[0])[1] == shape(value)[1] else []


def _origins(value: ir.Value, axis: int) -> list[ir.Value]:
    return [origin for part in passed_through(value, axis) for origin in _origins(part, axis)] or [value]


def _is_constant(value: ir.Value) -> bool:
    return value.const_value is not None


def _is_half(value: ir.Value) -> bool:
    return value.dtype == ir.DataType.FLOAT16


def _is_map(node: ir.Node) -> bool:
    """Whether its operands are FP16 feature maps of one shape."""
    first = shape(node.inputs[0])
    return len(first) == 4 and all(_is_half(it) and not _is_constant(it) and shape(it) == first for it in inputs(node))
