import itertools
import math
import random
from collections import Counter
from dataclasses import replace

import pytest

from benchmarks.family import config, doubling, member, p99_limit, target
from benchmarks.simulation import Model, Server, run, tune
from tritune.api.goals import Constraint
from tritune.api.metrics import Metric
from tritune.api.reasons import Reason
from tritune.api.status import Outcome
from tritune.search.problem import Axis, Problem
from tritune.search.steps import Observation

X, P99 = Metric.THROUGHPUT, Metric.LATENCY_P99


def problem_of(counts=(2,), concurrency=(4,), strategy="Brute", **goal):
    """The baseline has one instance."""
    axes = config(baseline=(0, 1, False), instance_count=Axis(counts, listed=True))
    return Problem((axes,), (target(concurrency=Axis(concurrency, listed=True), **goal),), strategy)


def scripted(problem, searched, confirmed=None, noise=None):
    """Throughput and p99 by instance count, or by count and concurrency. None fails."""

    def measure(point, confirming):
        table = searched | (confirmed or {}) if confirming else searched
        count = point.candidate[0].instance_count
        figures = table.get((count, point.load[0].concurrency), table.get(count))
        if figures is None:
            return Observation(point, failed="config", reason=Reason.MODEL_LOAD_FAILED, confirming=confirming)
        return Observation(point, (dict(zip((X, P99), figures, strict=True)),), noise=noise, confirming=confirming)

    verdict, history = run(problem, measure)
    return verdict, [each.point.candidate[0].instance_count for each in history if each.confirming]


def winner(verdict):
    return verdict.best.point.candidate[0].instance_count, verdict.best.point.load[0].concurrency


def test_one_pair_confirms_a_clear_gain_and_only_its_figures_are_published():
    verdict, confirms = scripted(problem_of(), {1: (100, 9), 2: (210, 9)}, {1: (101, 8), 2: (202, 7)})
    assert (verdict.outcome, confirms, verdict.gain) == (Outcome.IMPROVED, [2, 1], pytest.approx(2))
    assert (verdict.best.readings, verdict.baseline.readings) == (({X: 202, P99: 7},), ({X: 101, P99: 8},))
    assert verdict.gain_interval[0] < 2 < verdict.gain_interval[1]
    assert verdict.warnings == ()


@pytest.mark.parametrize(
    ("throughput", "noise", "outcome", "most"),
    [
        (102, None, Outcome.KEPT_BASELINE, 5),
        (90, None, Outcome.KEPT_BASELINE, 2),
        (110, None, Outcome.IMPROVED, 4),
        (110, 0.1, Outcome.INCONCLUSIVE, 24),
        (130, 0.1, Outcome.IMPROVED, 6),
    ],
)
def test_doubt_costs_more_pairs(throughput, noise, outcome, most):
    verdict, made = scripted(problem_of(), {1: (100, 9), 2: (throughput, 9)}, noise=noise)
    assert verdict.outcome == outcome
    assert len(made) <= most


@pytest.mark.parametrize(("mark", "confirms"), [(80, 1), (99, 4), (101, 4), (125, 1)])
def test_a_result_near_a_gates_mark_is_measured_again(mark, confirms):
    _, made = scripted(replace(problem_of(counts=(1,)), pass_mark=math.log(mark)), {1: (100, 9)})
    assert len(made) == confirms


def in_turn(problem, searched, **confirmed):
    """Throughputs of the baseline and its rival: one in the search, and one for each confirm, the last for ever."""
    left = {1: list(confirmed["own"]), 2: list(confirmed["rival"])}

    def measure(point, confirming):
        count = point.candidate[0].instance_count
        rate = (left[count].pop(0) if left[count][1:] else left[count][0]) if confirming else searched[count - 1]
        return Observation(point, ({X: rate, P99: 9},), confirming=confirming)

    return run(problem, measure)[0]


@pytest.mark.parametrize(
    ("searched", "own", "rival", "gain"),
    [
        ((100, 200), [100], [70, 200], 2),
        ((100, 100), [35, 100], [100], 1),
        ((100, 70), [100], [200], 2),
        ((35, 100), [100], [100], 1),
        ((100, 200), [100], [100], 1),
    ],
    ids=["a slow winner", "a slow baseline", "a gain hidden in the search", "a gain made up", "one fast reading"],
)
def test_one_odd_reading_does_not_decide(searched, own, rival, gain):
    verdict = in_turn(problem_of(), searched, own=own, rival=rival)
    assert verdict.gain == pytest.approx(gain, rel=0.01)
    assert [note.reason for note in verdict.warnings] == [Reason.UNSTABLE]


def slowed_at_random(gain, seed):
    """Every measurement is up to twice as slow as the truth."""
    rng = random.Random(seed)

    def measure(point, confirming):
        rate = 100 * gain ** (point.candidate[0].instance_count - 1) / rng.uniform(1, 2)
        return Observation(point, ({X: rate, P99: 1000 / rate},), confirming=confirming)

    return run(problem_of(concurrency=(2, 4, 8, 16)), measure)


