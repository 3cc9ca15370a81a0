"""A job with a latency limit publishes a rate that holds when clients do not wait."""

from copy import deepcopy
from dataclasses import replace
from itertools import pairwise

import pytest

from benchmarks import verdicts
from benchmarks.simulated.jobs import tune
from benchmarks.simulated.store import MemoryStore
from tests.models import one_point
from tests.tuning.simulated import ANY_CONCURRENCY, SLEEPER, p99, runtime, up_to
from tritune.api.spec import Spec

AT_A_RATE = {"models": up_to(8, load={}), "constraints": p99(150)}
AT_A_CONCURRENCY = AT_A_RATE | {"models": up_to(8)}


@pytest.mark.parametrize(
    ("models", "spec", "at_a_rate"),
    [
        ([{}], {"constraints": p99(50)}, [True]),
        ([{}], {"constraints": [{"metric": "queueTime", "max": "5ms"}]}, [True]),
        ([{"llm": {}}], {"constraints": [{"metric": "firstTokenP99", "max": "1s"}]}, [True]),
        ([{}], {}, [False]),
        ([{}], {"constraints": [{"metric": "gpuMemory", "max": "1Gi"}]}, [False]),
        ([{"space": ANY_CONCURRENCY}, {}, {"constraints": []}], {"constraints": p99(50)}, [False, True, False]),
        ([{"constraints": p99(50)}, {}], {"colocate": True}, [True, True]),
        ([{"space": ANY_CONCURRENCY}, {}], {"colocate": True, "constraints": p99(50)}, [False, False]),
    ],
)
def test_which_models_are_measured_at_a_rate(models, spec, at_a_rate):
    named = [{"name": f"m{place}"} | model for place, model in enumerate(models)]
    spec = Spec.model_validate({"repository": {"path": "models"}, "models": named} | spec)
    assert [bool(spec.rate_of(model)) for model in spec.models] == at_a_rate


def test_the_headline_is_two_sustained_rates_and_replicas_follow_with_no_further_measurement():
    status = tune(runtime(), store := MemoryStore(), **AT_A_RATE, capacity={"targetRate": 1000})
    (best,), (own,) = status.best.models, status.baseline.models
    rates = [each.metrics["throughput"] for each in (best, own)]
    assert (best.arrivals, own.arrivals, best.concurrency) == ("Poisson", "Poisson", None)
    # Full batches would serve 210/s, and single requests 32/s.
    assert 120 < rates[0] <= best.request_rate < 205
    assert 8 < rates[1] <= own.request_rate < 22
    assert best.gain == pytest.approx(rates[0] / rates[1], rel=0.01)
    assert best.message.startswith("It sustains ")
    assert [each.capacity.sustained_rate for each in (best, own)] == pytest.approx(rates, rel=0.01)
    assert f"1000/s needs {best.capacity.replicas} replicas, against {own.capacity.replicas}" in best.message
    assert "Capacity" not in {entry.stage for entry in store.measurements()}
    assert [e.models[0].request_rate for e in store.measurements() if e.check == "Soak"][-1] == best.request_rate


@pytest.mark.parametrize("load", [ANY_CONCURRENCY, {"requestRate": {"values": [50]}}], ids=["concurrency", "one rate"])
def test_a_capacity_is_measured_where_the_job_asked_another_question(load):
    status = tune(runtime(), models=up_to(8, lowest=8, load=load), constraints=p99(150), capacity={"targetRate": 1000})
    assert 120 < status.best.models[0].capacity.sustained_rate < 205
    assert 8 < status.baseline.models[0].capacity.sustained_rate < 22


def test_a_rate_that_no_config_serves_fails_with_the_fix():
    status = tune(runtime(), models=up_to(8, load={"requestRate": {"values": [900]}}), constraints=p99(150))
    assert (status.phase, status.reason) == ("Failed", "RateNotAchieved")
    assert status.message.startswith("No config kept up. In the last try, 'm' did not achieve 900 requests/s")
    assert "space.requestRate" in status.message


def test_a_capacity_allows_for_stalls_that_short_measurements_miss():
    # Few clients wait in a stall, but all that arrive at a rate do.
    scenario = verdicts.Scenario.of(342)
    (best,) = scenario.run(capacity={"targetRate": 1000}).best.models
    assert scenario.trouble == "pauses"
    assert scenario.p99_at(verdicts.settings_of(best), best.capacity.sustained_rate) <= scenario.limit_ms


