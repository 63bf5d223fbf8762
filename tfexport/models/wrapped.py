"""A network that is traced as it is. Its family says only how to call it, and how its frames are prepared."""

import contextlib
import copy
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from tfexport.artifact.contract import Contract, Head, Preprocessing
from tfexport.artifact.fitting import contract_for
from tfexport.artifact.manifest import Source
from tfexport.core.errors import BadInput
from tfexport.core.images import Image
from tfexport.core.options import GraphOptions, Size
from tfexport.models.code.blame import blame
from tfexport.models.code.results import noise, scratch_copy
from tfexport.models.code.selections import Selections
from tfexport.models.layouts import Decoded, from_layout, to_outputs
from tfexport.models.operators import InPlainOperators

Call = Callable[[Any, Tensor], Decoded]  # of a network, on images


@dataclass(frozen=True)
class WrappedModel:
    network: nn.Module
    call: Call
    source: Source
    preprocessing: Preprocessing
    names: Mapping[Any, Any] | Sequence[Any] | None
    usual_size: Size
    nms_free: bool
    keeps_proportions: bool
    notes: tuple[str, ...] = ()
    _heads: dict[Size, Head] = field(default_factory=dict)

    trained, recorded_score, transformer_blocks, head_name = True, None, (), "the head"

    @property
    def training_size(self) -> Size:
        return self.usual_size

    @property
    def size_multiple(self) -> int:
        return self.preprocessing.size_multiple

    def contract(self, options: GraphOptions) -> Contract:
        options.size.require_multiple_of(self.size_multiple)
        if options.size not in self._heads:
            self._heads[options.size] = self._head_at(options.size)
        head = self._heads[options.size]
        return contract_for(options, self.source.name, head, self.preprocessing, self.names)

    @torch.no_grad()
    def _head_at(self, size: Size) -> Head:
        try:
            with Selections() as selections:
                decoded = self.call(scratch_copy(self.network), noise(1, 3, size.height, size.width))
        except BadInput:
            raise
        except Exception as error:  # the forward pass may be the user's own code
            raise BadInput(
                f"{self.source.name} does not run in PyTorch at {size}: {blame(error, self.network)}",
                "Give --imgsz the size that it was trained at.",
            ) from error
        _, queries, classes = decoded.classes.shape
        return Head(
            kind=type(self.network).__name__,
            strides=(),
            queries=queries,
            top_k=selections.made,
            channels=(("box", 4), ("class", decoded.class_count or classes)),
            nms_free=self.nms_free,
        )

    def running(self) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()

    def predict(self, planes: Tensor) -> Decoded:
        return self.call(self.network, planes.contiguous())

    def deployed(self) -> "WrappedModel":
        return replace(self, network=copy.deepcopy(self.network))

    def unmerged(self) -> "WrappedModel":
        return self

    def traceable(self, contract: Contract) -> nn.Module:
        return _Exported(scratch_copy(self.network), self.call, contract)

    def keeps_its_output(self, module: str) -> bool:
        return True

    def explain(self, contract: Contract, image: Image, output: np.ndarray) -> None:
        return None


class _Exported(nn.Module):
    def __init__(self, network: nn.Module, call: Call, contract: Contract) -> None:
        super().__init__()
        self.network, self._call, self._contract = network, call, contract

    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        planes = from_layout(images, self._contract).contiguous()
        with InPlainOperators():
            return to_outputs(self._call(self.network, planes), self._contract, self._contract.layout)
