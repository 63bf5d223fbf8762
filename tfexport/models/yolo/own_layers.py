"""A user's class in a model YAML. Ultralytics' parser builds a placeholder, and the class then takes its place."""

import copy
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from ultralytics.nn import tasks

from tfexport.core.errors import BadInput
from tfexport.models.code.blame import blame
from tfexport.models.code.results import scratch_copy, tensors_in
from tfexport.models.yolo import arguments, releases
from tfexport.models.yolo.trial import input_channels

_SIDE = 256  # at which Ultralytics measures the strides
_HOW = "docs/forks.md says how a class is given its channels."


@dataclass(frozen=True)
class OwnLayers:
    config: dict[str, Any]  # with placeholders
    layers: dict[int, nn.Module]

    @classmethod
    def of(cls, config: dict[str, Any], classes: dict[int, type[nn.Module]], name: str) -> "OwnLayers":
        """One after another, since each is told the channels that reach it."""
        own = cls(copy.deepcopy(config), {})
        rows = [*own.config["backbone"], *own.config["head"]]
        for index, kind in classes.items():
            row, call, is_head = rows[index], kind.__name__, index == len(rows) - 1
            try:
                given = own._input_of(row[0], rows[:index], is_head)
                calls = arguments.calls(kind, row[1], row[3], _channels(given), config)
                call += f"({', '.join(f'{key}={it!r}' for key, it in calls[0].items())})"
                layer = _make(kind, calls)
                row[1:] = [1, "Detect", ["nc"]] if is_head else _placeholder(layer, given, row, config)
            except Exception as error:  # the user's own code
                raise BadInput(f"layer {index} of {name}, {call}, fails: {blame(error)}", _HOW) from error
            size = sum(it.numel() for it in layer.parameters())
            vars(layer).update(i=index, f=row[0], type=kind.__name__, np=size, made_as=call)
            own.layers[index] = layer
            row[0] = row[0] if is_head else -1
        return own

    def network(self, task: str) -> Any:
        """Its constructor runs the layers as soon as it has them, so they are swapped as they are assigned."""
        stock, layers = releases.model_class(tasks, task), self.layers

        class Swapping(stock):  # type: ignore[misc, valid-type]
            def __setattr__(self, name: str, value: Any) -> None:
                if name == "model":
                    _put_in(value, layers)
                super().__setattr__(name, _saved_outputs(self.model) if name == "save" else value)

        network = Swapping(self.config, ch=input_channels(self.config), verbose=False)
        network.__class__ = stock
        return network

    @torch.no_grad()
    def _input_of(self, sources: int | list[int], rows: list[Any], for_head: bool) -> Any:
        image = torch.zeros(1, input_channels(self.config), _SIDE, _SIDE)
        # The parser tells the heads, through their class, which generation the layers before them are of.
        rows = [*rows, *[[[-1], 1, "Detect", ["nc"]]] * for_head]
        before = tasks.parse_model(copy.deepcopy({**self.config, "backbone": rows, "head": []}), len(image[0]), False)[
            0
        ]
        _put_in(before, self.layers)
        outputs: list[Any] = []

        def read(source: int | list[int]) -> Any:
            return [*map(read, source)] if isinstance(source, list) else (outputs or [image])[source]

        for layer in list(before)[: len(rows) - for_head]:
            outputs.append(scratch_copy(layer).eval()(read(layer.f)))
        return read(sources)


def _make(kind: type[nn.Module], calls: list[dict[str, Any]]) -> nn.Module:
    made = [kind(**it) for it in calls]
    if empty := next((name for name, it in made[0].named_parameters() if not it.numel()), None):
        raise ValueError(f"its {empty} is empty")
    return made[0] if len(made) == 1 else nn.Sequential(*made)


def made_as(network: Any) -> list[str]:
    """How each was called, so that a misread argument shows."""
    return [f"Layer {it.i} is {it.made_as}." for it in network.model if "made_as" in vars(it)]


@torch.no_grad()
def _placeholder(layer: nn.Module, given: Any, row: list[Any], config: dict[str, Any]) -> list[Any]:
    channels = [*tensors_in([scratch_copy(layer).eval()(given)])][-1].shape[1]
    # In the place of a C3k2, a subclass must also lead to YOLO11's head and not to YOLOv8's.
    if releases.builds_on(type(layer), "C3k2") and row[3] and arguments.scaled(row[3][0], config) == channels:
        return [1, "C3k2", row[3][:1]]
    return [1, "Index", [channels]]


def _put_in(layers: nn.Sequential, own: dict[int, nn.Module]) -> None:
    for index, layer in own.items():
        layers[index] = layer


def _saved_outputs(layers: Any) -> list[int]:
    sources = [(layer.i, it) for layer in layers for it in (layer.f if isinstance(layer.f, list) else [layer.f])]
    return sorted(source % index for index, source in sources if source != -1)


def _channels(given: Any) -> Any:
    return given.shape[1] if isinstance(given, Tensor) else [*map(_channels, given)]
