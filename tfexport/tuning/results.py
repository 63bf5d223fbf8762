"""What a search was asked for, and what it found."""

from dataclasses import dataclass
from typing import Literal

from tfexport.artifact.store import Artifact
from tfexport.artifact.stored import Stored
from tfexport.core.options import Precision


class Goal(Stored):
    """With a latency, the most accurate build within both limits. Else the fastest within the loss."""

    max_loss: float | None
    max_latency_ms: float | None


class Row(Stored):
    """One candidate. What was not measured is None."""

    name: str
    model: str
    size: str
    precision: Precision
    optimize: bool
    skip_rewrites: tuple[str, ...]
    optimization_level: int | None
    aux_streams: int | None
    multiply_adds: int | None
    accuracy: float | None  # on the images that choose
    loss: float | None
    confirmed_accuracy: float | None  # on the others
    confirmed_loss: float | None
    latency_ms: float | None  # from a batch of frames to their boxes
    plain: bool  # the first model as it was traced, which every search times
    status: Literal["chosen", "timed", "dropped", "failed"]
    reason: str | None  # why it was not chosen


@dataclass(frozen=True)
class Tuning:
    artifact: Artifact
    command: str  # the `build` or `export` that repeats it
    goal: Goal
    metric: str  # mAP, top-1 or agreement
    reference: str  # what the loss is counted from
    images: tuple[int, int]  # that chose, and that confirmed
    executed: str  # what was timed
    hardware: str
    on_gpu: bool
    complete: bool  # or the time limit came first
    resumed: bool
    candidates: tuple[Row, ...]
    notes: tuple[str, ...] = ()

    @property
    def builds(self) -> int:
        return sum(it.latency_ms is not None for it in self.candidates)

    @property
    def chosen(self) -> Row:
        return next(it for it in self.candidates if it.status == "chosen")

    @property
    def plain(self) -> Row:
        return next(it for it in self.candidates if it.plain)
