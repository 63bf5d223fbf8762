"""Tracing the network to an FP32 graph in which each node knows its PyTorch module."""

import ast
import contextlib
import logging
import re
from collections.abc import Iterator

import onnx_ir as ir
import torch
from onnx_ir.passes import common
from onnxscript import optimizer

from tfexport.artifact.contract import Contract
from tfexport.core.errors import BadInput, summary
from tfexport.graph.editing import IR_VERSION, MODULE, OPSET, TAP, tidy
from tfexport.models.code import constants
from tfexport.models.code.blame import blame, lines_of, place, root_cause
from tfexport.models.code.importing import silenced
from tfexport.models.model import Model
from tfexport.models.torch_runner import TorchRunner

_NETWORK = "network."
_FIRST_LAYERS = re.compile(r"^(\w+)\.slice\(None, -?\d+, None\)")  # the tracer's name for `self.model[:-1]`
_STATIC = "Write that line so that no shape or branch depends on a tensor's values, as with torch.where."
_OPERATORS = "Write that line with other operators."


def trace(model: Model, contract: Contract) -> ir.Model:
    program = _without_assertions(_program(model, contract))
    try:
        with _tracing():
            exported = torch.onnx.export(
                program,
                input_names=[contract.input.name],
                output_names=[spec.name for spec in contract.predictions],
                opset_version=OPSET,
                optimize=False,
                verbose=False,
            )
    except Exception as error:
        raise _no_onnx_form(error, model) from error
    assert exported
    onnx_model: ir.Model = exported.model
    onnx_model.ir_version = IR_VERSION
    with _tracing():
        optimizer.fold_constants(onnx_model, onnx_shape_inference=True, input_size_limit=2**31, output_size_limit=2**26)
    common.LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0)(onnx_model)
    common.IdentityEliminationPass()(onnx_model)
    tidy(onnx_model)
    onnx_model.metadata_props.clear()
    for value, spec in zip(onnx_model.graph.outputs, contract.predictions, strict=True):
        value.name = spec.name
    _require_static(onnx_model.graph, model)
    _label(onnx_model.graph, model)
    _require_float(onnx_model.graph)
    return onnx_model


def _program(model: Model, contract: Contract) -> torch.export.ExportedProgram:
    images = torch.zeros(contract.input.shape, dtype=getattr(torch, contract.input.dtype))
    with model.running(), _tracing():
        traceable = model.traceable(contract)
        try:
            return _exported(traceable.eval(), images)
        except Exception as error:  # the forward pass may be the user's own code
            failure = error
    TorchRunner.reference(model, contract).run()  # if PyTorch itself fails, that is the cause
    raise BadInput(
        f"{model.source.name} cannot be traced to a static graph: {blame(failure, traceable.get_submodule('network'))}",
        _STATIC,
    ) from failure


def _exported(traceable: torch.nn.Module, images: torch.Tensor) -> torch.export.ExportedProgram:
    try:
        return torch.export.export(traceable, (images,), strict=False)
    except Exception:
        if not (numbers := constants.record(traceable, images)):
            raise
    with constants.replayed(traceable, numbers):
        return torch.export.export(traceable, (images,), strict=False)


def _without_assertions(program: torch.export.ExportedProgram) -> torch.export.ExportedProgram:
    """They held in the real run at this shape, and what they compute may have no ONNX form."""
    aten, graph = torch.ops.aten, program.graph
    if assertions := [it for it in graph.nodes if it.target in (aten._assert_scalar.default, aten._assert_async.msg)]:
        for node in assertions:
            graph.erase_node(node)
        graph.eliminate_dead_code()
        program.graph_module.recompile()
    return program


def _no_onnx_form(error: BaseException, model: Model) -> BadInput:
    """The operator that the exporter was translating knows its module and its source."""
    error, frames = root_cause(error)
    nodes = [it for frame, _ in frames[::-1] if isinstance(it := frame.f_locals.get("node"), torch.fx.Node)]
    scopes = [scope for it in nodes[:1] for scope, _ in it.meta.get("nn_module_stack", {}).values()]
    where = _place(model, scopes, nodes[0].meta.get("stack_trace", "") if nodes else "")
    return BadInput(f"{model.source.name} has no ONNX form: {summary(error)}{where}", _OPERATORS)


def _place(model: Model, scopes: list[str], stack_trace: str) -> str:
    return place(model.network, next(reversed(_modules_in(scopes, model)), None), lines_of(stack_trace))


def _modules_in(scopes: list[str], model: Model) -> list[str]:
    inside = [_FIRST_LAYERS.sub(r"\1", name.removeprefix(_NETWORK)) for name in scopes if name.startswith(_NETWORK)]
    return list(filter(model.keeps_its_output, inside))


def _scopes(node: ir.Node) -> list[str]:
    """The last is the operator's own."""
    return list(ast.literal_eval(node.metadata_props.get("pkg.torch.onnx.name_scopes", "[]"))[:-1])


@contextlib.contextmanager
def _tracing() -> Iterator[None]:
    """Without the exporter's chatter, and without MultiheadAttention's fast path, which has no ONNX form."""
    fast_path, log_floor = torch.backends.mha.get_fastpath_enabled(), logging.root.manager.disable
    torch.backends.mha.set_fastpath_enabled(False)
    logging.disable(logging.ERROR)
    try:
        with silenced(), torch.no_grad():
            yield
    finally:
        logging.disable(log_floor)
        torch.backends.mha.set_fastpath_enabled(fast_path)


def _label(graph: ir.Graph, model: Model) -> None:
    """Swap the exporter's metadata, which holds local paths and source lines, for modules and taps."""
    module, last_output = "", {}
    for node in graph:
        if scopes := _scopes(node):
            stack = _modules_in(scopes, model)
            module = stack[-1] if stack else ""
            last_output.update(dict.fromkeys(stack, node.outputs[0]))
        node.meta[MODULE] = module
        node.doc_string = None
        node.metadata_props.clear()
    for name in sorted(last_output, key=len):  # the innermost module that ends at a value wins
        last_output[name].meta[TAP] = name
    for value in (*graph.inputs, *graph.initializers.values(), *(it for node in graph for it in node.outputs)):
        value.metadata_props.clear()
    graph.metadata_props.clear()


def _require_static(graph: ir.Graph, model: Model) -> None:
    for node in graph:
        if any(value.shape is None or not value.shape.is_static() for value in node.outputs):
            where = _place(model, _scopes(node), node.metadata_props.get("pkg.torch.onnx.stack_trace", ""))
            raise BadInput(f"{model.source.name} makes a tensor of unknown shape ({node.op_type}).{where}", _STATIC)


def _require_float(graph: ir.Graph) -> None:
    for node in graph:
        if node.op_type in ("QuantizeLinear", "DequantizeLinear"):
            raise BadInput(
                f"{node.meta[MODULE]} quantizes by itself, which would put eight-bit nodes in a floating-point graph.",
                "Remove its quantization. For eight bits, build with --int8 and --calib.",
            )
