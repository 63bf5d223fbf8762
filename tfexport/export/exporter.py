"""The order of the export's steps."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, cast

import onnx_ir as ir

from tfexport.artifact.contract import Contract
from tfexport.artifact.manifest import GraphInfo
from tfexport.artifact.onnx_file import OnnxFile
from tfexport.core.images import Image
from tfexport.core.options import EIGHT_BITS, GraphOptions
from tfexport.core.progress import Progress
from tfexport.graph import decoding, precision
from tfexport.graph.arithmetic import multiply_adds
from tfexport.graph.attention.fusable import make_fusable
from tfexport.graph.attention.listing import list_attentions
from tfexport.graph.attention.spellings import restore_softmaxes, simplify_masks
from tfexport.graph.editing import tidy
from tfexport.graph.einsum import lower_einsums
from tfexport.graph.finishing import as_file
from tfexport.graph.naming import matches, module_of, name_all, read_names, require_matches
from tfexport.graph.ranges import RangeProbe
from tfexport.graph.rewrites import Rewrite, optimize, rewrites
from tfexport.models.imported.model import ImportedModel
from tfexport.models.imported.own import OwnFile
from tfexport.models.original import Original

if TYPE_CHECKING:
    from tfexport.models.model import Model

Batches = Callable[[Contract], Iterable[Image]]
GraphOf = Callable[[Original, Contract], tuple[ir.Model, int]]


def export(
    model: Original,
    options: GraphOptions,
    batches: Batches,
    progress: Progress,
    wanted: Callable[[Rewrite], bool] = lambda rewrite: True,
    source: GraphOf | None = None,
) -> OnnxFile:
    """`batches` gives real inputs, which show where FP16's range is too small. Eight bits start from FP16."""
    eight_bits = options.precision in EIGHT_BITS
    contract = model.contract(replace(options, precision="fp16") if eight_bits else options)
    if isinstance(model, OwnFile):
        return _in_fp16(model.file, contract, batches, progress)
    progress("Reading the graph" if isinstance(model, ImportedModel) else "Tracing the network")
    graph, parameters = (source or graph_of)(model, contract)
    lower_einsums(graph)
    restore_softmaxes(graph)
    simplify_masks(graph)
    attentions = list_attentions(graph)
    work = multiply_adds(graph)
    make_fusable(graph)
    tidy(graph)
    suitable = [it for it in rewrites(work, options.keep_fp32) if it.suits_eight_bits or not eight_bits]
    suitable = [it for it in suitable if it.name not in options.skip_rewrites]
    changed = optimize(graph, filter(wanted, suitable if options.optimize else ()))
    kept = pinned = tuple[str, ...]()
    if contract.precision != "fp32":
        name_all(graph)
        kept, pinned = _narrow(graph, contract, options.keep_fp32, batches, progress)
    decoding.spell_out_sigmoids(graph)
    info = GraphInfo(
        source_sha256=model.source.sha256,
        parameters=parameters,
        multiply_adds=work // contract.batch,
        transformer_blocks=len(model.transformer_blocks),
        attentions=attentions,
        optimized=options.optimize,
        rewrites=changed,
        skipped_rewrites=options.skip_rewrites,
        kept_fp32=kept,
        pinned_fp32=pinned,
        notes=tuple(model.notes),
    )
    tidy(graph)
    name_all(graph)
    keeps_scales = isinstance(model, ImportedModel) and model.quantized
    return as_file(graph, contract.model_copy(update={"precision": "int8"}) if keeps_scales else contract, info)


def graph_of(model: Original, contract: Contract) -> tuple[ir.Model, int]:
    """In FP32, and the number of its parameters."""
    if isinstance(model, ImportedModel):
        return model.graph(contract), model.parameters
    from tfexport.export.trace import trace  # it needs PyTorch

    traced = cast("Model", model)
    return trace(traced, contract), sum(parameter.numel() for parameter in traced.network.parameters())


class LastGraph:
    """`graph_of` for a caller that exports one shape in several ways. Tracing is most of an export."""

    def __init__(self) -> None:
        self._key: tuple[Original | None, str] = None, ""

    def __call__(self, model: Original, contract: Contract) -> tuple[ir.Model, int]:
        shape = contract.model_dump_json(exclude={"precision"})
        if self._key[0] is not model or self._key[1] != shape:
            (self._graph, self._parameters), self._key = graph_of(model, contract), (model, shape)
        return self._graph.clone(), self._parameters


def _narrow(
    graph: ir.Model, contract: Contract, globs: Sequence[str], batches: Batches, progress: Progress
) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """To FP16. Returns the modules that stay in FP32: for their range, and by name."""
    progress("Measuring ranges for FP16")
    kept = precision.out_of_range(graph, RangeProbe(graph, contract).observe(batches(contract)))
    require_matches(globs, graph)
    pinned = [node for node in graph.graph if matches(module_of(node), globs)]
    precision.to_fp16(graph, [*kept, *pinned])
    return _modules(kept), _modules(pinned)


def _in_fp16(file: OnnxFile, contract: Contract, batches: Batches, progress: Progress) -> OnnxFile:
    """One of our own files, to be quantized. Its rewrites are done."""
    if file.contract.precision == contract.precision:
        return file
    read_names(graph := file.graph())
    kept, _ = _narrow(graph, contract, (), batches, progress)
    tidy(graph)
    name_all(graph)
    return as_file(graph, contract, file.facts.model_copy(update={"kept_fp32": kept}))


def _modules(nodes: Iterable[ir.Node]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(filter(None, map(module_of, nodes))))
