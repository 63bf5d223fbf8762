"""`tune` beside an exhaustive search: every size, float precision, set of rewrites and builder option.

The exhaustive search measures the accuracy of every size, and times every build of those that keep it. Sizes
with over one and a half times the pixels of the smallest that keeps it are left out: no option makes up for that.
"""

import contextlib
import gc
import itertools
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
from common import Targets, parser, scratch

import tfexport
from tfexport import pipeline
from tfexport.bench import latency
from tfexport.core.options import BuilderOptions, GraphOptions, LoadOptions, Size
from tfexport.core.progress import silent
from tfexport.core.sources import ModelSource
from tfexport.data.datasets import load_dataset
from tfexport.data.feed import read_frame
from tfexport.engines.toolchain import choose_toolchain
from tfexport.parity.references import open_reference
from tfexport.runtime import gpus
from tfexport.runtime.loading import open_artifact
from tfexport.tuning import halves
from tfexport.tuning.accuracy import Judge
from tfexport.tuning.candidates import Candidate
from tfexport.tuning.journal import Journal
from tfexport.tuning.trials import Trials
from tfexport.tuning.workshop import Workshop

LARGEST = 1.5
HEAT = 8  # new runners in each race, beside the best three so far


def milliseconds(runners, samples, seconds):
    """Frame to boxes, as each one's median ratio to the first."""
    frames = [[read_frame(it, runner.contract) for it in samples[:8]] for runner in runners]
    turns = [it.frame_to_boxes for it in latency.time_in_turns(runners, frames, seconds, silent)]
    first = np.median(np.concatenate(turns[0]))
    return [first * latency.summarize(it, 1, ("", turns[0])).ratio.value for it in turns]


def exhaustive(checkpoint, data, tuned, folder):
    """How many builds there are, how many keep the accuracy, and the fastest of those."""
    model, images = (
        pipeline.load(ModelSource.parse(checkpoint), LoadOptions(), silent),
        halves.halves(load_dataset(data)),
    )
    toolchain, journal = choose_toolchain() if gpus.present() else None, Journal(folder, "exhaustive")
    workshop = Workshop({"it": model}, pipeline.Job(halves.first(images["choosing"], 1), toolchain), None, journal)
    largest = Candidate("it", GraphOptions(Size.parse(tuned.plain.size)), BuilderOptions())
    contract = model.contract(replace(largest.graph, precision="fp32"))
    trials = Trials(
        workshop, Judge(images, tuned.metric, lambda: open_reference(model, contract), silent), journal, silent, largest
    )
    sizes = [largest.with_graph(size=Size.parse(it)) for it in dict.fromkeys(row.size for row in tuned.candidates)]
    kept = [it for it in sizes if all(trials.loss(it, half) <= tuned.goal.max_loss for half in images)]
    pixels = {it: it.graph.size.height * it.graph.size.width for it in kept}
    kept = [it for it in kept if pixels[it] <= LARGEST * min(pixels.values())]
    names = trials[largest].rewrites
    skipped = [it for count in range(len(names) + 1) for it in itertools.combinations(names, count)]
    builders = list(itertools.product([None, 5], [None, 0, 4])) if toolchain else [()]
    settings = list(itertools.product(["fp16"] if toolchain else ["fp16", "fp32"], skipped, builders))
    left = [
        replace(it.with_graph(precision=precision, skip_rewrites=without), builder=BuilderOptions(*builder))
        for it, (precision, without, builder) in itertools.product(kept, settings)
    ]
    best = {}
    for start in range(0, len(left), HEAT):
        heat = best | {str(it).removeprefix("it "): workshop.open(it) for it in left[start : start + HEAT]}
        times = milliseconds(list(heat.values()), images["choosing"].samples, 1)
        best = dict(list(heat.items())[index] for index in np.argsort(times)[:3])
        gc.collect()  # each build leaves a graph in reference cycles
    return len(sizes) * len(settings), len(left), best


def on_a_gpu(targets, checkpoint, data, folder):
    built = [
        tfexport.build(checkpoint, batch=8, precision=precision, calib=calib, out=folder / "batch")
        for precision, calib in (("fp16", None), ("int8", data))
    ]
    wide, narrow = milliseconds([open_artifact(it.engine) for it in built], load_dataset(data).samples, 10)
    targets.row(
        "... at batch 8: FP16, and INT8", f"{wide:.3g} ms", f"{narrow:.3g} ms", "", "INT8 faster", narrow < wide
    )


def main():
    arguments = parser(__doc__)
    arguments.add_argument("checkpoints", type=Path, nargs="+")
    arguments.add_argument("--data", type=Path, required=True)
    arguments.add_argument("--work", type=Path, help="a folder in which the accuracies of one model outlast the run")
    options, targets = arguments.parse_args(), Targets("Exhaustive")
    for checkpoint in options.checkpoints:
        with contextlib.nullcontext(options.work) if options.work else scratch() as name:
            start, folder = time.perf_counter(), Path(name)
            tuned = tfexport.tune(checkpoint, data=options.data, out=folder)
            seconds, artifact = time.perf_counter() - start, tuned.artifact
            builds, timed, fastest = exhaustive(checkpoint, options.data, tuned, folder)
            runners = [open_artifact(artifact.engine or artifact.onnx), *fastest.values()]
            ours, *theirs = milliseconds(runners, load_dataset(options.data).samples, 20)
            targets.share(f"{checkpoint.name}: the choice, timed again", min(theirs), ours, "ms", 1.05)
            targets.row(
                "... which is",
                list(fastest)[np.argmin(theirs)],
                tuned.command.partition(" --")[2].partition(" --out")[0],
                "",
                "",
                True,
            )
            targets.share(f"... builds ({timed} of the exhaustive search's were timed)", builds, tuned.builds, "", 0.5)
            targets.row("... the whole search", "", f"{seconds:.0f} s", "", "", True)
            if gpus.present():
                on_a_gpu(targets, checkpoint, options.data, folder)
            else:
                targets.not_measured("... INT8 beside FP16 at batch 8", "faster")
    targets.finish()


main()
