"""Artifacts that cannot be built on a CPU, or only slowly, made by editing one that can."""

import json

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from tfexport.files import digest
from tfexport.manifest import read_manifest
from tfexport.ultralytics_format import engine_file

NAMES = ['a "b", c', "semi;colon", "two\nlines\r", "猫", "", "it's \\ $(x) {y} #z", "長" * 50, "\0\x7f\u2028"]


def edited(artifact, folder, *, flavour=None, stem="edited", **changes):
    """The .engine path of a copy with another contract.

    Its plan stays TensorRT-RTX's, whatever `flavour` says. Its graph follows only a change to the deepstream layout.
    """
    manifest, model = read_manifest(artifact.manifest), onnx.load(artifact.onnx)
    contract = manifest.contract.model_copy(update=changes)
    if contract.layout == "deepstream":
        _take_planes(model.graph, contract)
    stored = {entry.key: entry.value for entry in model.metadata_props}
    helper.set_model_props(model, {**stored, "tfexport": contract.model_dump_json()})
    graph, engine = model.SerializeToString(), engine_file(artifact.engine.read_bytes(), contract)

    document = json.loads(manifest.model_copy(update={"contract": contract}).model_dump_json())
    document["onnx"]["sha256"] = digest(graph)
    document["engine"] |= {"sha256": digest(engine), "flavour": flavour or manifest.engine.flavour}
    folder.mkdir(parents=True, exist_ok=True)
    for suffix, data in (("onnx", graph), ("engine", engine), ("json", json.dumps(document).encode())):
        (folder / f"{stem}.{suffix}").write_bytes(data)
    return folder / f"{stem}.engine"


def _take_planes(graph, contract):
    """Put a native graph behind an input of RGB planes from 0 to 1, and give its output the layout's name."""
    for node in graph.node:
        node.input[:] = ["pixels" if name == graph.input[0].name else name for name in node.input]
    graph.initializer.append(numpy_helper.from_array(np.array(255, np.float32), "white"))
    graph.initializer.append(numpy_helper.from_array(np.arange(contract.channels)[::-1].copy(), "order"))
    steps = [
        helper.make_node("Gather", [contract.input.name, "order"], ["bgr"], axis=1),
        helper.make_node("Transpose", ["bgr"], ["last"], perm=[0, 2, 3, 1]),
        helper.make_node("Mul", ["last", "white"], ["scaled"]),
        helper.make_node("Round", ["scaled"], ["whole"]),
        helper.make_node("Cast", ["whole"], ["pixels"], to=TensorProto.UINT8),
    ]
    for step in reversed(steps):
        graph.node.insert(0, step)
    graph.input[0].CopyFrom(helper.make_tensor_value_info(contract.input.name, TensorProto.FLOAT, contract.input.shape))
    graph.node.append(helper.make_node("Identity", [graph.output[0].name], [contract.outputs[0].name]))
    graph.output[0].name = contract.outputs[0].name
