"""A loaded network, and what export needs to know about it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from ultralytics.nn.modules import Detect

from tfexport.contract import Contract, Head
from tfexport.errors import BadInput
from tfexport.files import digest, read_bytes
from tfexport.manifest import Source
from tfexport.models import architecture, heads, user_code
from tfexport.models.checkpoint import read_network
from tfexport.models.heads.kind import Decoded, HeadKind
from tfexport.models.transformer import TransformerBlock
from tfexport.models.untrained import untrained_network
from tfexport.options import DEFAULT_SIDE, GraphOptions, Layout
from tfexport.sources import ModelSource

_CLASSIFIER_SIDE = 224


@dataclass(frozen=True)
class Model:
    network: Any  # an Ultralytics model in FP32 and eval mode, otherwise as it was saved
    kind: HeadKind
    source: Source
    trained: bool

    @property
    def head(self) -> Any:
        return self.network.model[-1]

    @property
    def transformer_blocks(self) -> list[str]:
        return [name for name, module in self.network.named_modules() if isinstance(module, TransformerBlock)]

    @property
    def stride(self) -> int:
        return max(32, *self.kind.describe(self.head).strides, 0)

    @property
    def usual_side(self) -> int:
        """A detector finds objects at any size, but a classifier needs the one that it was trained at."""
        if self.kind.describe(self.head).task != "classify":
            return DEFAULT_SIDE
        arguments = getattr(self.network, "args", None)
        side = arguments.get("imgsz") if isinstance(arguments, Mapping) else getattr(arguments, "imgsz", None)
        return -(-side // 32) * 32 if isinstance(side, int) else _CLASSIFIER_SIDE

    def predict(self, planes: Tensor) -> Decoded:
        return self.kind.read(self.head, self.network(planes))

    def contract(self, options: GraphOptions) -> Contract:
        head = self.kind.describe(self.head)
        options.size.require_multiple_of(max(head.strides, default=1))
        _require_suitable(head, options, self.source.name)
        return Contract(
            layout=options.layout,
            frame=(options.frame.height, options.frame.width) if options.frame else None,
            batch=options.batch,
            height=options.size.height,
            width=options.size.width,
            channels=architecture.input_channels(getattr(self.network, "yaml", {})),
            precision=options.precision,
            head=head,
            names=self._names(dict(head.channels)["class"]),
            trained=self.trained,
        )

    def _names(self, count: int) -> tuple[str, ...]:
        names = getattr(self.network, "names", None) or {}
        by_index = {str(key): name for key, name in (names.items() if isinstance(names, Mapping) else enumerate(names))}
        return tuple(str(by_index.get(str(index), index)) for index in range(count))


def load_model(source: ModelSource, imports: Sequence[str] = (), layout: Layout = "native") -> Model:
    if source.path is None:
        sha256, network = None, untrained_network(architecture.built_in_config(source.name), source.name)
    else:
        data = read_bytes(source.path)
        sha256 = digest(data)
        if source.is_checkpoint:
            network = read_network(data, str(source.path), user_code.import_all(imports))
        else:
            network = untrained_network(architecture.file_config(source.path, source.name), str(source.path))
    kind = _prepare_head(network, source.name, layout)
    _require_plain_scaling(network, source.name)
    return Model(network, kind, Source(name=source.name, sha256=sha256, origin=source.origin), source.is_checkpoint)


def _prepare_head(network: nn.Module, name: str, layout: Layout) -> HeadKind:
    layers = getattr(network, "model", None)
    if not isinstance(layers, nn.Sequential) or not len(layers):
        raise BadInput(f"{name} holds a {type(network).__name__}, not an Ultralytics model.", heads.SUPPORTED)
    head: Any = layers[-1]
    kind = heads.kind_of(head, name)
    # Left over from validation or an earlier export: anchors cached in FP16, and output switches.
    vars(head).update(shape=None, export=False, xyxy=False, dynamic=False)
    if isinstance(head, Detect) and getattr(head, "one2one_cv2", None) is not None:
        head.end2end = layout == "native" or head.cv2 is None  # other tools run NMS, and get the branch trained for it
    return kind


def _require_plain_scaling(network: nn.Module, name: str) -> None:
    """A classifier carries its own preprocessing."""
    for step in getattr(getattr(network, "transforms", None), "transforms", ()):
        mean, std = (torch.as_tensor(getattr(step, key, plain)) for key, plain in (("mean", 0), ("std", 1)))
        if (mean != 0).any() or (std != 1).any():
            raise BadInput(
                f"{name} normalizes its input with a mean and deviation of its own, which would be lost.",
                "Fold them into the first convolution, or train with Ultralytics' default transforms.",
            )


def _require_suitable(head: Head, options: GraphOptions, name: str) -> None:
    if head.task != "detect" and (options.nms or options.layout == "deepstream"):
        raise BadInput(
            f"{'--nms' if options.nms else '--layout deepstream'} returns plain boxes only, "
            f"and the task of {name} is {head.task}.",
            "Leave it out.",
        )
    if head.task == "classify" and options.frame:
        raise BadInput(f"{name} is a classifier, whose frames are cropped.", "Leave --letterbox-in-graph out.")
