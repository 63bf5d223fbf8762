"""A loaded detector, and what export needs to know about it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch import nn
from ultralytics.nn.modules import Detect

from tfexport.contract import Contract
from tfexport.errors import BadInput
from tfexport.files import digest, read_bytes
from tfexport.manifest import Head, Source
from tfexport.models import architecture, user_code
from tfexport.models.checkpoint import read_network
from tfexport.models.transformer import TransformerBlock
from tfexport.models.untrained import untrained_network
from tfexport.options import GraphOptions
from tfexport.sources import ModelSource

_SUPPORTED = "tfexport takes detectors with the Detect head of YOLOv8, 11 and 12."


@dataclass(frozen=True)
class Model:
    network: Any  # an Ultralytics DetectionModel in FP32 and eval mode, otherwise as it was saved
    source: Source
    trained: bool

    @property
    def head(self) -> Any:
        return self.network.model[-1]

    @property
    def transformer_blocks(self) -> list[str]:
        return [name for name, module in self.network.named_modules() if isinstance(module, TransformerBlock)]

    def describe_head(self) -> Head:
        branches = getattr(self.head, "cv2", None) if isinstance(self.head, Detect) else None
        firsts = [next(it for it in branch.modules() if isinstance(it, nn.Conv2d)) for branch in branches or ()]
        return Head(
            kind=type(self.head).__name__,
            input_channels=tuple(convolution.in_channels for convolution in firsts),
            box_channels=4 * self.head.reg_max if hasattr(self.head, "reg_max") else None,
        )

    def contract(self, options: GraphOptions) -> Contract:
        strides = tuple(int(stride) for stride in self.head.stride)
        options.size.require_multiple_of(max(strides))
        return Contract(
            batch=options.batch,
            height=options.size.height,
            width=options.size.width,
            channels=architecture.input_channels(getattr(self.network, "yaml", {})),
            precision=options.precision,
            strides=strides,
            names=self._names(),
            trained=self.trained,
        )

    def _names(self) -> tuple[str, ...]:
        names = getattr(self.network, "names", None) or {}
        by_index = {str(key): name for key, name in (names.items() if isinstance(names, Mapping) else enumerate(names))}
        return tuple(str(by_index.get(str(index), index)) for index in range(self.head.nc))


def load_model(source: ModelSource, imports: Sequence[str] = ()) -> Model:
    if source.path is None:
        sha256, network = None, untrained_network(architecture.built_in_config(source.name), source.name)
    else:
        data = read_bytes(source.path)
        sha256 = digest(data)
        if source.is_checkpoint:
            network = read_network(data, str(source.path), user_code.import_all(imports))
        else:
            network = untrained_network(architecture.file_config(source.path, source.name), str(source.path))
    _prepare_head(network, source.name)
    return Model(network, Source(name=source.name, sha256=sha256, origin=source.origin), source.is_checkpoint)


def _prepare_head(network: nn.Module, name: str) -> None:
    layers = getattr(network, "model", None)
    if not isinstance(layers, nn.Sequential) or not len(layers):
        raise BadInput(f"{name} holds a {type(network).__name__}, not an Ultralytics model.", _SUPPORTED)
    head: Any = layers[-1]
    # A user's head is judged by the stock class that it builds on.
    stock = next((kind for kind in type(head).__mro__ if kind.__module__ == Detect.__module__), Detect)
    if stock is not Detect or not all(hasattr(head, part) for part in ("nc", "stride")):
        raise BadInput(f"{name} has a {type(head).__name__} head, which is not supported.", _SUPPORTED)
    if getattr(head, "one2one_cv2", None) is not None:
        raise BadInput(f"{name} has an NMS-free head (YOLOv10, YOLO26), which is not supported.", _SUPPORTED)
    # Left over from validation or an earlier export: anchors cached in FP16, and output switches.
    vars(head).update(shape=None, export=False, xyxy=False, dynamic=False)
