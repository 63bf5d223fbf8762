"""What each layer's quantization does to the network's outputs."""

import math
from collections.abc import Sequence

import numpy as np

from tfexport.bench.feed import pixels_of
from tfexport.calib.layers import Layer, last_layers
from tfexport.calib.probe import Probe
from tfexport.calib.subject import Scales, Subject
from tfexport.datasets import Sample
from tfexport.export.graph import Array
from tfexport.quantization import Sensitivity

IMAGES = 4  # every anchor counts, so a few are enough to rank


def measure_sensitivity(
    subject: Subject, layers: Sequence[Layer], scales: Scales, samples: Sequence[Sample]
) -> list[Sensitivity]:
    """With one layer quantized at a time; the worst first. It needs no detections, and knows no head."""
    batches = list(pixels_of(samples, subject.contract))

    def outputs(chosen: Scales) -> list[list[Array]]:
        model = subject.simulated(chosen)
        probe = Probe(model, [node.outputs[0] for node in last_layers(model.graph)], subject.contract, subject.gpu)
        return list(map(list, zip(*map(probe.run, batches), strict=True)))

    expected = [np.array(it) for it in outputs({})]
    variances = [max(float(it.var()), 1e-12) for it in expected]
    found = []
    for done, layer in enumerate(layers):
        subject.progress("Measuring each layer's sensitivity", done, len(layers))
        triples = zip(outputs({layer.name: scales[layer.name]}), expected, variances, strict=True)
        error = np.mean([np.mean(np.square(ours - theirs)) / variance for ours, theirs, variance in triples])
        found.append(Sensitivity(layer=layer.name, share=layer.share, error=math.sqrt(error)))
    return sorted(found, key=lambda it: -it.error)
