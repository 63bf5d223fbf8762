"""How often the check fails a sound artifact: FP16 and INT8, under each way of rounding, on single images and sets.

Each network runs once on each image. The check of `verify` then runs on every set, with those outputs replayed.
"""

import argparse
import pickle
import zlib
from collections import defaultdict
from dataclasses import replace
from pathlib import Path

import numpy as np
from common import Targets, scratch

import tfexport
from tfexport.artifact.onnx_file import OnnxFile
from tfexport.core.options import Size
from tfexport.core.sources import ModelSource
from tfexport.data.datasets import load_dataset
from tfexport.data.feed import pixels_of
from tfexport.graph.decoding import LEARNED
from tfexport.graph.simulation.rounding import rounded
from tfexport.graph.simulation.sessions import open_runner
from tfexport.models.loading import load_model
from tfexport.models.torch_runner import TorchRunner
from tfexport.parity.comparison import compare
from tfexport.parity.gate import Expectations
from tfexport.runtime.runner import Runner

READ_FROM_MEMORY = (*LEARNED, "Cast", "Concat", "Split")
ROUNDINGS = {
    "of weights alone": lambda value: False,
    "between layers": lambda value: any(it.op_type in READ_FROM_MEMORY for it in value.consumers()),
    "after every operator": lambda value: True,
}
SETS = {2: 16, 5: 8, 20: 6, 64: 2}  # how many of each size, besides every single image and all together


class Recording(Runner):
    backend = "a recording"

    def __init__(self, runner, samples):
        self.contract, self.input, self._outputs = runner.contract, runner.input, {}
        for pixels in pixels_of(samples, self.contract):
            runner.input[:] = pixels
            self._outputs[zlib.crc32(pixels)] = runner.run()

    def _run(self):
        return self._outputs[zlib.crc32(self.input)]

    def fork(self):
        return self


def recorded(path, opener, samples):
    if not path.exists():
        path.write_bytes(pickle.dumps(Recording(opener(), samples)))
    return pickle.loads(path.read_bytes())


def subsets(samples):
    random = np.random.default_rng(0)
    yield from ([it] for it in samples)
    for size, count in SETS.items():
        yield from ([samples[it] for it in random.permutation(len(samples))[:size]] for _ in range(count))
    yield samples


def share_of_limit(measure):
    """How much of the way from a perfect value to its limit a measure went."""
    best = 100 if "agreement" in measure.name else 1 if "ratio" in measure.name else 0
    if measure.at_least is not None and not best:
        return 0
    limit = measure.at_least if measure.value < best else measure.at_most
    return (measure.value - best) / (limit - best) if limit not in (None, best) else float(not measure.passed)


def checks(checkpoint, size, options, folder):
    source, images = ModelSource.parse(checkpoint), options.images or options.data / "coco"
    dataset, model = load_dataset(images / "data.yaml"), load_model(source)
    dataset, stem, reference = replace(dataset, samples=dataset.samples[: options.count]), f"{source.stem}-{size}", None
    for precision in options.precisions:
        calib = images / "images/train" if precision == "int8" else None
        if not (path := folder / f"{stem}-{precision}.onnx").exists():
            tfexport.export_onnx(
                checkpoint, imgsz=str(size), precision=precision, calib=calib, out=folder, device="cpu"
            )
        onnx = OnnxFile.read(path)
        contract, wanted = onnx.contract, Expectations(onnx.record(stem).quantization, model.recorded_score)
        reference = reference or recorded(
            folder / f"{stem}.pkl", lambda it=contract: TorchRunner.reference(model, it), dataset.samples
        )
        for rounding, stored in ROUNDINGS.items():
            runner = open_runner(rounded(onnx.graph(), stored), contract, stem, "cpu")
            candidate = recorded(folder / f"{stem}-{precision} {rounding}.pkl", lambda it=runner: it, dataset.samples)
            for samples in subsets(dataset.samples):
                check = compare(reference, candidate, replace(dataset, samples=samples), wanted=wanted).check
                yield precision, f"{stem}, rounding {rounding}, {len(samples)} from {samples[0].path.name}", check


def main():
    arguments = argparse.ArgumentParser(description=__doc__)
    arguments.add_argument("data", type=Path, help="the folder with models/ and coco/")
    arguments.add_argument("--imgsz", type=Size.parse, nargs="+", default=[Size(160, 160), Size(640, 640)])
    arguments.add_argument("--models", default="*", help="a glob")
    arguments.add_argument("--model", type=Path, help="another checkpoint, or a Transformers folder")
    arguments.add_argument("--images", type=Path, help="another folder with data.yaml and images/train")
    arguments.add_argument("--count", type=int, default=128, help="of images")
    arguments.add_argument("--precisions", nargs="+", default=["fp16", "int8"])
    arguments.add_argument("--keep", type=Path, help="a folder of your own that keeps artifacts and outputs for reruns")
    options, runs, alarms, nearest = arguments.parse_args(), 0, 0, defaultdict(lambda: (0, ""))
    for size in options.imgsz:
        for checkpoint in (
            [options.model] if options.model else sorted(options.data.glob(f"models/{options.models}.pt"))
        ):
            with scratch() as folder:
                for precision, case, check in checks(checkpoint, size, options, options.keep or Path(folder)):
                    runs, alarms = runs + 1, alarms + bool(check.failures)
                    if check.failures:
                        print(f"{precision}, {case}: {check.complaint}", flush=True)
                    for it in check.measures:
                        key = precision, it.name
                        nearest[key] = max(nearest[key], (share_of_limit(it), f"{it.reading} ({it.limit}); {case}"))
    print("| Precision | Measure | Most of its limit used | Where |\n|---|---|---|---|")
    for (precision, name), (share, case) in sorted(nearest.items()):
        if share:
            print(f"| {precision} | {name} | {share:.0%} | {case} |")
    targets = Targets("Checks")
    targets.row("False alarms", runs, alarms, "", "none in 1,000", runs >= 1000 and not alarms)
    targets.finish()


if __name__ == "__main__":
    main()
