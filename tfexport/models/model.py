"""What a family of PyTorch models supplies besides. Tracing and the reference know a model by this alone."""

from contextlib import AbstractContextManager
from typing import Protocol

from torch import Tensor, nn

from tfexport.artifact.contract import Contract
from tfexport.models.layouts import Decoded
from tfexport.models.original import Original


class Model(Original, Protocol):
    @property
    def network(self) -> nn.Module:
        """As it was trained, in FP32 and in eval mode. Its modules' names are those of reports and --keep-float."""

    def running(self) -> AbstractContextManager[None]:
        """Its code is to run inside this."""

    def predict(self, planes: Tensor) -> Decoded:
        """The network's own answer, which is the reference of every check."""

    def deployed(self) -> "Model":
        """A copy as its framework would run it, to be timed."""

    def traceable(self, contract: Contract) -> nn.Module:
        """A module from the contract's input to its predictions. It holds a copy of the network as `network`."""

    def keeps_its_output(self, module: str) -> bool:
        """Whether a module of that copy still gives what it gives in the network."""
