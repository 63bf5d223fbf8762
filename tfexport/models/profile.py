"""Where PyTorch's time goes, layer by layer and inside each Transformer block."""

import contextlib
import statistics
import time
from collections import defaultdict
from collections.abc import Sequence

import torch

from tfexport.models.torch_runner import TorchRunner

_BLOCK_PARTS = ("conv_in", "conv_qkv", "proj", "norm1", "ffn", "norm2")


def module_times(runners: Sequence[TorchRunner], rounds: int) -> list[dict[str, tuple[str, float]]]:
    """For each runner, each module's class and median milliseconds. Runners take turns."""
    samples = [[_one_pass(runner) for runner in runners] for _ in range(rounds)]
    tables = []
    for passes in zip(*samples, strict=True):
        tables.append(
            {name: (kind, statistics.median(it[name][1] for it in passes)) for name, (kind, _) in passes[0].items()}
        )
    return tables


@torch.no_grad()
def _one_pass(runner: TorchRunner) -> dict[str, tuple[str, float]]:
    def now() -> float:
        if runner.on_gpu:
            torch.cuda.synchronize(runner.device)
        return time.perf_counter() * 1e3

    layers = dict(runner.network.named_children())
    if (body := layers.pop("model", None)) is not None:
        layers |= {f"model.{name}": layer for name, layer in body.named_children()}
    blocks = {name: layer for name, layer in layers.items() if name in runner.transformer_blocks}
    parts = {
        f"{name}.{part}": module
        for name, block in blocks.items()
        for part, module in block.named_modules()
        if part.removeprefix("later_layers.").isdecimal() or part in _BLOCK_PARTS
    }
    spent: dict[str, float] = defaultdict(float)
    with contextlib.ExitStack() as hooks, runner.running():
        for name, module in {**layers, **parts}.items():
            hooks.enter_context(
                module.register_forward_pre_hook(lambda *_, name=name: spent.update({name: spent[name] - now()}))
            )
            hooks.enter_context(
                module.register_forward_hook(lambda *_, name=name: spent.update({name: spent[name] + now()}))
            )
        runner.network(runner.network_input())

    times = {name: (type({**layers, **parts}[name]).__name__, value) for name, value in spent.items()}
    for name in blocks:  # attention is no module of its own: it is what the parts leave over
        inside = sum(spent[part] for part in parts if part.startswith(f"{name}."))
        times[f"{name}.attention"] = "softmax attention", spent[name] - inside
    return times
