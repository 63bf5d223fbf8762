"""A loaded YOLO network, behind the protocol of `models.model`."""

import contextlib
import copy
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from tfexport.artifact.contract import Contract
from tfexport.artifact.fitting import contract_for
from tfexport.artifact.manifest import Source
from tfexport.core.errors import BadInput
from tfexport.core.images import Image
from tfexport.core.options import DEFAULT_SIDE, DEFAULT_SIZE, GraphOptions, Size
from tfexport.models.code.devices import OnTheCpu
from tfexport.models.code.results import scratch_copy
from tfexport.models.code.selections import Selections
from tfexport.models.layouts import Decoded
from tfexport.models.yolo import recorded, releases
from tfexport.models.yolo.deploying import deploy
from tfexport.models.yolo.heads.kind import HeadKind
from tfexport.models.yolo.mistakes import recognise
from tfexport.models.yolo.own_layers import made_as
from tfexport.models.yolo.traced import ExportedNetwork
from tfexport.models.yolo.transforms import Transforms
from tfexport.models.yolo.trial import Trial
from tfexport.models.yolo.user_code import Code

_CLASSIFIER_SIDE = 224
_BRANCHES = {
    True: "The one-to-one branch, which needs no NMS. Ultralytics' default is the other: --branch one-to-many.",
    False: "The one-to-many branch, with NMS, as is Ultralytics' default. The other is --branch one-to-one.",
}


@dataclass(frozen=True)
class YoloModel:
    network: Any  # an Ultralytics model in FP32 and eval mode, otherwise as it was saved
    code: Code
    trial: Trial | None  # None if it runs neither at a small size nor at its own
    kind: HeadKind
    source: Source
    trained: bool
    channels: int
    transforms: Transforms = field(default_factory=Transforms)  # a classifier's
    recorded_size: Any = None  # as it was saved
    recorded_score: float | None = None  # box mAP50-95 or top-1 on its own validation images, from 0 to 100
    merges_blocks: bool = True

    @property
    def head(self) -> Any:
        return self.network.model[-1]

    @property
    def transformer_blocks(self) -> list[str]:
        return [
            name
            for name, module in self.network.named_modules()
            if hasattr(module, "conv_qkv") and type(module).__name__ == "TransformerBlock"
        ]

    @property
    def size_multiple(self) -> int:
        return max(32, *self.kind.describe(self.head).strides, 0)

    @property
    def training_size(self) -> Size | None:
        """Rounded up to the stride, as Ultralytics does. None if the checkpoint does not say."""
        if self.transforms.size is None and self.recorded_size is None:
            return None
        size = self.transforms.size or recorded.parse_size(self.recorded_size)
        if size is None:
            raise BadInput(
                f"{self.source.name} records {self.recorded_size!r} as its training size, which cannot be built.",
                "Pass --imgsz.",
            )
        return size.fitted_to(size, self.size_multiple)

    @property
    def usual_size(self) -> Size:
        """What to build when no size is asked for."""
        side = _CLASSIFIER_SIDE if self.kind.describe(self.head).task == "classify" else DEFAULT_SIDE
        return self.training_size or Size(side, side)

    @property
    def keeps_proportions(self) -> bool:
        return self.kind.preprocessing(self.kind.describe(self.head), DEFAULT_SIZE).resize != "stretch"

    def predict(self, planes: Tensor) -> Decoded:
        with self.running():
            return self.kind.read(self.head, self.network(planes.contiguous()))

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        moved = self.trial and self.trial.names_a_gpu and not next(self.network.parameters()).is_cuda
        with self.code.active(), OnTheCpu() if moved else contextlib.nullcontext():
            yield

    @torch.no_grad()
    def answer(self, image: Tensor, network: Any = None) -> list[Tensor]:
        """Of this network or another form of it, which is left as it is."""
        with self.running():
            copied = scratch_copy(self.network if network is None else network)
            return self.kind.read(copied.model[-1], copied(image.clone())).tensors()

    @property
    def has_stock_head(self) -> bool:
        return self.code.checkout is None and self.code.is_stock(type(self.head))

    @property
    def notes(self) -> list[str]:
        notes = [f"Run with the code of {self.code.title}."] * bool(self.code.checkout or self.code.imports)
        if releases.has_branch(self.head, True) and releases.has_branch(self.head, False):
            notes.append(_BRANCHES[self.head.nms_free])
        return notes + ([] if self.trained else made_as(self.network)) + self._deployed[1]

    @cached_property
    def _deployed(self) -> tuple[Any, list[str]]:
        if (trial := self.trial) is None:
            return self.network, []
        choosing: Callable[[], Any] = contextlib.nullcontext
        if self.kind.describe(self.head).top_k:  # rounding reorders it, so each form takes the original's queries
            with Selections() as original:
                self.answer(trial.image)
            choosing = partial(Selections, [it.numpy() for it in original.picked])

        def answer(network: nn.Module) -> list[Tensor]:
            with choosing():
                return self.answer(trial.image, network)

        with self.running():
            return deploy(self.network, answer, self.merges_blocks)

    @property
    def head_name(self) -> str:
        return f"model.{len(self.network.model) - 1}"

    def deployed(self) -> "YoloModel":
        """With BatchNorm folded, as Ultralytics predicts."""
        network = copy.deepcopy(self._deployed[0])
        releases.forget_anchors(network.model[-1])  # they may be for another device and precision
        return replace(self, network=network)

    def unmerged(self) -> "YoloModel":
        return replace(self, merges_blocks=False)

    def traceable(self, contract: Contract) -> nn.Module:
        return ExportedNetwork(self._deployed[0], self.kind, contract, self.trial.image if self.trial else None)

    def keeps_its_output(self, module: str) -> bool:
        """With BatchNorm folded in, a `conv` no longer gives what it gives in PyTorch; its parent does."""
        return not module.endswith((".conv", ".act")) and module in self._module_names

    @cached_property
    def _module_names(self) -> set[str]:
        return {name for name, _ in self.network.named_modules(remove_duplicate=False)}

    def explain(self, contract: Contract, image: Image, output: np.ndarray) -> str | None:
        return recognise(self, contract, image, output)

    def contract(self, options: GraphOptions) -> Contract:
        head = self.kind.describe(self.head)
        preprocessing = self.transforms.at(options.size, self.kind.preprocessing(head, options.size))
        names = getattr(self.network, "names", None)
        return contract_for(options, self.source.name, head, preprocessing, names, self.channels, self.trained)
