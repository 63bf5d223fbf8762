"""From ranges to what the graph holds: one scale for a group's tensors and, as a remedy, a gain for each channel.

TensorRT gives a tensor one scale and no zero point, and a YOLO's channels differ in range tenfold. An *equalized*
channel is multiplied by a gain that makes it fill the range, and one that is lopsided, as after SiLU, is also moved by
an offset. The readers' weights and biases undo both. That is more exact, and keeps the quantizer out of the kernel
before it.
"""

import operator
from collections.abc import Mapping, Sequence
from functools import reduce
from typing import Any

import numpy as np

from tfexport.artifact.quantization import LayerScales
from tfexport.calib.formats import LEAST_SCALE, NumberFormat
from tfexport.calib.layers import Activation, Layer
from tfexport.calib.ranges import LARGEST_RATIO, best_ranges, rules
from tfexport.calib.region import Group
from tfexport.calib.statistics import Statistics
from tfexport.core.errors import CheckFailed
from tfexport.graph.editing import Array
from tfexport.graph.ranges import FP16_MAX

_EQUALIZATIONS = (0, 0.25, 0.5, 0.75)

Blocks = Sequence[Mapping[Activation, Statistics]]  # each of other images


def plain(group: Group, blocks: Blocks, number_format: NumberFormat, narrowed: float = 1) -> dict[str, LayerScales]:
    """With nothing between a tensor and its quantizer. The range is `narrowed` by that factor."""
    parts = [Statistics.side_by_side([block[source] for source in group.sources]) for block in blocks]
    if max(it.peak.max() for it in parts) >= FP16_MAX:
        raise CheckFailed(
            f"the input of {group.readers[0].name} overflows FP16 on the calibration images.",
            "Give these images as --data too, and what overflows is kept in FP32.",
        )
    importance = np.concatenate([_importance(source, group.layers) for source in group.sources])
    high = best_ranges(parts, rules([None]), importance if importance.any() else importance + 1, number_format)[1]
    scale = as_scale(narrowed * high.max() / number_format.largest)
    scales = {it.name: LayerScales(signature=it.signature, scale=scale) for it in group.readers}
    for layer in group.layers:
        seen = _seen(layer, blocks)
        drift = _drift(seen.sampled, scale) if number_format.uniform else ()
        scales[layer.name] = LayerScales(signature=layer.signature, scale=scale, mean=halves(seen.mean), drift=drift)
    return scales


def equalized(group: Group, blocks: Blocks, number_format: NumberFormat, narrowed: float = 1) -> dict[str, LayerScales]:
    """For its layers. Its pools and residuals then read the float tensor."""
    sources = dict.fromkeys(source for layer in group.layers for source, _ in layer.parts)
    ranges = {source: _ranges(source, group.layers, blocks, number_format) for source in sources}
    if narrowed < 1:
        limit = number_format.largest * plain(group, blocks, number_format, narrowed)[group.layers[0].name].scale
        ranges = {source: it.clip(-limit, limit) for source, it in ranges.items()}
    widths = np.concatenate([np.ptp(it, axis=0) for it in ranges.values()])
    # Gains only shrink, so weights only grow, and their FP16 scales stay clear of underflow.
    width = max(widths.min(), widths.max() / LARGEST_RATIO, 2 * number_format.largest * LEAST_SCALE)
    scale, scales = as_scale(width / (2 * number_format.largest)), {}
    for layer in group.layers:
        low, high = np.concatenate([ranges[source] for source, _ in layer.parts], axis=1)
        gain = (width / (high - low)).clip(max=1)
        offset = scale * np.rint(-(low + high) / 2 * gain / scale)  # whole steps, so that zero stays exact
        seen = _seen(layer, blocks)
        vectors: dict[str, Any] = {"gain": halves(gain), "offset": halves(offset), "mean": halves(seen.mean)}
        drift = _drift(seen.sampled, scale / np.array(vectors["gain"])[:, None])
        scales[layer.name] = LayerScales(signature=layer.signature, scale=scale, drift=drift, **vectors)
    return scales


def is_cramped(group: Group, blocks: Blocks) -> bool:
    """Whether the generated patterns go further than any image."""
    parts = [block[source] for block in blocks for source in group.sources]
    return bool(max(np.max(it.floor) for it in parts) > max(it.peak.max() for it in parts))


def rounding_noise(layer: Layer, scales: LayerScales) -> float:
    """The squared error in its outputs from rounding its input, to within a factor."""
    return float((layer.importance * np.square(scales.scale / np.array(scales.gain or 1))).sum())


def as_scale(step: float) -> float:
    return float(np.float16(max(step, LEAST_SCALE)))


def halves(values: Array) -> tuple[float, ...]:
    """Rounded to FP16, in the fewest digits that keep that."""
    return tuple(map(float, (values + 0.0).astype(np.float16).astype(str)))


def _uses(source: Activation, layers: Sequence[Layer]) -> list[tuple[Layer, slice]]:
    return [(layer, channels) for layer in layers for it, channels in layer.parts if it == source]


def _importance(source: Activation, layers: Sequence[Layer]) -> Array:
    return sum((layer.importance[channels] for layer, channels in _uses(source, layers)), np.zeros(source.channels))


def _seen(layer: Layer, blocks: Blocks) -> Statistics:
    return Statistics.side_by_side([reduce(operator.add, [block[it] for block in blocks]) for it, _ in layer.parts])


def _drift(sampled: Array, step: Array | float) -> tuple[float, ...]:
    """A channel that is nearly constant rounds the same way everywhere, and no later layer averages that away."""
    steps = sampled.astype(np.float32) / step
    return halves(((np.rint(steps) - steps) * step).mean(axis=1))


def _ranges(source: Activation, layers: Sequence[Layer], blocks: Blocks, number_format: NumberFormat) -> Array:
    uses = _uses(source, layers)
    # A depthwise layer has a scale for each channel, which takes up any gain.
    dense = [layer.weight[:, channels] for layer, channels in uses if layer.groups == 1]
    largest = [(np.abs(weight).max(axis=2), weight.shape[2]) for weight in dense]

    def weight_noise(step: Array) -> float:
        steps = (((it * step).max(axis=1) / number_format.largest, taps) for it, taps in largest)
        return float(sum(np.square(it).sum() / 12 * taps for it, taps in steps))

    candidates = rules(_EQUALIZATIONS, shifted=all(layer.takes_offset for layer, _ in uses))
    parts = [block[source] for block in blocks]
    return np.array(best_ranges(parts, candidates, _importance(source, layers), number_format, weight_noise))
