import math
import random

import pytest

from benchmarks.family import config, p99_limit, target
from tritune.api.goals import Constraint, Objective
from tritune.api.metrics import Metric
from tritune.api.results import Traffic
from tritune.search.evidence import curve, top
from tritune.search.problem import Point, Problem
from tritune.search.ranking import meets_constraints, rank_key
from tritune.search.steps import Observation

X, P99, MEMORY = Metric.THROUGHPUT, Metric.LATENCY_P99, Metric.GPU_MEMORY
LIMITED = {"constraints": p99_limit(10)}
MIXED = {"objectives": (Objective(metric=X, weight=2), Objective(metric=P99))}
PROBLEM = Problem((config(),), (target(),))


@pytest.mark.parametrize(
    ("goal", "better", "worse"),
    [
        ({}, {X: 2}, {X: 1}),
        ({}, {X: 0.01}, {X: 0}),
        ({}, {X: 0}, {}),
        ({}, {X: 0}, {X: math.nan}),
        (LIMITED, {X: 1, P99: 10}, {X: 1000, P99: 10.01}),
        (LIMITED, {X: 1, P99: 11}, {X: 1000, P99: 12}),
        (LIMITED, {X: 1, P99: 1e6}, {X: 1000}),
        (MIXED, {X: 200, P99: 39}, {X: 100, P99: 10}),
        (MIXED, {X: 100, P99: 10}, {X: 200, P99: 41}),
        ({"objectives": (Objective(metric=X), Objective(metric=MEMORY))}, {X: 1000, MEMORY: 9}, {X: 10, MEMORY: 8}),
        ({"objectives": (Objective(metric=P99, direction="Maximize"),)}, {P99: 2}, {P99: 1}),
        ({"constraints": (Constraint(metric=P99, max="0ms"),)}, {X: 1, P99: 1}, {X: 2, P99: 2}),
    ],
)
def test_order(goal, better, worse):
    problem = Problem((), (target(**goal),))
    assert rank_key(problem, (better,)) > rank_key(problem, (worse,)) > rank_key(problem, ())


@pytest.mark.parametrize(
    ("readings", "kept"), [({X: 5}, True), ({X: 9}, True), ({X: 4.9}, False), ({X: 9.1}, False), ({}, False)]
)
def test_a_constraint_holds_between_its_bounds_and_never_without_a_figure(readings, kept):
    problem = Problem((), (target(constraints=(Constraint(metric=X, min=5, max=9),)),))
    assert meets_constraints(problem, (readings,)) is kept


def test_targets_count_by_weight():
    problem = Problem((), (target("a", weight=3), target("b")))
    assert rank_key(problem, ({X: 16}, {X: 1})).score == pytest.approx(math.log(8))


def test_the_order_is_total():
    rng, problem = random.Random(0), Problem((), (target(**LIMITED, **MIXED),))
    figures = (0, 1e-9, 5, 10, 20, 1e12, math.inf, math.nan)
    readings = [{metric: rng.choice(figures) for metric in (X, P99) if rng.random() < 0.8} for _ in range(200)]
    keys = sorted(rank_key(problem, (each,)) for each in readings)
    assert all(low <= high for place, low in enumerate(keys) for high in keys[place:])


def seen(batch, concurrency, throughput, p99=10, memory=100):
    settings = PROBLEM.baseline[0].model_copy(update={"max_batch_size": batch, "dynamic_batching": True})
    point = Point((settings,), (Traffic(name="model", concurrency=concurrency),))
    return Observation(point, ({X: throughput, P99: p99, MEMORY: memory},))


def throughputs(observations):
    return [each.readings[0][X] for each in observations]


def test_top_has_each_candidate_of_the_space_once_with_repeats_averaged():
    outside, failed_later = seen(3, 1, 999), seen(16, 1, 998)
    history = [seen(1, 1, 10), seen(1, 2, 42), seen(1, 2, 38), seen(2, 4, 45), seen(4, 4, 5), outside, failed_later]
    history += [seen(1, 2048, 997), Observation(failed_later.point, failed="config")]
    assert throughputs(top(PROBLEM, history, 2)) == pytest.approx([45, 40])


def test_the_curve_drops_what_is_beaten_on_every_count():
    history = [seen(1, 1, 10, 5), seen(1, 2, 30, 9), seen(1, 4, 29, 20), seen(2, 4, 20, 30, 50), seen(2, 8, 30, 9)]
    assert throughputs(curve(PROBLEM, history, 10)) == [10, 20, 30]


def test_a_thinned_curve_keeps_its_ends():
    history = [seen(1, load, load, load) for load in range(1, 100)]
    assert throughputs(curve(PROBLEM, history, 3)) == [1, 50, 99]
    assert curve(PROBLEM, [], 3) == []
