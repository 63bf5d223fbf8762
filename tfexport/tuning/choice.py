"""From the search's measurements to one checked artifact, and the list of all that was considered."""

import time
from collections.abc import Callable

from tfexport.artifact.store import BuildResult
from tfexport.core.errors import CheckFailed
from tfexport.core.progress import Progress
from tfexport.data.datasets import Dataset
from tfexport.tuning.candidates import Candidate
from tfexport.tuning.results import Row
from tfexport.tuning.search import Search

_FINALISTS = 3


class _OutOfTime(BaseException):
    """Not an Exception, so that it passes the handlers of the work that it cuts short."""


class TimeLimit:
    """Progress that stops the work in `attempt` once the time is up. Every long step reports progress."""

    def __init__(self, seconds: float, progress: Progress) -> None:
        self._end, self._progress, self._armed = time.monotonic() + seconds, progress, False

    def __call__(self, stage: str, done: int = 0, total: int | None = None) -> None:
        if self._armed and time.monotonic() > self._end:
            raise _OutOfTime
        self._progress(stage, done, total)

    def attempt(self, work: Callable[[], None]) -> bool:
        """Whether it finished."""
        self._armed = True
        try:
            work()
        except _OutOfTime:
            return False
        finally:
            self._armed = False
        return True


def choose(search: Search, checked_on: Dataset, complete: bool) -> tuple[Candidate, BuildResult]:
    """The best that holds up: timed again, on the images that confirm, and in the check that every build gets."""
    trials, timed_again = search.trials, set[Candidate]()
    while ranked := search.ranked():
        if not search.keeps_accuracy(best := ranked[0]):
            continue
        if best not in timed_again:
            trials.time_again(ranked[:_FINALISTS])
            timed_again.update(ranked[:_FINALISTS])
            continue
        try:
            return best, trials.workshop.result(best, checked_on)
        except CheckFailed as error:
            if best == trials.plain:
                raise
            trials[best].failed, trials[best].reason = True, " ".join(error.cause.split())
    timed = [it for it in trials.known if trials[it].milliseconds]
    fastest = min(timed, key=lambda it: trials[it].milliseconds or 0)
    more = "" if complete else "Run it again: the time limit ended the search. "
    raise CheckFailed(
        f"no candidate meets the limits. The fastest is {fastest}, at {trials[fastest].milliseconds:.3g} ms, with a "
        f"loss of {trials.measured_loss(fastest, 'choosing')} in {trials.judge.metric}.",
        f"{more}Raise --max-latency or --max-loss, or add a smaller model. No artifact was written.",
    )


def rows(search: Search, winner: Candidate) -> list[Row]:
    trials, found = search.trials, []
    beaten = "slower" if search.goal.max_latency_ms is None else "less accurate, or slower"
    for candidate, trial in trials.known.items():
        graph, why_not = candidate.graph, search.objection(candidate) or trial.reason
        outcome = "timed" if trial.milliseconds else "dropped"
        found.append(
            Row(
                name=str(candidate),
                model=candidate.model,
                size=str(graph.size),
                precision=graph.precision,
                optimize=graph.optimize,
                skip_rewrites=graph.skip_rewrites,
                optimization_level=candidate.builder.optimization_level,
                aux_streams=candidate.builder.aux_streams,
                multiply_adds=trial.multiply_adds,
                accuracy=trials.accuracy(candidate, "choosing"),
                loss=trials.measured_loss(candidate, "choosing"),
                confirmed_accuracy=trials.accuracy(candidate, "confirming"),
                confirmed_loss=trials.measured_loss(candidate, "confirming"),
                latency_ms=trial.milliseconds,
                plain=candidate == trials.plain,
                status="chosen" if candidate == winner else "failed" if trial.failed else outcome,  # type: ignore[arg-type]
                reason=None if candidate == winner else why_not or (beaten if trial.milliseconds else "out of time"),
            )
        )
    return found
