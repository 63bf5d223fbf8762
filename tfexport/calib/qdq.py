"""Writing scales into the graph as QuantizeLinear and DequantizeLinear nodes, in the places where TensorRT fuses them.

Each reader has a quantizer on its input, shared with the tensor's other readers. A Concat's parts share one scale, so
TensorRT moves its quantizer up to them. Gain and offset, where there are any, come straight after a source.
"""

import base64
from collections.abc import Mapping

import numpy as np
import onnx_ir as ir

from tfexport.artifact.quantization import LayerScales
from tfexport.calib.formats import NumberFormat
from tfexport.calib.layers import Layer, Reader, find_readers, passed_through
from tfexport.graph.editing import Array, Builder, constant, shape, sole_consumer, tidy
from tfexport.graph.naming import module_of
from tfexport.graph.passes import NOT_QUANTIZED, STATIC_SHAPES, graph_pass
from tfexport.graph.probe import after
from tfexport.graph.simulation.widening import as_fp32


@graph_pass("quantize", STATIC_SHAPES, NOT_QUANTIZED)
def quantized(model: ir.Model, scales: Mapping[str, LayerScales], number_format: NumberFormat) -> ir.Model:
    """A copy with these layers in eight bits."""
    copy = model.clone()
    writer = _Writer(copy, number_format)
    for reader in find_readers(copy):
        if reader.name in scales:
            writer.quantize(reader, scales[reader.name])
    tidy(copy)
    return copy


def simulated(model: ir.Model) -> ir.Model:
    """A quantized graph in FP32, with its weights dequantized ahead: TensorRT's arithmetic, at a CPU's best speed."""
    copy = as_fp32(model)
    for node in list(copy.graph):
        if node.op_type == "DequantizeLinear" and (weight := constant(node.inputs[0])) is not None:
            scales = _along(np.asarray(constant(node.inputs[1])), node.attributes["axis"].as_int(), weight.ndim)
            node.outputs[0].replace_all_uses_with(Builder(node).constant(weight.astype(np.float32) * scales))
    tidy(copy)
    return copy


def weights_of(layer: Layer, scales: LayerScales, number_format: NumberFormat) -> tuple[Array, Array, Array]:
    """The eight-bit weights, the step of each output channel, and what is to be added to the bias."""
    weight, reads = layer.weight, layer.reads
    if trained := scales.trained:
        rounded = np.frombuffer(base64.b64decode(trained.rounded), np.int8).reshape(weight.shape)
        return rounded, np.array(trained.steps, np.float16), np.array(trained.bias_change, np.float16)
    centre = np.array(scales.mean, np.float16).astype(np.float64)
    gain, offset = np.array([scales.gain, scales.offset] if scales.gain else [centre**0, centre * 0], np.float16)
    rounded, steps = number_format.quantize_rows(weight / gain[reads, None].astype(np.float32))
    # The bias takes the offset back out, and with it the mean errors of rounding the input and the weights.
    read = (centre + np.array(scales.drift or 0, np.float16)) * gain + offset
    restored = rounded.astype(np.float64) * steps[:, None, None]
    change = weight.sum(axis=2) * centre[reads] - restored.sum(axis=2) * read[reads]
    return rounded, steps, change.sum(axis=1)


class _Writer:
    def __init__(self, model: ir.Model, number_format: NumberFormat) -> None:
        self._graph, self._format = model.graph, number_format
        self._named = set(model.graph)
        self._made: dict[tuple[object, ...], ir.Value] = {}  # so that the readers of a tensor share its nodes

    def quantize(self, reader: Reader, scales: LayerScales) -> None:
        node, build = reader.node, Builder(reader.node)
        gain, offset = np.array(scales.gain or 1, np.float16), np.array(scales.offset or 0, np.float16)
        x = self._conditioned(build, reader.input, reader.axis, gain, offset)
        if isinstance(reader, Layer):
            rounded, steps, bias_change = weights_of(reader, scales, self._format)
            node.replace_input_with(1, self._weights(build, reader, rounded, steps))
            _add_to_bias(node, bias_change)
        node.replace_input_with(reader.operand, self._round_trip(build, x, scales.scale))
        self._name_new_nodes(module_of(node))

    def _conditioned(self, build: Builder, x: ir.Value, axis: int, gain: Array, offset: Array) -> ir.Value:
        if (gain == 1).all() and not offset.any():
            return x
        key = x, gain.tobytes(), offset.tobytes()
        if key not in self._made:
            if (node := x.producer()) and (parts := passed_through(x, axis)):
                ends = np.cumsum([shape(part)[1] for part in parts])[:-1]
                shares = zip(parts, np.split(gain, ends), np.split(offset, ends), strict=True)
                operands = [self._conditioned(build, part, axis, *rest) for part, *rest in shares]
                self._made[key] = build.like(node, [*operands, *node.inputs[len(parts) :]], shape(x))
            else:
                result = x
                for op_type, terms, neutral in (("Mul", gain, 1), ("Add", offset, 0)):
                    if (terms != neutral).any():
                        result = build.op(op_type, [result, build.constant(_along(terms, axis, len(shape(x))))])
                self._made[key] = result
        return self._made[key]

    def _round_trip(self, build: Builder, x: ir.Value, scale: float) -> ir.Value:
        if (x, scale) not in self._made:
            terms = [build.constant(scale, np.float16), build.constant(0, self._format.dtype.numpy())]
            narrow = build.op("QuantizeLinear", [x, *terms], dtype=self._format.dtype)
            self._made[x, scale] = build.op("DequantizeLinear", [narrow, *terms], dtype=ir.DataType.FLOAT16)
        return self._made[x, scale]

    def _weights(self, build: Builder, layer: Layer, rounded: Array, steps: Array) -> ir.Value:
        dims = shape(layer.node.inputs[1])
        stored = np.moveaxis(rounded.reshape(*rounded.shape[:2], *dims[2:]), (0, 1), layer.weight_axes)
        operands = [build.constant(it) for it in (stored, steps, np.zeros(len(steps), stored.dtype))]
        return build.op("DequantizeLinear", operands, dims, ir.DataType.FLOAT16, axis=layer.weight_axes[0])

    def _name_new_nodes(self, module: str) -> None:
        """As `naming` does. The older nodes keep their names, which a file's taps cannot be told from."""
        for node in [node for node in self._graph if node not in self._named]:
            node.name = f"{module}/{node.op_type}_{len(self._named)}"
            node.outputs[0].name = f"{node.name}:0"
            self._named.add(node)


def _add_to_bias(node: ir.Node, correction: Array) -> None:
    """A matrix product's bias is the Add after it. A layer with no bias gets one."""
    if node.op_type == "MatMul":
        product = node.outputs[0]
        add = sole_consumer(product, "Add")
        if add is None or constant(add.inputs[1]) is None:
            build, uses = after(product), list(product.uses())
            total = build.op("Add", [product, build.constant(correction, np.float16)])
            for use in uses:
                use.node.replace_input_with(use.idx, total)
            return
        holder, index = add, 1
    else:
        holder, index = node, 2
        node.resize_inputs(3)
    bias = constant(holder.inputs[index])
    corrected = correction if bias is None else correction + bias
    holder.replace_input_with(index, Builder(holder).constant(corrected, np.float16))


def _along(vector: Array, axis: int, rank: int) -> Array:
    """Shaped to broadcast along one axis."""
    return vector.reshape([-1 if index == axis % rank else 1 for index in range(rank)])
