import random
from dataclasses import replace
from statistics import mean

import pytest

from benchmarks import arrivals
from benchmarks.family import config, member, p99_limit, target
from benchmarks.simulation import Model, Server, run, tune
from tritune.api.goals import Objective
from tritune.api.metrics import Metric
from tritune.api.reasons import Reason
from tritune.api.status import Outcome
from tritune.search.confirmed import Confirmed, Standing
from tritune.search.driver import next_step
from tritune.search.evidence import Evidence
from tritune.search.planner import predicted_latencies
from tritune.search.problem import Axis, ConfigAxes, Point, Problem, Rates
from tritune.search.steps import Confirm, Observation, Verdict

SERVER = Server({"model": Model(10, 0.5, device_share=0.8)})
LOWEST_P99 = (Objective(metric=Metric.LATENCY_P99),)


def problem(rates=arrivals.ANY_RATE, **goal):
    return arrivals.with_rates(Problem((config(),), (target(**goal),)), rates)


def test_simulated_servers_are_tuned_well_and_their_stated_rate_holds():
    members = [member(kind, 1001) for kind in ("GPU-bound", "CPU-bound", "sleeping", "memory wall")]
    scores = [arrivals.score(arrivals.with_rates(closed), server) for closed, server in members]
    assert mean(each["quality"] for each in scores) >= 0.93
    assert all(not each["misses"] and each["share"] > 0.75 for each in scores)


def test_a_favourite_whose_latency_falls_slowly_is_not_given_up():
    closed, server = member("noisy", 5)
    verdict, _ = arrivals.tune(arrivals.with_rates(closed), server)
    assert verdict.gain > 10


def test_a_tail_that_hardly_changes_with_the_rate_is_confirmed_near_its_limit():
    closed, server = member("sleeping", 1011)
    assert arrivals.tune(arrivals.with_rates(closed), server)[0].gain > 100


def test_a_rate_that_leaves_no_batch_to_spare_is_not_published_on_two_lucky_readings():
    closed, server = member("noisy", 1)
    verdict, _ = arrivals.tune(rated := arrivals.with_rates(closed), server)
    assert verdict.outcome == Outcome.IMPROVED
    assert not arrivals.misses(rated, server, verdict.best.point)


@pytest.mark.parametrize("strategy", ["Auto", "Brute"])
def test_a_fixed_rate_is_the_only_one_sent_and_the_baseline_may_fail_it(strategy):
    fixed = replace(problem(Axis((400.0,), listed=True), objectives=LOWEST_P99), strategy=strategy)
    verdict, history = arrivals.tune(fixed, SERVER)
    assert {seen.point.load[0].request_rate for seen in history} - {None} == {400}
    assert (verdict.outcome, verdict.baseline) == (Outcome.IMPROVED, None)
    assert verdict.best.point.load[0].request_rate == 400
    assert "does not achieve the rate" in verdict.message
    assert verdict.stopped.reason != Reason.BUDGET_SPENT


@pytest.mark.parametrize("strategy", ["Auto", "Brute"])
@pytest.mark.parametrize("budget", [1, 2, 5, 12])
def test_a_small_budget_still_ends_in_a_result_under_the_rate(strategy, budget):
    verdict, history = arrivals.tune(replace(problem(constraints=p99_limit(60)), strategy=strategy), SERVER, budget)
    assert sum(not seen.confirming for seen in history) <= budget
    assert verdict.best.point.load[0].arrivals == "Poisson"
    assert verdict.best.readings[0][Metric.LATENCY_P99] <= 60


def test_a_check_at_one_rate_takes_one_probe_one_reading_one_confirmation_and_the_soak():
    fixed = problem(Axis((50.0,), listed=True), objectives=LOWEST_P99, constraints=p99_limit(80))
    pinned = replace(fixed, configs=(ConfigAxes.pinned(fixed.baseline[0]),), check_only=True)
    verdict, history = arrivals.tune(pinned, SERVER)
    assert (verdict.outcome, [seen.point.load[0].level for seen in history]) == (Outcome.KEPT_BASELINE, [1, 50, 50, 50])


def test_instances_that_slow_each_other_are_not_taken_for_other_work():
    closed, server = member("no gain", 1)
    assert sum(not seen.confirming for seen in arrivals.tune(arrivals.with_rates(closed), server)[1]) < 20


def test_a_rate_that_nothing_achieves_fails_with_that_reason():
    verdict, _ = arrivals.tune(problem(Axis((50_000.0,), listed=True), objectives=LOWEST_P99), SERVER)
    assert verdict.outcome is Outcome.FAILED
    assert Reason.RATE_NOT_ACHIEVED in verdict.message


def test_a_limit_below_the_service_time_is_missed_without_a_walk_to_the_slowest_rates():
    verdict, history = arrivals.tune(problem(constraints=p99_limit(5)), SERVER)
    assert verdict.outcome is Outcome.CONSTRAINTS_NOT_MET
    assert len(history) < 20 and not any(seen.point.load[0].request_rate for seen in history)


