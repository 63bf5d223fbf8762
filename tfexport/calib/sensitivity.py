"""What each layer's quantization does to the network's outputs."""

import math
from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from tfexport.artifact.quantization import Sensitivity
from tfexport.calib.layers import Layer, last_layers
from tfexport.calib.simulator import Scales, Simulator
from tfexport.core.images import Image
from tfexport.data.datasets import Sample
from tfexport.data.feed import pixels_of
from tfexport.graph.editing import Array, inputs
from tfexport.graph.probe import Probe
from tfexport.graph.selections import pin_selections, selections

IMAGES = 4  # every anchor counts, so a few are enough to rank


def measure_sensitivity(
    simulator: Simulator, layers: Sequence[Layer], scales: Scales, samples: Sequence[Sample]
) -> list[Sensitivity]:
    """With one layer quantized at a time; the worst first. It needs no detections, and knows no head."""
    batches = list(pixels_of(samples, simulator.contract))

    picked = _picked(simulator, batches)

    def outputs(chosen: Scales) -> list[list[Array]]:
        model = simulator.simulated(chosen)
        given = [ir.val(f"picked:{index}", it.dtype, it.shape) for index, it in enumerate(selections(model))]
        wanted = [node.outputs[0] for node in last_layers(model.graph)] + _ranked(model)
        model.graph.inputs.extend(given)
        pin_selections(model, given)
        probe = Probe(model, wanted, simulator.contract, simulator.gpu)
        return list(map(list, zip(*map(probe.run, batches, picked), strict=True)))

    expected = [np.array(it) for it in outputs({})]
    variances = [max(float(it.var()), 1e-12) for it in expected]
    found = []
    for done, layer in enumerate(layers):
        simulator.progress("Measuring each layer's sensitivity", done, len(layers))
        triples = zip(outputs({layer.name: scales[layer.name]}), expected, variances, strict=True)
        error = np.mean([np.mean(np.square(ours - theirs)) / variance for ours, theirs, variance in triples])
        found.append(Sensitivity(layer=layer.name, share=layer.share, error=math.sqrt(error)))
    return sorted(found, key=lambda it: -it.error)


def _picked(simulator: Simulator, batches: Sequence[Image]) -> list[list[Array]]:
    """The queries that each top-k picks with no layer quantized. In another order, they would all seem wrong."""
    model = simulator.simulated({})
    if not (indices := selections(model)):
        return [[] for _ in batches]
    return list(map(Probe(model, indices, simulator.contract, simulator.gpu).run, batches))


def _ranked(model: ir.Model) -> list[ir.Value]:
    """The scores that they are picked by."""
    return [inputs(node)[0] for it in selections(model) if (node := it.producer())]
