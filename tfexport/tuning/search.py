"""Which candidates to measure, and in what order. Accuracy needs no engine, so it rules out most before any build."""

import bisect
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import takewhile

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
        if self.goal.max_latency_ms is not None:
            return
        if not self.ranked():
            self._time(usual.with_graph(precision="fp32"))
        for best in [it for it in self.ranked() if it.graph.optimize and it.graph.precision not in EIGHT_BITS][:1]:
            self._best_graph(best)
        for best in self.ranked()[:1]:
            self._best_builder(best)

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
        """The largest input of each shape and precision that meets the latency, if it could beat the best so far."""
        for precision in ("fp16", *(it for it in self.precisions if it in EIGHT_BITS)):
            like = None  # with the settings that were fastest for the last shape
            for ladder in ladders:
                sizes = [it.graph.size for it in takewhile(self._could_win, ladder)]
                rungs = [(like or ladder[0].with_graph(precision=precision)).with_graph(size=it) for it in sizes]
                like = self._climb(rungs, refine=like is None) if rungs else like
        for candidate in (it for ladder in ladders for it in ladder):
            self.trials.drop(candidate, "its size is too slow, or less accurate than one that is not")

    def _could_win(self, candidate: Candidate) -> bool:
        """Eight bits are taken to be no more accurate than FP16."""
        if not (ranked := self.ranked()):
            return True
        loss = self.trials.loss(candidate, "choosing")
        return loss is not None and loss <= (self.trials.measured_loss(ranked[0], "choosing") or 0)

    def _climb(self, rungs: Sequence[Candidate], refine: bool) -> Candidate:
        """To the largest that is fast enough: by bisection, and then with the settings that speed it up."""
        first = 0 if self._fits(rungs[0]) else bisect.bisect_left(rungs, True, 1, key=self._fits)
        timed = [it for it in rungs[: first + 1] if self.trials[it].milliseconds] or rungs[:1]
        best = self._best_builder(self._best_graph(timed[-1])) if refine else timed[-1]
        while first and self._fits(best.with_graph(size=rungs[first - 1].graph.size)):
            first -= 1
        return best

    def _fits(self, candidate: Candidate) -> bool:
        self._time(candidate)
        return (self.trials[candidate].milliseconds or math.inf) <= (self.goal.max_latency_ms or math.inf)

    def _time(self, candidate: Candidate) -> None:
        if self.trials.loss(candidate, "choosing") is not None and self.trials[candidate].milliseconds is None:
            self.trials.beats(candidate, self.trials.plain)

    def _best_graph(self, leader: Candidate) -> Candidate:
        """One change at a time. In eight bits, each graph would need a calibration of its own."""
        if leader.graph.precision in EIGHT_BITS:
            return leader
        if "fp32" in self.precisions:
            leader = self._faster(leader, leader.with_graph(precision="fp32"))
        tried: list[str] = []
        while name := next((it for it in self.trials[leader].rewrites if it not in tried), None):
            tried.append(name)
            leader = self._faster(leader, leader.with_graph(skip_rewrites=(*leader.graph.skip_rewrites, name)))
        return self._faster(leader, leader.with_graph(optimize=False, skip_rewrites=()))

    def _best_builder(self, leader: Candidate) -> Candidate:
        for option, value in _BUILDER_OPTIONS if self.trials.workshop.builds_engines else ():
            if getattr(self.trials.plain.builder, option) is None:  # or the user has chosen
                leader = self._faster(leader, replace(leader, builder=replace(leader.builder, **{option: value})))
        return leader

    def _faster(self, leader: Candidate, challenger: Candidate) -> Candidate:
        usable = self.trials[leader].milliseconds and self.keeps_accuracy(challenger, ["choosing"])
        return challenger if usable and self.trials.beats(challenger, leader) else leader