def test_a_limit_that_only_another_config_can_keep_still_ends_at_a_rate():
    server = Server({"model": Model(10, 0.5, effects={("kernel", "fused"): 0.1})})
    axes = config(fields={"kernel": Axis((None, "fused"), listed=True)})
    verdict, _ = arrivals.tune(arrivals.with_rates(Problem((axes,), (target(constraints=p99_limit(6)),))), server)
    assert (verdict.outcome, verdict.best.point.load[0].arrivals) == (Outcome.IMPROVED, "Poisson")


def test_no_rate_is_sent_that_a_config_has_not_nearly_served():
    for kind in ("GPU-bound", "cliff", "sleeping"):
        closed, server = member(kind, 1003)
        _, history = arrivals.tune(arrivals.with_rates(closed), server)
        for place, seen in enumerate(history):
            own = (e for e in history[:place] if e.readings and e.point.candidate == seen.point.candidate)
            most = max((each.readings[0][Metric.THROUGHPUT] for each in own), default=0)
            assert (seen.point.load[0].request_rate or 0) <= 1.5 * most


def test_given_rates_are_first_tried_on_small_configs():
    rates = {"a": 750.0, "b": 1000.0, "c": 300.0}
    server = Server({name: Model(2000 / rate, 0.03) for name, rate in rates.items()})
    goal = {"objectives": LOWEST_P99, "constraints": p99_limit(30)}
    targets = tuple(target(n, rates=Rates(Axis((r,), listed=True), "Poisson"), **goal) for n, r in rates.items())
    group, history = Problem(tuple(map(config, rates)), targets), []
    while (point := next_step(group, history, remaining=100).point).candidate == group.baseline:
        behind = Observation(point, failed="load", reason=Reason.RATE_NOT_ACHIEVED)
        history.append(behind if point.load[0].request_rate else server.measure(group, point, random.Random(0)))
    assert len(history) <= 3
    assert all(2 <= each.batch_limit <= 32 and each.instance_count <= 2 for each in point.candidate)


def test_brute_climbs_an_open_range_from_near_the_best_rate_so_far():
    axes = config(max_batch_size=Axis((8,)), instance_count=Axis((1, 2)))
    verdict, history = arrivals.tune(
        replace(problem(constraints=p99_limit(60)), configs=(axes,), strategy="Brute"), SERVER
    )
    rates = [seen.point.load[0].request_rate for seen in history if seen.point.candidate[0].instance_count == 2]
    assert min(rates) >= 256 and verdict.best.point.load[0].request_rate > 800
    assert min(seen.point.load[0].level for seen in history[1:]) > 8


def test_a_full_gpu_takes_few_loads():
    server = Server({"model": Model(1.8, 0.05, device_share=1)}, overhead_ms=0.6)
    verdict, history = arrivals.tune(problem(constraints=p99_limit(25)), server)
    assert verdict.best.point.load[0].request_rate > 18_000
    assert len({seen.point.candidate for seen in history}) <= 5


def test_a_model_that_takes_seconds_is_read_at_a_rate_only_to_confirm():
    verdict, history = arrivals.tune(problem(constraints=p99_limit(15_000)), Server({"model": Model(0, 3000, cores=2)}))
    assert (verdict.outcome, 0.3 < verdict.best.point.load[0].request_rate < 0.6) == (Outcome.IMPROVED, True)
    assert all(seen.confirming for seen in history if seen.point.load[0].request_rate)


def test_a_measured_config_has_a_predicted_latency_at_any_rate():
    closed = Problem((config(),), (target(),))
    verdict, history = tune(closed, SERVER)
    (curve,) = predicted_latencies(closed, history, [candidate := verdict.best.point.candidate])
    for rate, milliseconds in curve[2:7]:
        point = Point(candidate, (problem().targets[0].traffic(rate, 1),))
        truth = arrivals.under_arrivals(SERVER, point, 10, random.Random(0)).readings[0][Metric.LATENCY_P99]
        assert milliseconds == pytest.approx(truth, rel=0.35)


def test_one_stall_in_the_search_does_not_set_the_baselines_rate():
    rated, rng, stalls = problem(constraints=p99_limit(60)), random.Random(0), [900]

    def measure(point, confirming):
        if not point.load[0].request_rate:
            return SERVER.measure(rated, point, rng, confirming=confirming)
        seen = replace(arrivals.under_arrivals(SERVER, point, 2, rng, own=True), confirming=confirming)
        if stalls:
            stalled = {Metric.LATENCY_P50: 15, Metric.LATENCY_P95: 40, Metric.LATENCY_P99: stalls.pop()}
            return replace(seen, readings=({**seen.readings[0], **stalled},))
        return seen

    rate = run(rated, measure)[0].baseline.point.load[0].request_rate
    assert rate > 0.8 * arrivals.edge(rated, SERVER, rated.baseline, above=1)


