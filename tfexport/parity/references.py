"""The original model behind the runner interface, whether PyTorch or ONNX Runtime computes it."""

from typing import TYPE_CHECKING, cast

from tfexport.artifact.contract import Contract
from tfexport.artifact.foreign import ForeignContract
from tfexport.core.options import GraphOptions
from tfexport.models.imported.base import OnnxModel
from tfexport.models.imported.reference import GraphReference
from tfexport.models.original import Original

if TYPE_CHECKING:
    from tfexport.models.model import Model
    from tfexport.models.torch_runner import TorchRunner


def open_reference(model: Original, contract: Contract) -> "GraphReference | TorchRunner":
    if isinstance(model, OnnxModel):
        return model.reference(contract)
    from tfexport.models.torch_runner import TorchRunner

    if isinstance(contract, ForeignContract):  # its tensors are another tool's
        contract = model.contract(GraphOptions(contract.size, 1, contract.precision))
    return TorchRunner.reference(cast("Model", model), contract)
