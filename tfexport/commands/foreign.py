"""Ultralytics' own ONNX file or engine, described as it is."""

from tfexport.artifact.manifest import GraphInfo
from tfexport.artifact.onnx_file import OnnxFile
from tfexport.artifact.reading import ArtifactFile
from tfexport.core.sources import ModelSource
from tfexport.graph.arithmetic import multiply_adds
from tfexport.graph.attention.listing import list_attentions
from tfexport.graph.editing import serialized
from tfexport.models.imported.loading import load_onnx
from tfexport.models.imported.model import ImportedModel


def imported(file: ArtifactFile) -> ImportedModel:
    model = load_onnx(ModelSource.parse(file.path))
    assert isinstance(model, ImportedModel)
    return model


def as_it_is(model: ImportedModel) -> OnnxFile:
    """Static and with its modules' names, for a builder to list. It has no rewrite, and ends before any NMS."""
    graph = model.named()
    facts = GraphInfo(
        source_sha256=model.source.sha256,
        parameters=model.parameters,
        multiply_adds=multiply_adds(graph) // model.own.batch,
        transformer_blocks=0,
        attentions=list_attentions(graph),
        optimized=False,
        rewrites={},
        kept_fp32=(),
    )
    return OnnxFile(serialized(graph), model.own, facts)
