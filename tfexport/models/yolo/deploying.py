"""A network's deployed form: branches merged and BatchNorm folded, by its own code.

That code is rarely tested as the training form is, so each step is kept only if the results stay the same.
"""

import copy
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from tfexport.artifact.manifest import listing
from tfexport.core.errors import summary
from tfexport.models.code.importing import silenced
from tfexport.models.code.results import same, scratch_copy
from tfexport.models.yolo import releases

# These read the BatchNorm of their branches, so they come before the network's `fuse`.
_CONVERTERS = (
    *("switch_to_deploy", "convert_to_deploy", "reparameterize", "reparametrize", "re_parameterize", "reparam"),
    *("structural_reparam", "fuse_repvgg_block", "merge_dilated_branches", "merge_kernel", "to_deploy", "deploy"),
)
_FUSERS = ("fuse_convs", "fuse")  # for the blocks that the network's `fuse` does not know

Answer = Callable[[nn.Module], Any]  # of a network, for one fixed image


@torch.no_grad()
def deploy(network: nn.Module, answer: Answer, blocks: bool = True) -> tuple[Any, list[str]]:
    """A copy, and what to tell the user. Without `blocks`, only the network's own `fuse` is called."""
    converted, kept, notes = Counter[str](), dict[str, list[str]](), []
    with silenced():
        expected = answer(network)
        deployed = _convert_blocks(copy.deepcopy(network), _CONVERTERS * blocks, answer, converted, kept)
        fused: Any = copy.deepcopy(deployed) if converted else deployed
        if fault := _fault(lambda: releases.fuse(fused), lambda: same(expected, answer(fused))):
            notes.append(f"The network's fuse() {fault}, so BatchNorm was folded in the graph instead.")
            fused = deployed if converted else copy.deepcopy(network)
        fused = _convert_blocks(fused, _FUSERS * blocks, answer, converted, kept)
    if converted:
        counts = ", ".join(f"{count} {name}" for name, count in converted.items())
        notes.append(f"In their deployed form, checked against the training form: {counts}.")
    notes += [f"Left in training form, since {why}: {listing(names)}." for why, names in kept.items()]
    return fused, notes


def _convert_blocks(
    network: Any, methods: Sequence[str], answer: Answer, converted: Counter[str], kept: dict[str, list[str]]
) -> Any:
    blocks = dict(_convertible(network, methods))
    calls = _record_calls(network, blocks, answer) if blocks else {}
    for name, (block, method) in blocks.items():
        # The conversion of an outer block may have taken this one in.
        if name not in calls or _make_up(dict(network.named_modules()).get(name)) != _make_up(block):
            continue
        trial = [copy.deepcopy(block)]
        arguments, options, expected = calls[name]
        fault = _fault(
            lambda: trial.append(_converted(trial[0], method)),  # noqa: B023
            lambda: same(expected, scratch_copy(trial[1])(*arguments, **options)),  # noqa: B023
        )
        if fault:
            kept.setdefault(f"{type(block).__name__}.{method}() {fault}", []).append(name)
        elif _make_up(trial[1]) != _make_up(block):
            converted[type(block).__name__] += 1
            network.set_submodule(name, trial[1])
    return network


def _convertible(network: Any, methods: Sequence[str]) -> Iterator[tuple[str, tuple[nn.Module, str]]]:
    for name, block in network.model.named_modules(prefix="model"):
        method = next((it for it in methods if callable(getattr(type(block), it, None))), None)
        unfused = (
            block is not network.model[-1] and any(isinstance(it, nn.BatchNorm2d) for it in block.modules())
            if method in _FUSERS
            else True
        )
        if method and unfused:
            yield name, (block, method)


def _record_calls(network: nn.Module, blocks: dict[str, Any], answer: Answer) -> dict[str, list[Any]]:
    """What each block took and gave. They are copies, since layers work in place."""
    calls: dict[str, list[Any]] = {}
    watched = scratch_copy(network)
    for name in blocks:
        block = watched.get_submodule(name)
        block.register_forward_pre_hook(
            lambda _, *given, name=name: calls.update({name: [*copy.deepcopy(given)]}), with_kwargs=True
        )
        block.register_forward_hook(lambda *seen, name=name: calls[name].append(copy.deepcopy(seen[2])))
    answer(watched)
    return calls


def _converted(block: Any, method: str) -> nn.Module:
    result = getattr(block, method)()
    if isinstance(result, nn.Module) and result is not block:  # as RepViT's blocks do
        vars(result).update({key: vars(block)[key] for key in ("f", "i") if key in vars(block)})
        block = result
    elif method in _FUSERS and hasattr(block, "forward_fuse"):
        block.forward = block.forward_fuse
    converted: nn.Module = block.float().eval().requires_grad_(False)
    return converted


def _make_up(block: nn.Module | None) -> object:
    weights: dict[str, Tensor] = {} if block is None else block.state_dict()
    return type(block), {key: (it.shape, it.double().nan_to_num().sum().item()) for key, it in weights.items()}


def _fault(step: Callable[[], object], holds: Callable[[], bool]) -> str | None:
    try:
        step()
        return None if holds() else "changes the results"
    except Exception as error:  # the user's own code
        return f"fails with {type(error).__name__}: {summary(error).rstrip('.')}"
