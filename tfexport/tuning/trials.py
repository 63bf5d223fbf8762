"""Measuring candidates, each thing once, and keeping what is known of every one."""

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from tfexport.bench import latency
from tfexport.bench.results import Latency
from tfexport.core.errors import TfexportError
from tfexport.core.progress import Progress
from tfexport.data.feed import read_frame
from tfexport.tuning.accuracy import Judge
from tfexport.tuning.candidates import Candidate
from tfexport.tuning.halves import Half
from tfexport.tuning.journal import Journal
from tfexport.tuning.workshop import Workshop

SECONDS = 1.5  # of timing, for each runner
_LONGER = 3  # times as long, for a close call and for the last race
_FRAMES = 8
_LEAST_GAIN = 0.01


@dataclass
class Trial:
    multiply_adds: int | None = None
    rewrites: Sequence[str] = ()  # that changed its graph
    milliseconds: float | None = None
    reason: str | None = None  # why it is out
    failed: bool = False


@dataclass
class Trials:
    workshop: Workshop
    judge: Judge
    journal: Journal
    progress: Progress
    plain: Candidate
    known: dict[Candidate, Trial] = field(default_factory=dict)
    executed: str = ""
    on_gpu: bool = False
    _scores: dict[tuple[str, Half], float] = field(default_factory=dict)

    def __getitem__(self, candidate: Candidate) -> Trial:
        return self.known.setdefault(candidate, Trial())

    def drop(self, candidate: Candidate, reason: str) -> None:
        if self[candidate].milliseconds is None:
            self[candidate].reason = self[candidate].reason or reason

    def exports(self, candidate: Candidate) -> bool:
        def facts() -> Any:
            found = self.workshop.onnx(candidate).facts
            return found.multiply_adds, list(found.rewrites)

        if found := self._attempt(candidate, ("facts", candidate.graph_name), facts):
            self[candidate].multiply_adds, self[candidate].rewrites = found
        return not self[candidate].failed

    def accuracy(self, candidate: Candidate, half: Half) -> float | None:
        """If it was measured."""
        return self._scores.get((candidate.arithmetic, half))

    def measured_loss(self, candidate: Candidate, half: Half) -> float | None:
        score = self.accuracy(candidate, half)
        return None if score is None else round(self._scores["", half] - score, 2) + 0.0

    def loss(self, candidate: Candidate, half: Half) -> float | None:
        """None if it cannot be made."""

        def score() -> float:
            with self.workshop.simulate(candidate) as runner:
                return self.judge.score(runner, half, candidate.arithmetic)

        self._scores["", half] = self.journal.value(("reference", half), lambda: self._reference_score(half))
        key = candidate.arithmetic, half
        if self.exports(candidate) and (found := self._attempt(candidate, key, score)) is not None:
            self._scores[key] = found
        return None if self[candidate].failed else self.measured_loss(candidate, half)

    def start(self) -> None:
        """The plain graph, which all times are counted from."""
        self.loss(self.plain, "choosing")
        self[self.plain].milliseconds = self.journal.value("plain", lambda: self._race([self.plain], 1)[0].median)

    def beats(self, challenger: Candidate, leader: Candidate) -> bool:
        """Whether it is faster beyond the noise. They run in turns, so that drift falls on both alike."""

        def ratio() -> Any:
            found = self._race([leader, challenger], 1)[1].ratio
            if found and found.low < 1 - _LEAST_GAIN and found.high >= 1 and found.value < 1:  # it may well be faster
                found = self._race([leader, challenger], _LONGER)[1].ratio
            return found and (found.value, found.high)

        if challenger == leader or not self.exports(challenger):
            return False
        if not (found := self._attempt(challenger, ("race", str(challenger), str(leader)), ratio)):
            return False
        self[challenger].milliseconds, self[challenger].reason = found[0] * (self[leader].milliseconds or 0), None
        return bool(found[0] < 1 - _LEAST_GAIN and found[1] < 1)

    def time_again(self, finalists: Sequence[Candidate]) -> None:
        """A time that won by chance does not win twice. The others' times follow the plain graph's."""
        runners = list(dict.fromkeys([self.plain, *finalists]))
        first, *others = self._race(runners, _LONGER)
        drift = first.median / (self[self.plain].milliseconds or first.median)
        for trial in self.known.values():
            trial.milliseconds = trial.milliseconds and trial.milliseconds * drift
        for candidate, timed in zip(runners[1:], others, strict=True):
            assert timed.ratio
            self[candidate].milliseconds = timed.ratio.value * first.median

    def _attempt(self, candidate: Candidate, key: object, measure: Callable[[], Any]) -> Any:
        """A candidate that fails is out. Without the plain graph, there is no search."""
        try:
            return None if self[candidate].failed else self.journal.value(key, measure)
        except TfexportError as error:
            if candidate == self.plain:
                raise
            self[candidate].failed, self[candidate].reason = True, " ".join(error.cause.split())
            return None

    def _reference_score(self, half: Half) -> float:
        if self.judge.metric == "agreement":
            return 100
        with self.judge.reference() as reference:
            return self.judge.score(reference, half, "the reference")

    def _race(self, candidates: Sequence[Candidate], length: float) -> list[Latency]:
        """From frames to boxes, each against the first."""
        samples, seconds = self.judge.images["choosing"].samples[:_FRAMES], length * SECONDS * len(candidates)
        stage = f"Timing {candidates[-1]}{' again' * (length > 1)}"
        with contextlib.ExitStack() as opened:
            runners = [opened.enter_context(self.workshop.open(it)) for it in candidates]
            self.executed, self.on_gpu = runners[0].backend, runners[0].on_gpu
            frames = [[read_frame(it, runner.contract) for it in samples] for runner in runners]
            turns = [
                it.frame_to_boxes
                for it in latency.time_in_turns(runners, frames, seconds, lambda _: self.progress(stage))
            ]
        return [latency.summarize(it, self.plain.graph.batch, ("", turns[0])) for it in turns]
