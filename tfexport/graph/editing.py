"""Reading and editing a static ONNX graph.

While a graph is edited, each node carries the PyTorch module that it came from, and a value that equals
a module's output carries that module as its *tap*. `naming` turns both into names in the file.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray
from onnx_ir.passes import common

OPSET = 19  # the first with FP16 Q/DQ; TensorRT 10.3 reads up to 20
IR_VERSION = 9
MODULE = "module"
TAP = "tap"
CHANNELS_LAST = (0, 2, 3, 1)
CHANNELS_FIRST = (0, 3, 1, 2)

Shape = tuple[int, ...]
Array = NDArray[Any]


def shape(value: ir.Value | None) -> Shape:
    assert value is not None and value.shape is not None
    return value.shape.numpy()


def constant(value: ir.Value | None) -> Array | None:
    return None if value is None or value.const_value is None else value.const_value.numpy()


def scalar(value: ir.Value | None) -> float | None:
    array = constant(value)
    return None if array is None or array.size != 1 else float(array.item())


def inputs(node: ir.Node) -> list[ir.Value]:
    return [value for value in node.inputs if value is not None]


def attribute(node: ir.Node, name: str, default: Any = None) -> Any:
    return node.attributes[name].value if name in node.attributes else default


def producer(value: ir.Value | None, *op_types: str) -> ir.Node | None:
    node = None if value is None else value.producer()
    return node if node is not None and node.op_type in op_types else None


def sole_consumer(value: ir.Value, *op_types: str) -> ir.Node | None:
    """The one node that reads `value`, if it is of one of these types."""
    nodes = value.consumers()
    alone = len(nodes) == 1 and not value.is_graph_output()
    return nodes[0] if alone and nodes[0].op_type in op_types else None


def replace(old: ir.Value, new: ir.Value) -> None:
    """Use `new`, which must equal `old`, in its place."""
    assert shape(old) == shape(new), (old, new)
    if TAP in old.meta:
        new.meta.setdefault(TAP, old.meta[TAP])
    if old.is_graph_output():
        new.name, old.name = old.name, None
    old.replace_all_uses_with(new, replace_graph_outputs=True)


def serialized(model: ir.Model) -> bytes:
    return bytes(ir.to_proto(model).SerializeToString())


def tidy(model: ir.Model) -> None:
    model.graph.sort()
    common.RemoveUnusedNodesPass()(model)


class Builder:
    """Adds nodes, with their shapes, on behalf of the module that an existing node belongs to."""

    def __init__(self, beside: ir.Node) -> None:
        assert beside.graph is not None
        self._graph, self._beside = beside.graph, beside

    def constant(self, array: Any, dtype: Any = None) -> ir.Value:
        tensor = ir.tensor(np.asarray(array, dtype, order="C"))
        count = self._graph.meta.get("constants", 0) + 1
        while f"constant_{count}" in self._graph.initializers:  # in a graph that was read from a file
            count += 1
        self._graph.meta["constants"] = count
        value = ir.val(f"constant_{count}", tensor.dtype, tensor.shape.numpy(), const_value=tensor)
        self._graph.register_initializer(value)
        return value

    def op(
        self,
        op_type: str,
        operands: Sequence[ir.Value | None],
        result: Shape | None = None,
        dtype: ir.DataType | None = None,
        **attributes: Any,
    ) -> ir.Value:
        """A node with one output: by default of its first operand's type, and of its operands' broadcast shape."""
        node = ir.node(op_type, operands, attributes)
        node.meta[MODULE] = self._beside.meta.get(MODULE, "")
        self._graph.insert_before(self._beside, node)
        output, given = node.outputs[0], inputs(node)
        output.shape = ir.Shape(np.broadcast_shapes(*map(shape, given)) if result is None else result)
        output.dtype = dtype or given[0].dtype  # type: ignore[assignment]
        return output

    def like(self, node: ir.Node, operands: Sequence[ir.Value | None], result: Shape | None = None) -> ir.Value:
        """The same operator and attributes on other operands."""
        return self.op(node.op_type, operands, result, **dict[str, Any](node.attributes))

    def cast(self, x: ir.Value, dtype: ir.DataType) -> ir.Value:
        return self.op("Cast", [x], dtype=dtype, to=int(dtype))

    def reshape(self, x: ir.Value, result: Shape) -> ir.Value:
        if earlier := producer(x, "Reshape"):
            x = inputs(earlier)[0]
        return x if shape(x) == result else self.op("Reshape", [x, self.constant(result, np.int64)], result)

    def transpose(self, x: ir.Value, order: Sequence[int]) -> ir.Value:
        if earlier := producer(x, "Transpose"):
            x, order = inputs(earlier)[0], [attribute(earlier, "perm")[axis] for axis in order]
        if list(order) == sorted(order):
            return x
        return self.op("Transpose", [x], tuple(shape(x)[axis] for axis in order), perm=list(order))

    def swap_last_axes(self, x: ir.Value) -> ir.Value:
        rank = len(shape(x))
        return self.transpose(x, [*range(rank - 2), rank - 1, rank - 2])

    def slice(self, x: ir.Value, axis: int, start: int, stop: int) -> ir.Value:
        if (start, stop) == (0, shape(x)[axis]):
            return x
        bounds = [self.constant([number], np.int64) for number in (start, stop, axis)]
        return self.op("Slice", [x, *bounds], resized(shape(x), axis, stop - start))

    def pad(self, x: ir.Value, axis: int, size: int) -> ir.Value:
        """Append zeros along an axis."""
        if shape(x)[axis] == size:
            return x
        pads = np.zeros((2, len(shape(x))), np.int64)
        pads[1, axis] = size - shape(x)[axis]
        return self.op("Pad", [x, self.constant(pads.ravel())], resized(shape(x), axis, size))

    def matmul(self, a: ir.Value, b: ir.Value) -> ir.Value:
        batch = np.broadcast_shapes(shape(a)[:-2], shape(b)[:-2])
        return self.op("MatMul", [a, b], (*batch, shape(a)[-2], shape(b)[-1]))


def resized(dims: Shape, axis: int, size: int) -> Shape:
    changed = list(dims)
    changed[axis] = size
    return tuple(changed)
