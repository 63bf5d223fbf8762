"""The unmodified PyTorch model behind the runner interface: the reference of every check."""

import numpy as np
import torch
from numpy.typing import NDArray

from tfexport.contract import Contract
from tfexport.errors import BadInput, summary
from tfexport.models.layouts import to_native_output, to_network_input
from tfexport.models.model import Model
from tfexport.runtime.runner import Runner


class TorchRunner(Runner):
    def __init__(self, model: Model, contract: Contract) -> None:
        self._model = model
        self.contract = contract
        self.backend = f"PyTorch {torch.__version__}, FP32, CPU"
        self.input = np.zeros(contract.input_shape, np.uint8)

    def run(self) -> NDArray[np.float32]:
        name = self._model.source.name
        try:
            with torch.no_grad():
                output = to_native_output(self._model.network(to_network_input(torch.from_numpy(self.input))))
        except Exception as error:  # the forward pass may be the user's own code
            raise BadInput(
                f"{name} does not run in PyTorch at {self.contract.size}: {type(error).__name__}: {summary(error)}",
                "Try the size that it was trained at. If it was trained on a patched Ultralytics, install that.",
            ) from error
        if output.shape != self.contract.output_shape:
            raise BadInput(
                f"{name} predicts {output.shape[1]} boxes, but its strides give {self.contract.anchors} cells.",
                "The head must return [batch, 4 + classes, cells], as Detect does.",
            )
        return output.contiguous().numpy()

    def fork(self) -> "TorchRunner":
        return TorchRunner(self._model, self.contract)
