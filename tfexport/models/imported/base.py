"""What the two kinds of ONNX file have in common, as models."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

import numpy as np

from tfexport.artifact.contract import Contract
from tfexport.artifact.manifest import Source
from tfexport.core.images import Image
from tfexport.core.options import GraphOptions, Size
from tfexport.models.imported.reference import GraphReference


class OnnxModel(ABC):
    source: Source
    own: Contract  # the file's, as it was exported
    trained, recorded_score, keeps_proportions, head_name = True, None, False, "the head"
    transformer_blocks: Sequence[str] = ()
    notes: Sequence[str] = ()

    @property
    def usual_size(self) -> Size:
        return self.own.size

    training_size = usual_size

    @property
    def size_multiple(self) -> int:
        return self.own.preprocessing.size_multiple

    @abstractmethod
    def contract(self, options: GraphOptions) -> Contract: ...

    @abstractmethod
    def reference(self, contract: Contract) -> GraphReference:
        """The file's own graph in FP32, for an artifact of this contract."""

    def unmerged(self) -> "OnnxModel":
        return self

    def explain(self, contract: Contract, image: Image, output: np.ndarray) -> None:
        return None
