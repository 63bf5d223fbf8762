"""The top-k that picks a decoder's queries. Rounding reorders it, so two graphs compare only on the same choice."""

from collections.abc import Sequence

import onnx_ir as ir

from tfexport.graph.decoding import decoding_nodes
from tfexport.graph.editing import Array, Builder, attribute, inputs, shape


def selections(model: ir.Model) -> list[ir.Value]:
    """The indices that learned layers depend on, in order."""
    decoding = decoding_nodes(model.graph)
    nodes = (it for it in model.graph if it.op_type == "TopK" and it not in decoding)
    return [it.outputs[1] for it in nodes if len(it.outputs) > 1 and it.outputs[1].uses()]


def pin_selections(model: ir.Model, chosen: Sequence[Array | ir.Value]) -> None:
    """Each takes these indices in place of its own."""
    for indices, given in zip(selections(model), chosen, strict=False):
        node = indices.producer()
        assert node
        if shape(indices) == tuple(given.shape or ()):
            build = Builder(node)
            pinned = given if isinstance(given, ir.Value) else build.constant(given)
            axis = attribute(node, "axis", -1)
            values = build.op("GatherElements", [inputs(node)[0], pinned], shape(indices), axis=axis)
            values.name = f"{indices.name}:pinned"
            node.outputs[0].replace_all_uses_with(values)
            indices.replace_all_uses_with(pinned)