@pytest.mark.parametrize(("gain", "mean_cost"), [(2.3, 16), (7, 16)])
def test_noise_widens_the_interval_of_a_large_gain_and_never_hides_it(gain, mean_cost):
    runs = [slowed_at_random(gain, seed) for seed in range(20)]
    assert {verdict.outcome for verdict, _ in runs} == {Outcome.IMPROVED}
    assert sum(len(history) for _, history in runs) <= mean_cost * len(runs)
    assert sum(verdict.gain_interval[0] < gain < verdict.gain_interval[1] for verdict, _ in runs) >= 0.85 * len(runs)


def test_a_machine_that_slows_every_measurement_makes_up_no_gain():
    assert Counter(slowed_at_random(1, seed)[0].outcome for seed in range(25))[Outcome.IMPROVED] == 0


def test_a_gain_of_hundreds_is_confirmed_however_much_the_winners_readings_differ():
    verdict = in_turn(problem_of(), (33, 4000), own=[33], rival=[37, 16_000, 4000, 15_000, 9000, 16_000])
    assert verdict.outcome == Outcome.IMPROVED
    assert verdict.gain > 100


def test_after_many_near_misses_the_best_safe_config_is_confirmed():
    near = range(3, 15)
    searched = {1: (100, 5), 2: (400, 6)} | {count: (600 + 40 * count, 9.9) for count in near}
    problem = problem_of((2, *near), constraints=p99_limit(10))
    verdict, confirms = scripted(problem, searched, {count: (600 + 40 * count, 11) for count in near})
    assert (verdict.outcome, winner(verdict), verdict.gain) == (Outcome.IMPROVED, (2, 4), pytest.approx(4))
    assert len(confirms) <= 8


@pytest.mark.parametrize("seed", [1005, 1007])
def test_a_rough_server_whose_best_points_lie_on_the_limit_gets_a_result(seed):
    verdict, _ = tune(*member("rough", seed))
    assert verdict.outcome == Outcome.IMPROVED
    assert verdict.gain > 10


def test_a_limit_that_the_readings_cannot_settle_is_not_called_kept():
    problem = problem_of(counts=(1,), constraints=p99_limit(10))
    verdict, confirms = scripted(problem, {1: (100, 9.9)}, noise=0.15)
    assert (verdict.outcome, len(confirms)) == (Outcome.INCONCLUSIVE, 3)


def after_one_uneven_reading(problem, p99, seed):
    """Two equal configs. The very first reading has uneven windows, and all agree within a few per cent."""
    rng, count = random.Random(seed), itertools.count()

    def measure(point, confirming):
        pace = rng.lognormvariate(0.05 * confirming, 0.015)
        readings = {X: 117 * pace, P99: p99 * rng.lognormvariate(0, 0.01)}
        return Observation(point, (readings,), noise=0.02 if next(count) else 0.2, confirming=confirming)

    return run(problem, measure)


@pytest.mark.parametrize("seed", range(5))
def test_a_sign_of_other_work_casts_no_doubt_on_readings_that_agree(seed):
    verdict, _ = after_one_uneven_reading(problem_of(concurrency=(1,), constraints=p99_limit(120)), 199, seed)
    assert verdict.outcome == Outcome.CONSTRAINTS_NOT_MET
    verdict, history = after_one_uneven_reading(problem_of(concurrency=(1,)), 9, seed)
    assert verdict.outcome == Outcome.KEPT_BASELINE
    assert sum(each.confirming for each in history) <= 8


def test_a_lucky_reading_is_not_a_gain():
    verdict, _ = scripted(problem_of(), {1: (100, 9), 2: (112, 9)}, {2: (100, 9)})
    assert (verdict.outcome, verdict.gain, verdict.best) == (Outcome.KEPT_BASELINE, 1, verdict.baseline)


@pytest.mark.parametrize(
    ("confirmed", "expected"),
    [({(3, 8): (300, 15)}, (3, 4)), ({(3, 8): (300, 15), (3, 4): (250, 14)}, (2, 4)), ({(3, 8): None}, (2, 4))],
)
def test_a_winner_that_falls_when_confirmed_gives_way(confirmed, expected):
    problem = problem_of((2, 3), (4, 8), constraints=p99_limit(10))
    verdict, _ = scripted(problem, {1: (100, 5), 2: (200, 5), (3, 4): (250, 5), (3, 8): (300, 9)}, confirmed)
    assert (verdict.outcome, winner(verdict)) == (Outcome.IMPROVED, expected)


def test_a_winner_backs_off_to_a_load_that_the_search_never_measured():
    axes = config(baseline=(0, 1, False), instance_count=Axis((32,)))
    problem = Problem((axes,), (target(constraints=p99_limit(100)),))
    server = Server({"model": Model(0, 30)}, tail=1)

    def measure(point, confirming):
        truth = replace(server.truth(problem, point), confirming=confirming)
        slow = confirming and point.load[0].concurrency >= 30
        return replace(truth, readings=({**truth.readings[0], P99: 120},)) if slow else truth

    verdict, history = run(problem, measure)
    assert 16 < winner(verdict)[1] < 30
    assert len([each for each in history if each.point == verdict.best.point]) >= 2


