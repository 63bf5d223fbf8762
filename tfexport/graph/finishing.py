"""From a graph to the bytes of an ONNX file, with its metadata."""

import onnx
import onnx_ir as ir

from tfexport import __version__
from tfexport.artifact import ultralytics_format
from tfexport.artifact.contract import METADATA_KEY, Contract
from tfexport.artifact.manifest import CHECK_KEY, INFO_KEY, GraphInfo
from tfexport.artifact.onnx_file import OnnxFile
from tfexport.core.errors import CheckFailed, summary
from tfexport.core.options import NmsOptions
from tfexport.graph.editing import serialized, tidy
from tfexport.graph.suppression import add_suppression


def as_file(graph: ir.Model, contract: Contract, info: GraphInfo) -> OnnxFile:
    tidy(graph)
    if contract.tensors.ultralytics_metadata:
        graph.metadata_props.update({key: str(it) for key, it in ultralytics_format.metadata(contract).items()})
    graph.producer_name, graph.producer_version = "tfexport", __version__
    graph.metadata_props.update({METADATA_KEY: contract.model_dump_json(), INFO_KEY: info.model_dump_json()})
    data = serialized(graph)
    try:
        onnx.checker.check_model(data, full_check=True)  # TensorRT-RTX accepts graphs that are not valid ONNX
    except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError) as error:
        raise CheckFailed(
            f"the graph is not valid ONNX: {summary(error)}", "Give --keep-float that module, and report this."
        ) from error
    return OnnxFile(data, contract, info)


def without_nms(file: OnnxFile) -> OnnxFile:
    """And without the record of its check, which no other graph may carry."""
    graph, contract = file.graph(), file.contract.model_copy(update={"nms": None})
    del graph.graph.outputs[: -len(contract.predictions)]
    graph.metadata_props.pop(CHECK_KEY, None)
    return as_file(graph, contract, file.facts)


def with_nms(file: OnnxFile, nms: NmsOptions | None) -> OnnxFile:
    """It comes last of all, so that neither the conversion to FP16 nor calibration touches it."""
    if nms is None:
        return file
    graph, contract = file.graph(), file.contract.model_copy(update={"nms": nms})
    add_suppression(graph, contract)
    return as_file(graph, contract, file.facts)
