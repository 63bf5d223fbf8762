"""Each rewrite's own effect: the FP16 engine with all of them, and with one left out.

With a GPU each engine is timed too. A rewrite whose absence is faster should be dropped.
"""

import argparse

from common import engine_milliseconds

from tfexport.datasets import load_dataset
from tfexport.engines.toolchain import choose_toolchain
from tfexport.export.arithmetic import multiply_adds
from tfexport.export.rewrites import rewrites
from tfexport.options import GraphOptions, Size
from tfexport.pipeline import Job, build_plan, export, load
from tfexport.progress import silent
from tfexport.runtime import gpus
from tfexport.sources import ModelSource

arguments = argparse.ArgumentParser(description=__doc__)
arguments.add_argument("model")
arguments.add_argument("--imgsz", default="640")
arguments.add_argument("--batch", type=int, default=1)
options = arguments.parse_args()

names = tuple(rewrites(0))
variants = {"all": (), **{f"without {name}": (name,) for name in names}, "none": names}
source, size, graphs = ModelSource.parse(options.model), Size.parse(options.imgsz), []
for skipped in variants.values():
    settings = GraphOptions(size, options.batch, skipped_rewrites=skipped)
    job = Job(source, settings, load_dataset(None), (), silent)
    graphs.append(export(job, load(job)))
present = gpus.present()
times = [f"{it:.3f}" for it in engine_milliseconds([it.data for it in graphs])] if present else None

print(f"| Rewrites | Kernels | Traffic, MB | Multiply-adds, G | ms on {present[0] if present else 'a GPU'} |")
print("|---|---|---|---|---|")
for index, (label, graph) in enumerate(zip(variants, graphs, strict=True)):
    listing = build_plan(graph, choose_toolchain("rtx", "sm89"), silent)[1].kernels
    work, time = multiply_adds(graph.graph()), times[index] if times else "not measured"
    print(f"| {label} | {listing.count} | {listing.traffic_bytes / 1e6:.1f} | {work / 1e9:.2f} | {time} |")
