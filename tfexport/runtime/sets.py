"""Artifacts of one model at several sizes, and which of them a frame goes to."""

import contextlib
from collections.abc import Iterable
from functools import lru_cache
from typing import Any

from tfexport.artifact.contract import Contract
from tfexport.core.errors import BadInput
from tfexport.runtime.runner import Runner
from tfexport.runtime.workers import RunnerPool


class MultiSizePool:
    def __init__(self, runners: Iterable[Runner]) -> None:
        self._pools: list[RunnerPool] = []
        self.contracts: list[Contract] = []
        with contextlib.ExitStack() as on_failure:
            on_failure.callback(self.close)
            for runner in runners:
                self._pools.append(RunnerPool(runner))
                self.contracts.append(runner.contract)
                self.backend, self.on_gpu = runner.backend, runner.on_gpu
            _require_one_model(self.contracts)
            on_failure.pop_all()
        self._sizes = tuple(contract.input_shape[1:3] for contract in self.contracts)

    def choose(self, frame: Any) -> RunnerPool:
        if len(self._pools) == 1:
            return self._pools[0]
        on_gpu = getattr(frame, "__cuda_array_interface__", None)
        size = tuple(on_gpu["shape"] if on_gpu else getattr(frame, "shape", ()))[:2]
        # What is no image goes to the first pool, whose preprocessor says what is wrong with it.
        return self._pools[best_fit(*size, self._sizes) if len(size) == 2 and all(size) else 0]

    def close(self) -> None:
        for pool in self._pools:
            pool.close()


@lru_cache(maxsize=256)
def best_fit(height: int, width: int, sizes: tuple[tuple[int, int], ...]) -> int:
    """The size that keeps most of the frame's resolution; among equals, the one with the fewest pixels."""
    costs = [(-min(rows / height, columns / width, 1), rows * columns) for rows, columns in sizes]
    return costs.index(min(costs))


def _require_one_model(contracts: list[Contract]) -> None:
    if not contracts:
        raise BadInput("no artifact was given.", "Pass an .engine or .onnx file, or a list of them.")
    if len({(it.names, it.head.task, it.head.keypoints, it.channels) for it in contracts}) > 1:
        raise BadInput(
            "these artifacts are not of one model: their classes or heads differ.",
            "Build the set in one go, by repeating --imgsz.",
        )
