"""From an ONNX file to a model."""

import onnx

from tfexport.artifact.manifest import Source
from tfexport.artifact.onnx_file import OnnxFile
from tfexport.artifact.reading import read_artifact
from tfexport.core.errors import BadInput, summary
from tfexport.core.files import digest
from tfexport.core.sources import ModelSource
from tfexport.models.imported.model import ImportedModel
from tfexport.models.imported.own import OwnFile


def load_onnx(source: ModelSource) -> ImportedModel | OwnFile:
    assert source.path
    file = read_artifact(source.path)
    if not file.is_foreign:
        own = OnnxFile.parse(file.data, file.path)
        return OwnFile(own, Source(name=source.name, sha256=own.facts.source_sha256, origin=source.origin))
    try:
        proto = onnx.load_model_from_string(file.data)
        if not proto.graph.node:
            raise ValueError("it holds no graph")
        onnx.load_external_data_for_model(proto, str(file.path.parent))
    except Exception as error:  # protobuf's own, and the checker's
        pointer = file.data.startswith(b"version https://git-lfs")
        remedy = "Run `git lfs pull`." if pointer else "Copy or export it again, with any .data file beside it."
        raise BadInput(f"{file.path} is not an ONNX file, or is damaged: {summary(error)}", remedy) from error
    return ImportedModel(proto, Source(name=source.name, sha256=digest(file.data), origin=source.origin))