def test_a_baseline_that_breaks_a_constraint_loses_to_a_slower_config():
    verdict, _ = scripted(problem_of(constraints=p99_limit(10)), {1: (100, 20), 2: (50, 5)})
    assert (verdict.outcome, verdict.gain) == (Outcome.IMPROVED, pytest.approx(0.5))
    assert "latencyP99 is 20ms" in verdict.message


def test_of_configs_that_tie_the_cheapest_wins_at_its_lowest_load():
    figures = {1: (100, 5), (2, 4): (150, 5), (2, 8): (199, 9), (2, 16): (200, 18), 3: (203, 5)}
    assert winner(scripted(problem_of((2, 3), (4, 8, 16)), figures)[0]) == (2, 8)


@pytest.mark.parametrize("strategy", ["Auto", "Brute"])
def test_an_impossible_limit_is_named_and_costs_little(strategy):
    axes = config(max_batch_size=Axis((1, 4), listed=True), instance_count=Axis((1,)))
    problem = Problem((axes,), (target(constraints=p99_limit(10)),), strategy)
    verdict, history = tune(problem, Server({"model": Model(50, 1)}))
    assert (verdict.outcome, verdict.gain) == (Outcome.CONSTRAINTS_NOT_MET, None)
    assert f"latencyP99 is {verdict.best.readings[0][P99]:.4g}ms, against a max of 10ms" in verdict.message
    assert len(history) <= 5


def test_a_constraint_on_a_figure_that_cannot_be_had_is_not_met():
    problem = problem_of(constraints=(Constraint(metric=Metric.GPU_POWER, max="300W"),))
    verdict, _ = scripted(problem, {1: (100, 5), 2: (200, 5)})
    assert verdict.outcome == Outcome.CONSTRAINTS_NOT_MET
    assert "gpuPower could not be measured" in verdict.message


def test_a_baseline_that_drifts_is_reported():
    verdict, _ = scripted(problem_of(), {1: (100, 5), 2: (300, 5)}, {1: (85, 5), 2: (255, 5)})
    assert [note.reason for note in verdict.warnings] == [Reason.BASELINE_DRIFT]
    assert verdict.gain == pytest.approx(3)


@pytest.mark.parametrize("strategy", ["Auto", "Brute"])
def test_when_nothing_works_the_search_fails_with_the_reason(strategy):
    verdict, _ = scripted(problem_of(strategy=strategy), {})
    assert (verdict.outcome, verdict.best) == (Outcome.FAILED, None)
    assert Reason.MODEL_LOAD_FAILED in verdict.message


@pytest.mark.parametrize("strategy", ["Auto", "Brute"])
@pytest.mark.parametrize(("budget", "outcome"), [(0, Outcome.KEPT_BASELINE), (3, Outcome.IMPROVED)])
def test_a_spent_budget_still_confirms(strategy, budget, outcome):
    problem = Problem((config(instance_count=Axis((2, 3, 4, 5))),), (target(concurrency=Axis((8,))),), strategy)
    verdict, history = tune(problem, Server({"model": Model(30, 1)}), budget)
    assert (verdict.outcome, verdict.stopped.reason) == (outcome, Reason.BUDGET_SPENT)
    assert sum(not each.confirming for each in history) == max(budget, 1)
    assert history[-1].confirming


@pytest.mark.parametrize(
    ("strategy", "noise", "reports_noise", "runs"),
    [("Brute", 0.02, False, 60), ("Brute", 0.05, True, 60), ("Brute", 0.05, False, 60), ("Auto", 0.04, False, 40)],
)
def test_noise_is_rarely_sold_as_a_gain(strategy, noise, reports_noise, runs):
    axes = config(baseline=(4, 2, False), max_batch_size=doubling(2), instance_count=Axis((1, 2)))
    server = Server({"model": Model(0, 25, cores=1)}, noise=noise, reports_noise=reports_noise)
    outcomes = [tune(Problem((axes,), (target(),), strategy, seed), server)[0].outcome for seed in range(runs)]
    assert outcomes.count(Outcome.IMPROVED) <= 0.05 * runs


@pytest.mark.parametrize(("noise", "reports_noise"), [(0.02, False), (0.05, True)])
def test_intervals_hold_the_truth(noise, reports_noise):
    server = Server({"model": Model(0, 25)}, noise=noise, reports_noise=reports_noise)
    held = []
    for seed in range(300):
        problem = replace(problem_of(), seed=seed)
        verdict, _ = tune(problem, server)
        best, baseline = (server.truth(problem, each.point).readings[0] for each in (verdict.best, verdict.baseline))
        intervals = (verdict.best.intervals[0][X], verdict.best.intervals[0][P99], verdict.gain_interval)
        truths = (best[X], best[P99], best[X] / baseline[X])
        held.append([low <= truth <= high for (low, high), truth in zip(intervals, truths, strict=True)])
    assert all(0.93 <= sum(column) / len(held) < 1 for column in zip(*held, strict=True))
