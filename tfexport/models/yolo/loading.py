"""From a checkpoint, a model YAML or a built-in name to a `YoloModel`."""

import contextlib
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import nn

from tfexport.artifact.manifest import Source
from tfexport.core.errors import BadInput
from tfexport.core.files import digest, read_bytes
from tfexport.core.options import DEFAULT_SIZE, LoadOptions
from tfexport.core.sources import ModelSource
from tfexport.models.checkpoints.restoring import NeedsCode, UnknownLayer
from tfexport.models.code.blame import blame
from tfexport.models.code.results import own_copy
from tfexport.models.yolo import architecture, heads, recorded, releases
from tfexport.models.yolo.checkpoint import Checkpoint, missing_code, prepare, unknown_layers
from tfexport.models.yolo.choosing import with_its_code
from tfexport.models.yolo.heads.kind import HeadKind
from tfexport.models.yolo.model import YoloModel
from tfexport.models.yolo.namesakes import Namesakes
from tfexport.models.yolo.transforms import read_transforms
from tfexport.models.yolo.trial import Trial, input_channels, likely_channels, try_out
from tfexport.models.yolo.untrained import untrained_network
from tfexport.models.yolo.unused import require_all_used
from tfexport.models.yolo.user_code import Code


def load_yolo(source: ModelSource, options: LoadOptions) -> YoloModel:
    if source.path is None:
        origin = Source(name=source.name, sha256=None, origin=source.origin)
        return _untrained(architecture.built_in_config(source.name), source.name, origin, options, Code())
    data = read_bytes(source.path)
    origin = Source(name=source.name, sha256=digest(data), origin=source.origin)
    if source.is_checkpoint:
        saved = Checkpoint.read(data, str(source.path))
        opener = partial(_as_trained, saved, origin, options)
        return with_its_code(opener, source.path, options, saved.classes, saved.version)
    config = architecture.file_config(source.path, source.name)
    opener = partial(_untrained, config, str(source.path), origin, options)
    return with_its_code(opener, source.path, options, architecture.classes_in(config))


def _untrained(config: architecture.Config, name: str, source: Source, options: LoadOptions, code: Code) -> YoloModel:
    network: Any = untrained_network(config, name, code)
    kind = _prepared_kind(network, source.name, options, code)
    trial = try_out(network, DEFAULT_SIZE)
    _follow(kind, network.model[-1], trial, source.name)
    return YoloModel(network, code, trial, kind, source, False, input_channels(config))


def _as_trained(saved: Checkpoint, source: Source, options: LoadOptions, code: Code) -> YoloModel:
    network, content = saved.open(code)
    return _tried(network, content, source, options, code, Namesakes(network, code).withdraw)


def load_object(held: Any, source: Source, options: LoadOptions) -> YoloModel:
    """A `YOLO` or `RTDETR` object, or the network in one. Its own classes run it."""
    network = held if isinstance(getattr(held, "model", None), nn.Sequential) else getattr(held, "model", None)
    if not isinstance(network, nn.Module):
        raise BadInput(f"this {source.name} object holds no PyTorch network.", "Pass the path of its .onnx file.")
    prepare(network := own_copy(network))
    content = vars(held).get("ckpt") or {}
    return _tried(network, content, source, options, Code(), lambda _: False)


def _tried(
    network: Any,
    content: Mapping[str, Any],
    source: Source,
    options: LoadOptions,
    code: Code,
    mend: Callable[[Exception], bool],
) -> YoloModel:
    kind = _prepared_kind(network, source.name, options, code)
    with contextlib.suppress(Exception), torch.no_grad():  # the export says why
        network.eval()  # a layer may then cache a table, as LeViT's attention does
    head, size = network.model[-1], recorded.recorded_size(network, content)
    is_stock = code.checkout is None and code.is_stock(type(head))  # another may have other parts under these names
    if is_stock:
        kind.follow_weights(head)

    def repair(error: Exception) -> bool:
        if isinstance(error, NeedsCode):
            raise missing_code(source.name, sorted({str(error), *unknown_layers(network)}), code)
        return mend(error)

    # A network that does not run is left to the export, which says why at the size that was asked for.
    if trial := try_out(network, recorded.parse_size(size) or DEFAULT_SIZE, repair):
        require_all_used(network, trial, code, source.name)
        if is_stock:
            kind.follow_strides(head, trial.strides)
    classifies = _follow(kind, head, trial, source.name) == "classify"
    channels = trial.channels if trial else likely_channels(network)[0]
    transforms = read_transforms(getattr(network, "transforms", None) if classifies else None, channels, source.name)
    score = recorded.recorded_score(content, classifies)
    return YoloModel(network, code, trial, kind, source, True, channels, transforms, size, score)


def _prepared_kind(network: Any, name: str, options: LoadOptions, code: Code) -> HeadKind:
    layers = getattr(network, "model", None)
    if not isinstance(layers, nn.Sequential) or not len(layers):
        inside = f" around a {type(layers).__name__}" * isinstance(layers, nn.Module)
        raise BadInput(f"{name} holds a {type(network).__name__}{inside}, not a YOLO model.", heads.SUPPORTED)
    if isinstance(head := layers[-1], UnknownLayer) or isinstance(network, UnknownLayer):
        raise missing_code(name, unknown_layers(network), code)
    kind = heads.kind_of(head, name)
    releases.reset(network)
    branches = {it: releases.has_branch(head, it) for it in (True, False)}
    branches[False] |= not branches[True]  # a head with one branch
    if options.branch and not branches[options.one_to_one]:
        raise BadInput(f"{name} has no {options.branch} branch.", "Leave --branch out.")
    if branches[True]:
        releases.choose_branch(head, options.one_to_one or not branches[False])
    return kind


def _follow(kind: HeadKind, head: Any, trial: Trial | None, name: str) -> str:
    """Returns the task. A class's name does not say that it has the usual parts."""
    try:
        if trial:
            kind.follow_result(head, trial.result, trial.image.shape[2])
        return kind.describe(head).task
    except Exception as error:
        raise BadInput(
            f"the {type(head).__name__} head of {name} is of another make-up than usual: {blame(error)}",
            "Pass the code that it was trained with: --import DIR. docs/forks.md says what a head must return.",
        ) from error