def test_a_config_that_is_predicted_to_gain_nothing_is_not_confirmed():
    rated = replace(problem(constraints=p99_limit(60)), configs=(config(instance_count=Axis((1,))),))
    verdict, history = arrivals.tune(rated, Server({"model": Model(0, 10)}))
    assert verdict.outcome == Outcome.KEPT_BASELINE
    assert {seen.point.candidate for seen in history if seen.confirming} == {rated.baseline}


def test_backlogs_beside_a_slowed_probe_are_not_taken_again_without_end():
    rated, rng = problem(constraints=p99_limit(60)), random.Random(0)
    rated = replace(rated, configs=(ConfigAxes.pinned(rated.baseline[0]),), check_only=True)
    first = next_step(rated, [], remaining=100).point
    history = [Server({"model": Model(30, 1.5, device_share=0.8)}).measure(rated, first, rng)]
    history.append(SERVER.measure(rated, first, rng))
    for _ in range(12):
        point = next_step(rated, history, remaining=100).point
        if 0 < (point.load[0].request_rate or 0) < 20:
            return
        behind = Observation(point, failed="load", reason=Reason.RATE_NOT_ACHIEVED)
        history.append(behind if point.load[0].request_rate else SERVER.measure(rated, point, rng))
    pytest.fail(f"The rate was not lowered: {[seen.point.load[0].level for seen in history]}")


def _on_a_noisy_machine(rated, *, inherited=False):
    """The verdict and what was measured, after an uneven probe of the baseline and one of a far faster config."""
    rng, faster = random.Random(0), tune(Problem((config(),), (target(),)), SERVER, 8)[0].best.point.candidate
    load = (rated.targets[0].traffic(10, 1).closed(32),)
    history = [
        replace(SERVER.measure(rated, Point(faster, load), rng), inherited=inherited),
        replace(SERVER.measure(rated, Point(rated.baseline, load), rng), noise=0.2),
    ]
    while not isinstance(step := next_step(rated, history, remaining=20 - len(history)), Verdict):
        if step.point.load[0].request_rate:
            seen = arrivals.under_arrivals(SERVER, step.point, 2, rng, own=True)
        else:
            seen = SERVER.measure(rated, step.point, rng)
        history.append(replace(seen, confirming=isinstance(step, Confirm)))
    return step, history[2:]


@pytest.mark.parametrize("rates", [(10.0, 20.0), (20.0, 50_000.0)])
def test_a_baseline_is_kept_on_a_noisy_machine_if_no_config_serves_a_higher_listed_rate(rates):
    verdict, _ = _on_a_noisy_machine(problem(Axis(rates, listed=True), constraints=p99_limit(60)))
    assert (verdict.outcome, verdict.best.point.load[0].request_rate) == (Outcome.KEPT_BASELINE, 20)


def test_a_stored_probe_of_a_config_outside_the_space_is_not_repeated():
    rated = problem(constraints=p99_limit(60))
    rated = replace(rated, configs=(ConfigAxes.pinned(rated.baseline[0]),), check_only=True)
    _, measured = _on_a_noisy_machine(rated, inherited=True)
    assert {seen.point.candidate for seen in measured} == {rated.baseline}


def test_a_rate_at_which_two_of_three_soaks_stalled_is_not_kept():
    rated = replace(problem(constraints=p99_limit(60)), soaks=True)
    point = Point(rated.baseline, (rated.targets[0].traffic(20, 1),))

    def seen(p99, soak):
        figures = {Metric.THROUGHPUT: 20, Metric.LATENCY_P50: 11, Metric.LATENCY_P95: 0.7 * p99}
        return Observation(point, ({**figures, Metric.LATENCY_P99: p99},), confirming=True, soak=soak)

    history = [seen(20, False), seen(20, False), seen(70, True), seen(20, True), seen(70, True)]
    assert Confirmed(Evidence(rated, history), point).standing is Standing.BREAKS


def test_a_rate_that_breaks_its_soak_is_lowered_and_not_soaked_again():
    rated = replace(problem(constraints=p99_limit(60)), soaks=True)
    point = Point(rated.baseline, (rated.targets[0].traffic(20, 1),))

    def seen(p99, batch_ms, soak):
        figures = {Metric.THROUGHPUT: 20, Metric.LATENCY_P99: p99, Metric.COMPUTE_TIME: batch_ms}
        return Observation(point, (figures,), confirming=True, soak=soak)

    slowed = Confirmed(Evidence(rated, [seen(40, 10, False), seen(40, 10, False), seen(70, 16, True)]), point)
    assert (slowed.standing, slowed.at_worst()[0][Metric.LATENCY_P99] >= 70) == (Standing.BREAKS, True)
