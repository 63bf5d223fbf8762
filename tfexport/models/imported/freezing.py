"""Another tool's graph as ours are: static, with its constants folded and its nodes' modules known."""

import re
from collections.abc import Mapping
from typing import Any

import onnx
import onnx_ir as ir
from onnx import version_converter
from onnx_ir.passes import common

from tfexport.artifact import foreign
from tfexport.artifact.contract import TensorSpec
from tfexport.core.errors import BadInput, summary
from tfexport.graph.editing import IR_VERSION, MODULE, OPSET, TAP, Builder, inputs, replace, shape, tidy
from tfexport.graph.rewrites.convolution import along_channels
from tfexport.graph.simulation.sessions import open_session
from tfexport.graph.simulation.widening import as_fp32

_NEWEST_OPSET = 20  # that TensorRT 10.3 reads
_DATA_DEPENDENT = ("Compress", "If", "Loop", "NonMaxSuppression", "NonZero", "Scan", "Unique")
_EXPORT_AGAIN = "Export it again with opset=19, or pass the checkpoint."


def in_our_opset(proto: onnx.ModelProto, name: str) -> onnx.ModelProto:
    if odd := next((it for it in proto.graph.node if it.domain not in ("", "ai.onnx")), None):
        raise BadInput(f"{name} holds {odd.domain}.{odd.op_type}, which is not standard ONNX.", foreign.EXPECTED)
    given = next((it.version for it in proto.opset_import if it.domain in ("", "ai.onnx")), 0)
    if given == (wanted := min(max(given, OPSET), _NEWEST_OPSET)):
        return proto
    try:
        return version_converter.convert_version(proto, wanted)
    except Exception as error:  # its own, and RuntimeError
        raise BadInput(f"{name} cannot go from opset {given} to {wanted}: {summary(error)}", _EXPORT_AGAIN) from error


def shaped(proto: onnx.ModelProto, image: TensorSpec, name: str) -> ir.Model:
    """Each tensor gets the shape that it has in a real run. Inference alone gives up at a computed shape."""
    model = ir.from_proto(proto)
    model.ir_version = IR_VERSION
    common.LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0)(model)
    common.RemoveInitializersFromInputsPass()(model)
    model.graph.sort()
    for value in (it for node in model.graph for it in node.outputs):
        value.shape = None  # those of a dynamic file may be wrong
    model.graph.inputs[0].shape = ir.Shape(image.shape)
    model = ir.from_proto(onnx.shape_inference.infer_shapes(ir.to_proto(model)))  # for the types
    values = [it for node in model.graph for it in node.outputs if it.name]
    for value, dims in zip(values, computed(model, values, name, only_shapes=True), strict=True):
        value.shape = ir.Shape(dims.tolist())
    return model


def without_unused(model: ir.Model) -> ir.Model:
    """The branches of a removed If still hold on to what they read, but not in a copy."""
    count = len(model.graph)
    tidy(model)
    return model if len(model.graph) == count else without_unused(model.clone())


def computed(model: ir.Model, values: list[ir.Value], name: str, only_shapes: bool = False) -> list[Any]:
    """For a trial image."""
    copy, image = as_fp32(model), model.graph.inputs[0]
    by_name = {it.name: it for node in copy.graph for it in node.outputs}
    wanted = [by_name[it.name] for it in values]
    if only_shapes:
        wanted = [Builder(copy.graph[-1]).op("Shape", [it], (), ir.DataType.INT64) for it in wanted]
        for value in wanted:
            value.shape = None
    copy.graph.outputs.clear()
    copy.graph.outputs.extend(wanted)
    tidy(copy)
    assert image.name and image.shape
    with foreign.trying(name):
        trial = foreign.trial_image(TensorSpec(image.name, "float32", image.shape.numpy()))
        return list(open_session(copy, as_written=True).run(None, {image.name: trial}))


def fold_constants(model: ir.Model, name: str) -> None:
    """Weights stay quantized, since TensorRT reads their scales from the graph."""
    tidy(model)
    known: dict[ir.Value, None] = {}
    for node in model.graph:
        fixed = all(it.const_value is not None or it in known for it in inputs(node)) and _folds(node)
        if fixed or node.op_type in ("Shape", "Size"):
            known.update(dict.fromkeys(node.outputs))
        elif node.op_type in _DATA_DEPENDENT:
            raise BadInput(f"{name} holds {node.op_type}, whose shapes depend on the image.", foreign.EXPECTED)
    needed = [it for it in known if any(node.outputs[0] not in known for node in it.consumers())]
    for value, array in zip(needed, computed(model, needed, name) if needed else (), strict=True):
        value.replace_all_uses_with(Builder(value.consumers()[0]).constant(array, value.dtype and value.dtype.numpy()))
    for node in model.graph:
        if node.op_type == "Identity" or (node.op_type == "Cast" and inputs(node)[0].dtype == node.outputs[0].dtype):
            node.outputs[0].replace_all_uses_with(inputs(node)[0], replace_graph_outputs=True)
    tidy(model)


def restore_splits(model: ir.Model) -> None:
    """onnxslim gives a Concat the whole tensor in place of all its parts. The rewrites for C2f look for the parts."""
    for split in [it for it in model.graph if it.op_type == "Split" and along_channels(it)]:
        whole = inputs(split)[0]
        for concat in [it for it in whole.consumers() if it.op_type == "Concat" and along_channels(it)]:
            parts = [part for it in inputs(concat) for part in (split.outputs if it is whole else [it])]
            replace(concat.outputs[0], Builder(concat).like(concat, parts, shape(concat.outputs[0])))
    tidy(model)


def _folds(node: ir.Node) -> bool:
    if node.op_type == "DequantizeLinear":
        return inputs(node)[0].dtype == ir.DataType.INT32  # a bias, which TensorRT wants in floating point
    return node.op_type not in ("If", "Loop", "Scan") and not node.op_type.startswith("Random")


def label(model: ir.Model) -> Mapping[str, ir.Value]:
    """TorchScript names a node after its modules, as /model.2/m.0/cv1/conv/Conv. Returns each module's output."""
    module, last_output = "", {}
    for node in model.graph:
        if stack := _modules(node.name or ""):
            module = stack[-1]
            last_output.update(dict.fromkeys(stack, node.outputs[0]))
        node.meta[MODULE], node.doc_string = module, None
        node.metadata_props.clear()
    for name in sorted(last_output, key=len):  # the innermost module that ends at a value wins
        if f"{name}_1" not in last_output:  # that is its second call, and a hook sees the last
            last_output[name].meta[TAP] = name
    return {it.meta[TAP]: it for it in last_output.values() if TAP in it.meta and it.dtype == ir.DataType.FLOAT}


def _modules(node_name: str) -> list[str]:
    """A child of a Sequential repeats its parent's name, as in /cv3.2/cv3.2.1. A second call has a suffix."""
    stack: list[str] = []
    previous = None
    for scope in node_name.split("/")[1:-1] if node_name.startswith("/") else ():
        part = scope[len(previous) + 1 :] if previous and scope.startswith(f"{previous}.") else scope
        stack.append(".".join([*stack[-1:], part]))
        previous = scope
    return [it for it in stack if not re.search(r"\.(conv|act(_\d+)?)$", it)]  # as in a checkpoint's graph
