"""The search's logic, on made-up machines whose best build is known."""

import itertools
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tfexport import CheckFailed
from tfexport.core.options import BuilderOptions, GraphOptions, Size
from tfexport.core.progress import silent
from tfexport.tuning import choice
from tfexport.tuning.candidates import Candidate, ladders
from tfexport.tuning.results import Goal
from tfexport.tuning.search import Search
from tfexport.tuning.trials import Trials

REWRITES = ("one", "two", "three")
MODELS = ("first", "second")
LADDERS = ladders(SimpleNamespace(size_multiple=32, keeps_proportions=True), Size(640, 640), Size(1080, 1920))
PLAIN = Candidate("first", GraphOptions(Size(640, 640), optimize=False), BuilderOptions())


class Machine(Trials):
    """Each setting changes the time by a factor of its own, and accuracy falls with the long side."""

    def __init__(self, seed):
        memory = {}
        journal = SimpleNamespace(
            value=lambda key, measure: memory[key] if key in memory else memory.setdefault(key, measure())
        )
        workshop = SimpleNamespace(builds_engines=True, result=lambda *_: None)
        super().__init__(workshop, SimpleNamespace(metric="mAP"), journal, silent, PLAIN)
        random, self.built, self.unlucky = np.random.default_rng(seed), set(), set()
        self.factor = {it: random.uniform(0.85, 1.1) for it in (*REWRITES, 5, 0, 4)} | {None: 1, "fp16": 1, "first": 1}
        self.factor |= {"int8": random.uniform(0.6, 1.2), "second": random.uniform(0.7, 1.5)}
        self.slope, self.lost = random.uniform(2, 12), {"int8": random.uniform(0, 1), "second": random.uniform(-1, 1)}

    def true_loss(self, it, half="choosing"):
        lost = self.lost.get(it.model, 0) + self.lost.get(it.graph.precision, 0)
        return round(
            lost + self.slope * (1 - it.graph.size.width / 640) + 9 * ((it.graph.size, half) in self.unlucky), 2
        )

    def true_time(self, it):
        on = [name for name in REWRITES if it.graph.optimize and name not in it.graph.skip_rewrites]
        keys = [it.model, it.graph.precision, *on, it.builder.optimization_level, it.builder.aux_streams]
        return (1 + it.pixels / 1e5) * np.prod([self.factor[key] for key in keys])

    def exports(self, candidate):
        self[candidate].rewrites = [it for it in REWRITES if it not in candidate.graph.skip_rewrites]
        return True

    def loss(self, candidate, half):
        self.exports(candidate)
        self._scores["", half], self._scores[candidate.arithmetic, half] = 0, -self.true_loss(candidate, half)
        return self.measured_loss(candidate, half)

    def _race(self, candidates, length):
        self.built.update(candidates)
        times = list(map(self.true_time, candidates))
        return [
            SimpleNamespace(median=it, ratio=SimpleNamespace(**dict.fromkeys(["value", "low", "high"], it / times[0])))
            for it in times
        ]

    def tune(self, precisions=(), **goal):
        goal = Goal(**{"max_loss": None, "max_latency_ms": None, **goal})
        search = Search(self, goal, dict.fromkeys(MODELS, LADDERS), precisions)
        self.start()
        search.run()
        winner = choice.choose(search, None, True)[0]
        self.rows = choice.rows(search, winner)
        return winner


def everything(precisions):
    subsets = [it for count in range(4) for it in itertools.combinations(REWRITES, count)]
    return [
        Candidate(model, GraphOptions(size, precision=precision, skip_rewrites=skipped), BuilderOptions(*builder))
        for model, size, precision in itertools.product(MODELS, set(itertools.chain(*LADDERS)), precisions)
        for skipped in (subsets if precision == "fp16" else [()])
        for builder in itertools.product([None, 5], [None, 0, 4])
    ]


EVERYTHING = everything(["fp16", "int8"])


@settings(max_examples=20, deadline=None, derandomize=True)
@given(st.integers(0, 9999))
def test_the_fastest_is_found_with_few_builds(seed):
    machine = Machine(seed)
    winner = machine.tune(["int8"], max_loss=1)
    best = min(machine.true_time(it) for it in EVERYTHING if machine.true_loss(it) <= 1)
    assert machine.true_loss(winner) <= 1 and machine.true_time(winner) <= min(1.05 * best, machine.true_time(PLAIN))
    assert len(machine.built) <= 25 and all(machine.true_loss(it) <= 1 for it in machine.built)
    assert all(bool(it.reason) != (it.status == "chosen") and it.reason != "out of time" for it in machine.rows)


@settings(max_examples=20, deadline=None, derandomize=True)
@given(st.integers(0, 9999), st.floats(1.5, 6))
def test_the_most_accurate_within_a_latency_is_found(seed, limit):
    machine = Machine(seed)
    winner = machine.tune(["int8"], max_latency_ms=limit)
    best = min(machine.true_loss(it) for it in EVERYTHING if machine.true_time(it) <= limit / 1.05)
    assert machine.true_time(winner) <= limit and machine.true_loss(winner) <= best


def test_a_size_that_only_suits_the_choosing_images_is_never_built():
    lucky, machine = Machine(0).tune(max_loss=2).graph.size, Machine(0)
    machine.unlucky.add((lucky, "confirming"))
    assert machine.tune(max_loss=2).graph.size != lucky and all(it.graph.size != lucky for it in machine.built)
    assert "over --max-loss on the images that confirm" in [it.reason for it in machine.rows]


def test_a_winner_that_fails_its_check_gives_way():
    first, machine = Machine(0).tune(max_loss=1), Machine(0)

    def result(candidate, images):
        if candidate == first:
            raise CheckFailed("it differs.", "")

    machine.workshop.result = result
    assert machine.tune(max_loss=1) != first and ("failed", "it differs.") in [
        (it.status, it.reason) for it in machine.rows
    ]


def test_fp32_is_tried_when_fp16_loses_too_much():
    machine = Machine(0)
    machine.lost["fp16"], machine.factor["fp32"] = 5, 2
    winner = machine.tune(max_loss=1)
    assert winner.graph.precision == "fp32" and machine.true_loss(winner) <= 1


def test_a_latency_that_nothing_meets_names_the_fastest():
    with pytest.raises(CheckFailed, match=r"no candidate meets the limits. The fastest is \w+ 96x160 FP16"):
        Machine(0).tune(max_latency_ms=0.01)
