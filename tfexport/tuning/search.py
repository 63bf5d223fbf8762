"""Which candidates to measure, and in what order. Accuracy needs no engine, so it rules out most before any build."""

import bisect
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from tfexport.core.options import EIGHT_BITS, Precision, Size
from tfexport.tuning.candidates import Candidate
from tfexport.tuning.halves import Half
from tfexport.tuning.results import Goal
from tfexport.tuning.trials import Trials

_PATIENCE = 2  # sizes in a row that miss the budget; accuracy on few images does not fall evenly
_NEAR = 1.15  # times the pixels: a larger input can still be faster, where it fits the kernels' tiles better
_EIGHT_BIT_GAIN = 2  # the most that eight bits can make up for
_CALIBRATIONS = 3
_BUILDER_OPTIONS = (("optimization_level", 5), ("aux_streams", 0), ("aux_streams", 4))


@dataclass(frozen=True)
class Search:
    trials: Trials
    goal: Goal
    ladders: Mapping[str, Sequence[Sequence[Size]]]  # for each model
    precisions: Sequence[Precision]  # besides the plain graph's

    def run(self) -> None:
        """Whenever it is stopped, `ranked` has the best so far."""
        trials, usual = self.trials, self.trials.plain.with_graph(optimize=True)
        trials.beats(usual, trials.plain)
        for model, ladders in self.ladders.items():
            rungs = [[replace(usual, model=model).with_graph(size=it) for it in sizes] for sizes in ladders]
            (self._shrink if self.goal.max_latency_ms is None else self._fit)(rungs)
        if not self.ranked() and self.goal.max_latency_ms is None:
            self._time(usual.with_graph(precision="fp32"))
        for best in self.ranked()[: self.goal.max_latency_ms is None]:
            self._refine(best)

    def ranked(self) -> list[Candidate]:
        """Those that are timed and meet the goal as far as is known, the best first."""
        trials, by_accuracy = self.trials, self.goal.max_latency_ms is not None

        def merit(it: Candidate) -> tuple[float, float]:
            return (trials.measured_loss(it, "choosing") or 0) * by_accuracy, trials[it].milliseconds or math.inf

        measured = (
            it for it in trials.known if trials[it].milliseconds and trials.accuracy(it, "choosing") is not None
        )
        return sorted((it for it in measured if self.objection(it) is None), key=merit)

    def objection(self, candidate: Candidate) -> str | None:
        trial, limit = self.trials[candidate], self.goal.max_latency_ms or math.inf
        if trial.failed:
            return trial.reason
        if self._over(self.trials.measured_loss(candidate, "choosing")):
            return "over --max-loss"
        if self._over(self.trials.measured_loss(candidate, "confirming")):
            return "over --max-loss on the images that confirm"
        return "over --max-latency" if (trial.milliseconds or 0) > limit else None

    def keeps_accuracy(self, candidate: Candidate, halves: Sequence[Half] = ("choosing", "confirming")) -> bool:
        return all((loss := self.trials.loss(candidate, half)) is not None and not self._over(loss) for half in halves)

    def _over(self, loss: float | None) -> bool:
        return loss is not None and self.goal.max_loss is not None and loss > self.goal.max_loss

    def _shrink(self, ladders: Sequence[Sequence[Candidate]]) -> None:
        """The smallest inputs of one model that keep its accuracy, in each precision."""
        passing = sorted(
            dict.fromkeys(it for rungs in ladders for it in self._descend(rungs)), key=lambda it: it.pixels
        )
        least = next((it.pixels for it in passing if self.keeps_accuracy(it)), 0)
        for candidate in passing:
            if candidate.pixels > _NEAR * least:
                self.trials.drop(candidate, "a smaller input keeps the accuracy")
            elif self.keeps_accuracy(candidate):
                self._time(candidate)
        for precision in (it for it in self.precisions if it in EIGHT_BITS):
            sizes = [it for it in passing if it.pixels <= _EIGHT_BIT_GAIN * least and not self.objection(it)]
            narrow = (it.with_graph(precision=precision) for it in sizes[:_CALIBRATIONS])
            if found := next(filter(self.keeps_accuracy, narrow), None):
                self._time(found)

    def _descend(self, rungs: Sequence[Candidate]) -> Iterator[Candidate]:
        misses = 0
        for candidate in rungs:
            if misses == _PATIENCE:
                self.trials.drop(candidate, "two larger inputs already miss")
            elif self.keeps_accuracy(candidate, ["choosing"]):
                misses = 0
                yield candidate
            else:
                misses += 1

    def _fit(self, ladders: Sequence[Sequence[Candidate]]) -> None:
        """The largest inputs of one model that meet the latency. Eight bits try only for larger ones."""
        rungs = sorted(dict.fromkeys(it for ladder in ladders for it in ladder), key=lambda it: -it.pixels)
        rungs = rungs if self.trials.exports(rungs[-1]) else [it for it in rungs if self.trials.exports(it)]
        first = self._climb(rungs)
        for candidate in rungs[first : first + 1 + _PATIENCE]:  # a smaller one of another shape may see more
            loss, best = self.trials.loss(candidate, "choosing"), self.ranked()[:1]
            if loss is not None and all(loss <= (self.trials.measured_loss(it, "choosing") or 0) for it in best):
                self._time(candidate)
            self.trials.drop(candidate, "a more accurate one meets the latency")
        for precision in (it for it in self.precisions if it in EIGHT_BITS):
            self._climb([it.with_graph(precision=precision) for it in rungs[:first]])
        for index, candidate in enumerate(rungs):
            self.trials.drop(
                candidate, "a smaller input is too slow" if index < first else "a larger input is fast enough"
            )

    def _climb(self, rungs: Sequence[Candidate]) -> int:
        """The place of the largest that is fast enough: by bisection, and then with the settings that speed it up."""
        if not rungs:
            return 0
        first = 0 if self._fits(rungs[0]) else bisect.bisect_left(rungs, True, 1, key=self._fits)
        best = self._refine(rungs[min(first, len(rungs) - 1)])
        while first and self._fits(best.with_graph(size=rungs[first - 1].graph.size)):
            first -= 1
        return first

    def _fits(self, candidate: Candidate) -> bool:
        self._time(candidate)
        return (self.trials[candidate].milliseconds or math.inf) <= (self.goal.max_latency_ms or math.inf)

    def _time(self, candidate: Candidate) -> None:
        if self.trials.loss(candidate, "choosing") is not None and self.trials[candidate].milliseconds is None:
            self.trials.beats(candidate, self.trials.plain)

    def _refine(self, leader: Candidate) -> Candidate:
        """One change at a time, each kept if it is faster."""
        trials = self.trials
        if trials[leader].milliseconds is None:
            return leader

        def better(challenger: Candidate) -> Candidate:
            usable = challenger != leader and self.keeps_accuracy(challenger, ["choosing"])
            return challenger if usable and trials.beats(challenger, leader) else leader

        if leader.graph.precision not in EIGHT_BITS:  # there, each graph would need a calibration of its own
            leader = better(leader.with_graph(precision="fp32")) if "fp32" in self.precisions else leader
            tried: list[str] = []
            while name := next((it for it in trials[leader].rewrites if it not in tried), None):
                tried.append(name)
                leader = better(leader.with_graph(skip_rewrites=(*leader.graph.skip_rewrites, name)))
            leader = better(leader.with_graph(optimize=False, skip_rewrites=()))
        for option, value in _BUILDER_OPTIONS if trials.workshop.builds_engines else ():
            if getattr(trials.plain.builder, option) is None:  # or the user has chosen
                leader = better(replace(leader, builder=replace(leader.builder, **{option: value})))
        return leader
