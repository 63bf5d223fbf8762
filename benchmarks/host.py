"""Timing all that happens around the network, in tfexport and in Ultralytics."""

import time

import numpy as np

from tfexport.runtime.runner import Runner


class Replaying(Runner):
    """Once `replay` is set, returns that output instead of running the network."""

    def __init__(self, runner):
        self._runner, self.replay = runner, None
        self.contract, self.backend, self.input = runner.contract, runner.backend, runner.input

    def _run(self):
        self.output = self._runner.run() if self.replay is None else self.replay
        return self.output

    def fork(self):
        forked = Replaying(self._runner.fork())
        forked.replay = self.replay
        return forked


def timed(call):
    start = time.perf_counter()
    result = call()
    return (time.perf_counter() - start) * 1e3, result


THRESHOLDS = {"iou": 0.7, "max_det": 300}  # ours, for the peer too, whose defaults differ by release


def medians(peer, ours, rounds, burst=10):
    """Turns of a few calls each, so that drift cancels while each side runs as it would alone."""
    samples = [[[call() for _ in range(burst + 2)][2:] for call in (peer, ours)] for _ in range(rounds + 1)]
    return np.median(samples[1:], axis=(0, 2))


def host_time_rows(targets, name, target, model, detector, runner, frame, conf=0.25, **settings):
    """`detector` runs on `runner`, a Replaying one; `model` is the peer's YOLO."""

    def peer():
        whole, results = timed(
            lambda: model.predict(frame, conf=conf, rect=False, device="cpu", **THRESHOLDS, **settings)
        )
        return whole - results[0].speed["inference"]

    def ours():
        return timed(lambda: detector(frame, conf=conf))[0] - runner.time_network()

    # A network on the CPU empties the caches between frames; one on a GPU, like a replayed one, does not.
    cold = medians(peer, ours, rounds=4)
    predictor = model.predictor
    output = predictor.inference(predictor.preprocess([frame]))
    runner.replay, predictor.inference = runner.output, lambda *_, **__: output
    warm = medians(peer, ours, rounds=20)
    runner.replay = None
    del predictor.inference
    targets.times_less(f"Host time, {name}", *warm, "ms", target)
    targets.times_less("... between runs of a CPU network", *cold, "ms", None)
