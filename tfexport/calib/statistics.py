"""What each channel of each source holds on real images, in memory that does not grow with their number."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from tfexport.artifact.contract import Contract
from tfexport.calib.layers import Activation
from tfexport.core.prefetch import ahead
from tfexport.data.feed import Batch
from tfexport.graph.editing import Array, shape
from tfexport.graph.probe import Probe, after, values_by_name
from tfexport.graph.simulation.widening import as_fp32
from tfexport.parity.agreement import CONFIDENT
from tfexport.runtime.layouts import prediction

# A magnitude's bin is the top bits of its FP16 form: eight bins to the octave, and no range to know beforehand.
_DROPPED_BITS = 7
BINS = 248
EDGES = (np.arange(BINS + 1, dtype=np.uint16) << _DROPPED_BITS).view(np.float16).astype(np.float64).clip(max=65504)
_LARGEST_BITS = (BINS << _DROPPED_BITS) - 1  # 65504
_WINDOW = 4
_GRID = 8  # places along each side of a map, at which values are sampled
_SAMPLED = 512  # of each channel, in a set of images


@dataclass
class Statistics:
    """One row for each channel. Those of two sets of images add up to those of their union."""

    images: int
    low: float  # of the whole tensor; at most 0
    peak: Array  # the largest magnitude
    means: Array  # summed over the images
    # Of the largest magnitude in each small window. That is cheap, and it weighs peaks, which are the objects.
    histogram: Array
    sampled: Array  # [channels, places]: some of the values themselves
    floor: Array | float = 0  # the peak on generated patterns, below which no range is set

    @classmethod
    def empty(cls, channels: int) -> "Statistics":
        histogram, sampled = np.zeros((channels, BINS), np.float32), np.zeros((channels, 0), np.float16)
        return cls(0, 0, np.zeros(channels), np.zeros(channels), histogram, sampled)

    def add(self, images: int, low: Array, means: Array, peaks: Array) -> None:
        """Count one batch. A short one repeats its images, so it weighs only as many as it has."""
        channels, bits = len(self.peak), np.minimum(peaks.view(np.uint16), _LARGEST_BITS)
        self.images += images
        self.low = min(self.low, float(low))
        self.peak = np.maximum(self.peak, bits.max(axis=(0, 2, 3)).view(np.float16))
        self.means += images * means.mean(axis=0).ravel()
        bins = (bits >> _DROPPED_BITS) + BINS * np.arange(channels).reshape(-1, 1, 1)
        self.histogram += images * np.bincount(bins.ravel(), minlength=channels * BINS).reshape(channels, BINS)

    def sample(self, values: Array, count: int) -> None:
        """Keep about that many places of one batch, and other ones of the next."""
        places = np.moveaxis(values, 1, 0).reshape(len(self.peak), -1)
        chosen = np.random.default_rng(self.images).permutation(places.shape[1])[:count]
        self.sampled = np.concatenate([self.sampled, places[:, chosen]], axis=1)

    def __add__(self, other: "Statistics") -> "Statistics":
        return Statistics(
            self.images + other.images,
            min(self.low, other.low),
            np.maximum(self.peak, other.peak),
            self.means + other.means,
            self.histogram + other.histogram,
            np.concatenate([self.sampled, other.sampled], axis=1),
            np.maximum(self.floor, other.floor),
        )

    @classmethod
    def side_by_side(cls, parts: Sequence["Statistics"]) -> "Statistics":
        """Of several tensors on the same images, as if a Concat had joined them."""
        least = min(it.sampled.shape[1] for it in parts)
        columns = ((it.peak, it.means, it.histogram, it.sampled[:, :least], it.floor + 0 * it.peak) for it in parts)
        return cls(parts[0].images, min(it.low for it in parts), *map(np.concatenate, zip(*columns, strict=True)))

    @property
    def mean(self) -> Array:
        return self.means / self.images

    @property
    def shares(self) -> Array:
        """The histogram, with rows that sum to 1."""
        return np.asarray(self.histogram / self.histogram.sum(axis=1, keepdims=True))


class Observer:
    """Runs the graph in FP32. The reductions are part of it, so little leaves a GPU."""

    def __init__(self, model: ir.Model, contract: Contract, sources: Sequence[Activation], gpu: int | None) -> None:
        self._sources, copy = sources, as_fp32(model)
        copied = values_by_name(copy)
        outputs = [it for source in sources for it in _reduce(copied[source.value.name], source.axis)]
        self._probe = Probe(copy, [*outputs, copy.graph.outputs[0]], contract, gpu)
        self._contract = contract
        self.classes_found: set[int] = set()  # with confidence, in all the images so far

    def observe(self, batches: Iterable[Batch], images: int) -> dict[Activation, Statistics]:
        """`images` is how many the batches hold."""
        totals = {source: Statistics.empty(source.channels) for source in self._sources}
        # Two at a time, since the reductions keep only one core busy.
        for batch, outputs in ahead(lambda batch: self._probe.run(batch.pixels), batches, workers=2):
            for index, total in enumerate(totals.values()):
                *reduced, values = outputs.result()[4 * index : 4 * index + 4]
                total.add(count := len(batch.entries) or 1, *reduced)
                total.sample(values, -(-_SAMPLED * count // images))
            for slot in range(len(batch.entries)):
                rows = prediction(self._contract, {"first": outputs.result()[-1]}, slot).candidates
                self.classes_found.update(rows[rows[:, 4] > CONFIDENT, 5].astype(int).tolist())
        return totals


def _reduce(x: ir.Value, axis: int) -> list[ir.Value]:
    """What `Statistics.add` takes, and then `sample`."""
    build, channels, window = after(x), shape(x)[axis], [_WINDOW, _WINDOW]
    if axis != 1:
        tokens = math.prod(shape(x)[:-1])
        x = build.reshape(build.swap_last_axes(build.reshape(x, (tokens, channels))), (1, channels, tokens, 1))
        window = [_WINDOW**2, 1]
    maps, sides = shape(x)[:2], shape(x)[2:]
    window = np.minimum(window, sides).tolist()
    pooled = (*maps, *(-(-side // step) for side, step in zip(sides, window, strict=True)))
    peaks = build.op("MaxPool", [build.op("Abs", [x])], pooled, kernel_shape=window, strides=window, ceil_mode=1)
    steps = [max(side // (_GRID if axis == 1 else _GRID**2), 1) for side in sides]
    starts = [step // 2 for step in steps]
    grid = (*maps, *map(len, map(range, starts, sides, steps)))
    bounds = [build.constant(it, np.int64) for it in (starts, sides, (2, 3), steps)]
    return [
        build.op("ReduceMin", [x], (), keepdims=0),
        build.op("GlobalAveragePool", [x], (*maps, 1, 1)),
        build.cast(peaks, ir.DataType.FLOAT16),
        build.cast(build.op("Slice", [x, *bounds], grid), ir.DataType.FLOAT16),
    ]
