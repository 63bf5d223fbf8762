"""Each rewrite's own effect: the FP16 engine with all of them, and with one left out.

With a GPU each engine is timed too. A rewrite whose absence is faster should be dropped.
"""

import argparse
from functools import partial

from common import engine_milliseconds, listing_toolchain

from tfexport.core.errors import advisory
from tfexport.core.options import GraphOptions, LoadOptions, Size
from tfexport.core.progress import silent
from tfexport.core.sources import ModelSource
from tfexport.data.datasets import load_dataset
from tfexport.data.feed import pixels_of
from tfexport.engines import kernels
from tfexport.engines.builder import build_engine
from tfexport.export.exporter import export
from tfexport.graph.arithmetic import multiply_adds
from tfexport.graph.rewrites import rewrites
from tfexport.pipeline import load
from tfexport.runtime import gpus

arguments = argparse.ArgumentParser(description=__doc__)
arguments.add_argument("model")
arguments.add_argument("--imgsz", default="640")
arguments.add_argument("--batch", type=int, default=1)
options = arguments.parse_args()

names = tuple(it.name for it in rewrites(0))
variants = {"all": ((), True), **{f"without {name}": ((name,), True) for name in names}}
variants |= {"without TensorRT-RTX's dilation": ((), False), "none": (names, False)}
model = load(ModelSource.parse(options.model), LoadOptions(), silent)
settings, batches = (
    GraphOptions(Size.parse(options.imgsz), options.batch),
    partial(pixels_of, load_dataset(None).samples),
)
graphs = [
    export(model, settings, batches, silent, wanted=lambda it, skipped=skipped: it.name not in skipped)
    for skipped, _ in variants.values()
]
builds = [(graph.data, dilate) for graph, (_, dilate) in zip(graphs, variants.values(), strict=True)]
present, toolchain = gpus.present(), listing_toolchain()
times = [f"{it:.3f}" for it in engine_milliseconds(builds)] if present else None

print(f"Kernels as {toolchain.library.title} lists them for sm{toolchain.target[0]}.\n")
print(f"| Rewrites | Kernels | Traffic, MB | Multiply-adds, G | ms on {present[0] if present else 'a GPU'} |")
print("|---|---|---|---|---|")
for index, (label, graph, (data, dilate)) in enumerate(zip(variants, graphs, builds, strict=True)):
    counts = "unknown | unknown"
    with advisory():
        listing = kernels.summarize(build_engine(data, toolchain, optimize=dilate).kernels)
        counts = f"{listing.count} | {listing.traffic_bytes / 1e6:.1f}"
    work, time = multiply_adds(graph.graph()), times[index] if times else "not measured"
    print(f"| {label} | {counts} | {work / 1e9:.2f} | {time} |")
