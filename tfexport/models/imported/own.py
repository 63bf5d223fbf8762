"""One of our own ONNX files as a model: to be quantized, or for another artifact to be checked against."""

from tfexport.artifact.contract import Contract
from tfexport.artifact.manifest import Source
from tfexport.artifact.onnx_file import OnnxFile
from tfexport.core.errors import BadInput
from tfexport.core.options import GraphOptions
from tfexport.graph.finishing import without_nms
from tfexport.graph.simulation.widening import as_fp32
from tfexport.models.imported.base import OnnxModel
from tfexport.models.imported.reference import GraphReference


class OwnFile(OnnxModel):
    def __init__(self, file: OnnxFile, source: Source) -> None:
        self.file, self.source, self.own = without_nms(file), source, file.contract
        self.trained, self.notes = file.contract.trained, file.facts.notes

    def contract(self, options: GraphOptions) -> Contract:
        frame = options.frame and (options.frame.height, options.frame.width)
        if (options.size, frame) != (self.own.size, self.own.frame):
            takes = "x".join(map(str, self.own.input_shape[1:3]))
            raise BadInput(f"{self.source.name} takes {takes} images alone.", "Use a file of the artifact's own size.")
        return self.file.contract.model_copy(update={"precision": options.precision})

    def reference(self, contract: Contract) -> GraphReference:
        model = as_fp32(self.file.graph())
        names = (str(it.name) for node in model.graph for it in node.outputs if not it.is_graph_output())
        taps = {it: it for it in names if "/" not in it and "[" not in it}
        return GraphReference(model, self.file.contract, taps, f"{self.source.name} in FP32", contract.batch)
