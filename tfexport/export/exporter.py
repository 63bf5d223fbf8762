"""The order of the export steps."""

from collections.abc import Iterable
from dataclasses import dataclass

import onnx
import onnx_ir as ir

from tfexport import __version__
from tfexport.contract import METADATA_KEY, Contract
from tfexport.export import attention, decoding, precision
from tfexport.export.graph import tidy
from tfexport.export.naming import module_of, name_all
from tfexport.export.ranges import RangeProbe
from tfexport.export.trace import trace
from tfexport.images import Image
from tfexport.manifest import Attention
from tfexport.models.model import Model
from tfexport.progress import Progress


@dataclass(frozen=True)
class Exported:
    onnx: bytes
    attentions: tuple[Attention, ...]
    kept_fp32: tuple[str, ...]  # modules whose numbers do not fit FP16


def export(model: Model, contract: Contract, batches: Iterable[Image], progress: Progress) -> Exported:
    """`batches` are real inputs, which show where FP16's range is too small."""
    progress("Tracing the network")
    graph = trace(model, contract)
    attention.simplify_masks(graph)
    attentions = tuple(map(attention.describe, attention.find_attentions(graph)))
    attention.make_fusable(graph)
    tidy(graph)
    kept = []
    if contract.precision == "fp16":
        progress("Measuring ranges for FP16")
        name_all(graph)
        kept = precision.out_of_range(graph, RangeProbe(graph).observe(batches))
        precision.to_fp16(graph, kept)
    decoding.spell_out_sigmoids(graph)
    return Exported(_serialize(graph, contract), attentions, tuple(dict.fromkeys(map(module_of, kept))))


def _serialize(graph: ir.Model, contract: Contract) -> bytes:
    tidy(graph)
    name_all(graph)
    graph.producer_name, graph.producer_version = "tfexport", __version__
    graph.metadata_props[METADATA_KEY] = contract.model_dump_json()
    data: bytes = ir.to_proto(graph).SerializeToString()
    onnx.checker.check_model(data, full_check=True)  # TensorRT-RTX accepts graphs that are not valid ONNX
    return data
