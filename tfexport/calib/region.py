"""The part of a graph that runs in eight bits: one stretch from the image to the heads, with few ways in and out."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import onnx_ir as ir

from tfexport.artifact.quantization import LayerScales
from tfexport.calib.formats import NumberFormat
from tfexport.calib.fusions import destinations, moves
from tfexport.calib.layers import (
    ACTIVATIONS,
    Activation,
    Layer,
    Reader,
    convolution_of,
    find_layers,
    find_readers,
    last_layers,
)
from tfexport.core.errors import BadInput
from tfexport.graph.editing import inputs, shape
from tfexport.graph.naming import matches, require_matches

_WIDE = 16  # channels. Narrower matrix products gain nothing, and FP8 has no kernels for narrower convolutions
_GATE = 8  # a layer that reads fewer channels than this, and not the image, is a gate's


@dataclass(frozen=True, eq=False)
class Group:
    """The readers of tensors that a Concat, Split or pool ties together. They have one scale."""

    readers: tuple[Reader, ...]

    @property
    def layers(self) -> list[Layer]:
        return [it for it in self.readers if isinstance(it, Layer)]

    @property
    def sources(self) -> list[Activation]:
        return list(dict.fromkeys(source for reader in self.readers for source, _ in reader.parts))


class Region:
    def __init__(self, model: ir.Model, floats: Collection[str], number_format: NumberFormat) -> None:
        found = find_readers(model)
        layers = [it for it in found if isinstance(it, Layer)]
        self.layers = [it for it in layers if it.name not in floats and _suits(it, it is layers[0], number_format)]
        if not self.layers:
            raise BadInput(
                "no layer is left to quantize: all are pinned, in FP32, or too narrow.",
                "Pin fewer with --keep-float, or use --fp16.",
            )
        others = [it for it in found if not isinstance(it, Layer) and number_format.uniform]
        self._readers = {(it.node, it.operand): it for it in (*self.layers, *others)}
        self._joints = [it for it in others if self._ends(it.node) is not None]
        self.groups = _grouped([*self.layers, *self._joints], model.graph)

    @cached_property
    def needs(self) -> dict[Layer, set[Reader]]:
        """For each convolution that can write eight bits, the readers that must take them as they are."""
        convolutions = (it for it in self.layers if it.node.op_type == "Conv")
        return {it: ends for it in convolutions if (ends := self._ends(it.node)) is not None}

    def without_idle(self, scales: Mapping[str, LayerScales]) -> dict[str, LayerScales]:
        """A pool or a residual is quantized only where the layers around it are. Elsewhere it would just add noise."""
        kept = dict(scales)
        for joint in reversed(self._joints):
            needed = [it.name for it in self._ends(joint.node) or ()]
            useful = all(name in kept and not kept[name].gain for name in needed)
            if joint.node.op_type == "Add":
                branch = self._readers.get((convolution_of(inputs(joint.node)[1 - joint.operand]), 0))  # type: ignore[arg-type]
                useful = useful and branch is not None and branch.name in kept
            if not useful:
                kept.pop(joint.name, None)
        return kept

    def _ends(self, node: ir.Node) -> set[Reader] | None:
        """None if anything reads its result that cannot be quantized."""
        uses = destinations(node.outputs[0], self._readers.__contains__, ACTIVATIONS)
        readers = {self._readers[it] for it in uses if it in self._readers}
        return readers if len(readers) == len(uses) else None


def share_of(layers: Collection[Layer]) -> float:
    return math.fsum(layer.share for layer in layers)


def class_layers(model: ir.Model, classes: int) -> list[str]:
    """The convolutions that give the scores. Nothing averages their errors away, which move a whole class one way."""
    last = {it for it in last_layers(model.graph) if it.op_type == "Conv" and shape(it.outputs[0])[1] == classes}
    return [it.name for it in find_layers(model) if it.node in last]


def pinned_by(globs: Sequence[str], model: ir.Model, layers: Sequence[Layer]) -> list[str]:
    require_matches(globs, model, [layer.name for layer in layers])
    return [layer.name for layer in layers if matches(layer.name, globs)]


def _suits(layer: Layer, first: bool, number_format: NumberFormat) -> bool:
    """Gates, such as squeeze-and-excitation, are tiny and lie off the way: eight bits would only add noise there."""
    if layer.node.op_type == "MatMul" or not number_format.uniform:
        return layer.groups == 1 and min(shape(layer.node.inputs[1])[:2]) >= _WIDE
    _, channels, *sides = shape(layer.input)
    return math.prod(sides) > 1 and (first or channels >= _GATE)


def _grouped(readers: Sequence[Reader], graph: ir.Graph) -> list[Group]:
    """In the order of their first layers."""
    tied: dict[ir.Value, set[ir.Value]] = {}
    for node in filter(moves, graph):
        values = [*(inputs(node) if node.op_type == "Concat" else inputs(node)[:1]), *node.outputs]
        if len(shape(values[0])) == 4:
            together = set().union(*(tied.get(it, {it}) for it in values))
            tied.update(dict.fromkeys(together, together))
    members: dict[frozenset[ir.Value], list[Reader]] = {}
    for reader in readers:
        members.setdefault(frozenset(tied.get(reader.input, {reader.input})), []).append(reader)
    return [Group(tuple(it)) for it in members.values()]
