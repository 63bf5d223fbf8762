"""From the bytes of a `.pt` file to its network, or to a message that says what the file is."""

import io
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from tfexport.core.errors import BadInput, summary
from tfexport.models.checkpoints.records import OLD_FORMAT, read_records
from tfexport.models.checkpoints.restoring import UnknownLayer, restore
from tfexport.models.code.blame import blame
from tfexport.models.transformer import TransformerBlock
from tfexport.models.yolo.user_code import PATCHED_BLOCK, Code

_WANTED = "Pass the best.pt or last.pt that Ultralytics wrote in training."
_COPY_AGAIN = "Copy or download it again."


@dataclass(frozen=True)
class Checkpoint:
    name: str
    records: Any
    classes: tuple[str, ...]  # every name that it holds

    @classmethod
    def read(cls, data: bytes, name: str) -> "Checkpoint":
        if not data.startswith(OLD_FORMAT):
            _require_intact_archive(data, name)
        try:
            return cls(name, *read_records(data))
        except Exception as error:  # a pickle can fail in any way
            raise BadInput(f"{name} is damaged, or holds code that is not run: {summary(error)}.", _WANTED) from error

    @property
    def version(self) -> object:
        """Of the Ultralytics that wrote it."""
        return self.records.get("version") if isinstance(self.records, dict) else None

    def open(self, code: Code) -> tuple[nn.Module, Mapping[str, Any]]:
        """The network, and all that was saved with it."""
        try:
            content = restore(self.records, code)
            network = _network_in(content, self.name)
            prepare(network)
        except BadInput:
            raise
        except Exception as error:
            raise BadInput(f"{self.name} cannot be opened with {code.title}: {blame(error)}", _WANTED) from error
        if not all(_is_our_block(it) for it in network.modules() if type(it) is TransformerBlock):
            raise missing_code(self.name, [PATCHED_BLOCK], code)
        for key in _not_finite(network):
            raise BadInput(
                f"{self.name} has NaN or infinite values in {key}.",
                "Training diverged or overflowed FP16 there. Use an earlier epoch's checkpoint.",
            )
        return network, content if isinstance(content, Mapping) else {}


def read_checkpoint(data: bytes, name: str, code: Code | None = None) -> tuple[nn.Module, Mapping[str, Any]]:
    """With every layer known."""
    with (code := code or Code()).active():
        network, content = Checkpoint.read(data, name).open(code)
    if unknown := unknown_layers(network):
        raise missing_code(name, unknown, code)
    return network, content


def unknown_layers(network: nn.Module) -> list[str]:
    return sorted({it.pickled_name for it in network.modules() if isinstance(it, UnknownLayer)})


def missing_code(name: str, classes: list[str], code: Code) -> BadInput:
    absent = {it.partition(".")[0] for it in classes} & {
        "einops",
        "timm",
        *(code.checkout.folder.missing if code.checkout else ()),
    }
    if absent:
        remedy = f"Install {' and '.join(sorted(absent))}, in the version that it was trained with."
    elif any(it.startswith("models.") for it in classes) and not code.checkout:
        remedy = "Pass the checkout of YOLOv5, v7 or v9 that it was trained in: --import DIR."
    else:
        remedy = "Pass the fork that it was trained in, or the file that defines them: --import DIR_OR_FILE."
    return BadInput(
        f"{name} needs code that neither PyTorch nor {code.title} supplies: {', '.join(classes)}.",
        f"{remedy} No code from a checkpoint is ever run.",
    )


def prepare(network: nn.Module) -> None:
    """Not with its own `float`: a fork's may expect another release of PyTorch, or parts that this network lacks."""
    if "criterion" in network._modules:
        del network.criterion
    for layer in network.modules():
        layer.training = False
        for holder in (layer._parameters, layer._buffers, vars(layer)):
            for tensor in holder.values():
                if isinstance(tensor, torch.Tensor) and tensor.is_floating_point():
                    tensor.data = tensor.data.float().contiguous()  # a layer's view() fails on channels-last maps


def _not_finite(network: nn.Module) -> Iterator[str]:
    """A mask may hold infinities, and so may the counters that thop leaves."""
    for name, layer in network.named_modules():
        is_norm = isinstance(layer, nn.modules.batchnorm._NormBase)
        statistics = [it for it in layer.named_buffers(name, recurse=False) if is_norm and "running_" in it[0]]
        yield from (
            key for key, it in [*layer.named_parameters(name, recurse=False), *statistics] if not it.isfinite().all()
        )


def _is_our_block(block: nn.Module) -> bool:
    """A block with other parts has another forward pass, and must not be run as ours."""
    parts = {name for name, _ in block.named_children()} - {"later_layers"}
    own_tensors = [*block.parameters(recurse=False), *block.buffers(recurse=False)]
    return parts == {"conv_in", "conv_qkv", "dropout", "proj", "ffn", "norm1", "norm2"} and not own_tensors


def _require_intact_archive(data: bytes, name: str) -> None:
    if not data:
        raise BadInput(f"{name} is empty.", _COPY_AGAIN)
    if data.startswith(b"version https://git-lfs"):
        raise BadInput(f"{name} is a Git LFS pointer, not the checkpoint itself.", "Run `git lfs pull`.")
    if data.lstrip().startswith(b"<"):
        raise BadInput(f"{name} is a web page, not a checkpoint.", "Download the file itself, by its raw link.")
    if not data.startswith(b"PK"):
        raise BadInput(f"{name} is not a PyTorch checkpoint: those are zip archives.", _WANTED)
    try:
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            entries = {entry.rpartition("/")[2] for entry in archive.namelist()}
            damaged = archive.testzip() if "data.pkl" in entries else None
    except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, ValueError) as error:
        raise BadInput(f"{name} is truncated or damaged: its zip archive cannot be read.", _COPY_AGAIN) from error
    if "data.pkl" not in entries:
        raise BadInput(f"{name} is a zip archive, but not a PyTorch checkpoint.", f"Unpack it. {_WANTED}")
    if "constants.pkl" in entries:
        raise BadInput(f"{name} is a TorchScript export, not a checkpoint.", _WANTED)
    if damaged:
        raise BadInput(f"{name} is damaged: the checksum of {damaged} is wrong.", _COPY_AGAIN)


def _network_in(content: Any, name: str) -> nn.Module:
    candidates = [content.get("ema"), content.get("model")] if isinstance(content, Mapping) else [content]
    if isinstance(content, Mapping) and content.get("modelopt") is not None:
        raise BadInput(
            f"{name} comes from quantization-aware training, whose scales would be lost.",
            "Pass the floating-point checkpoint.",
        )
    for candidate in candidates:
        if isinstance(candidate, nn.Module):
            return _unwrapped(candidate)
    if _has_tensors(content):
        raise BadInput(f"{name} is a state dict: weights without the network that they belong to.", _WANTED)
    raise BadInput(f"{name} holds no network under 'ema' or 'model'.", _WANTED)


def _unwrapped(network: nn.Module) -> nn.Module:
    """People also save the whole `YOLO` object, or the DataParallel around a network."""
    inner = network._modules.get("model") or network._modules.get("module")
    wraps = isinstance(network, UnknownLayer) and inner is not None and not isinstance(inner, nn.Sequential)
    return _unwrapped(inner) if wraps and inner else network


def _has_tensors(content: Any, depth: int = 2) -> bool:
    if not isinstance(content, Mapping) or not depth:
        return False
    return any(isinstance(value, torch.Tensor) or _has_tensors(value, depth - 1) for value in content.values())