@pytest.fixture(scope="module", params=[(AT_A_CONCURRENCY, AT_A_RATE), (AT_A_RATE, AT_A_CONCURRENCY)])
def switched(request):
    before, after = request.param
    tune(runtime(), store := MemoryStore(), **before)
    return store, after | {"gate": {"maxRegressionPercent": 20}, "revision": "2"}


@pytest.mark.parametrize(("call_ms", "reason"), [(30, "Improved"), (55, "Regressed")])
def test_a_gate_compares_like_with_like(switched, call_ms, reason):
    store, spec = switched
    status = tune(runtime(replace(SLEEPER, call_ms=call_ms)), deepcopy(store), **spec)
    gate = status.searches[0].gate
    assert (status.reason, "Both were measured at a" in gate.message) == (reason, True)
    if gate.passed:
        assert gate.ratio == pytest.approx(1, abs=0.15)
        assert status.best.models[0].change.ratio is None


@pytest.mark.parametrize("seed", [10_002, 10_014, 12_142], ids=["pauses", "other work", "backlogs from other work"])
def test_a_baseline_that_was_confirmed_too_low_gives_no_false_gain(seed):
    scenario = verdicts.Scenario.of(seed, at_a_rate=True)
    assert verdicts.mistake(scenario, scenario.run()) is None


@pytest.mark.parametrize("seed", [10_014, 10_157, 59_137], ids=["other work", "pauses", "a spell with no repeat"])
def test_the_baseline_is_not_kept_where_a_higher_rate_may_be_hidden(seed):
    assert verdicts.Scenario.of(seed, at_a_rate=True).run().reason in ("Improved", "Inconclusive")


def test_a_model_whose_stalls_hit_one_request_in_a_hundred_soon_ends_with_nothing_published():
    stalling = replace(SLEEPER, call_ms=80, pause=(8, 1))
    status = tune(runtime(stalling), models=up_to(16, load={}), constraints=p99(300))
    assert status.reason in ("ConstraintsNotMet", "Inconclusive") and status.spent.seconds < 900


@pytest.mark.parametrize("seed", [10_030, 10_058, 12_186, 40_046])
def test_no_rate_is_published_at_which_a_models_stalls_break_the_limit(seed):
    scenario = verdicts.Scenario.of(seed, at_a_rate=True)
    assert scenario.trouble == "pauses"
    assert verdicts.mistake(scenario, scenario.run()) is None


@pytest.mark.parametrize("seed", [12_054, 12_057], ids=["constant other work", "short bursts"])
def test_the_intervals_at_a_rate_allow_for_what_other_work_has_cost(seed):
    scenario = verdicts.Scenario.of(seed, at_a_rate=True)
    assert dict(verdicts.intervals(scenario, scenario.run())) == {"throughput": True, "p99": True, "gain": True}


@pytest.mark.parametrize(
    ("model", "limit", "reason"),
    [(replace(SLEEPER, pause=(4, 1)), 300, "UnknownCapacity"), (SLEEPER, 33, "NoCapacity")],
    ids=["in doubt", "out of reach"],
)
def test_a_capacity_that_was_not_settled_is_not_called_impossible(model, limit, reason):
    asked = {"constraints": p99(limit), "capacity": {"targetRate": 100}, "verify": {"soakSeconds": 0}}
    status = tune(runtime(model), models=[one_point("m")], **asked)
    assert (status.best.models[0].capacity, status.warnings[0].reason) == (None, reason)
    assert status.warnings[0].message in status.message


def test_a_limit_that_a_reading_kept_is_not_called_impossible():
    assert verdicts.Scenario.of(12_046, at_a_rate=True).run().reason != "ConstraintsNotMet"


@pytest.mark.parametrize("seed", [10_001, 10_037])
def test_bursts_of_other_work_do_not_lower_the_baselines_rate_and_so_inflate_the_gain(seed):
    scenario = verdicts.Scenario.of(seed, at_a_rate=True)
    status = scenario.run()
    assert (status.reason, status.spent.seconds < 900) == ("Improved", True)
    assert status.baseline.models[0].request_rate > 0.7 * scenario.sustained(scenario.own)


@pytest.mark.parametrize("seed", [1072, 1080], ids=["planned again", "lowered after a miss"])
def test_a_confirmed_rate_is_not_given_up_for_one_that_is_nearly_the_same(seed):
    verdicts.Scenario.of(seed, at_a_rate=True).run(store := MemoryStore())
    for trial in store.saved.values():
        confirmed = {entry.models[0].request_rate for entry in trial.status.measurements if entry.stage == "Confirm"}
        assert all(higher > 1.025 * lower for lower, higher in pairwise(sorted(confirmed - {None})))
