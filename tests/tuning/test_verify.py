"""The checks of the winner, and verdicts under noise, on a simulated server."""

import random
from dataclasses import replace

import pytest

from benchmarks import verdicts
from benchmarks.live import busy_demo
from benchmarks.live.case import ROOT, Case
from benchmarks.simulated.jobs import config, tune
from benchmarks.simulated.store import MemoryStore
from tests.models import one_point, space
from tests.tuning.simulated import BRUTE, SLEEPER, TWO_CONFIGS, checks, p99, runtime, up_to, warnings
from tritune.triton import config as configs

MEMORY_LIMIT = [{"metric": "hostMemory", "max": "600Mi"}]


def published(status):
    return configs.settings_of(configs.parse(status.best.models[0].config))


def test_a_sound_winner_passes_every_check():
    status = tune(runtime(), models=up_to(8), constraints=p99(150))
    found = {name: check.result for name, check in checks(status).items()}
    assert found == dict.fromkeys(("Requests", "Outputs", "LightLoad", "Overload", "Soak"), "Passed")
    assert warnings(status) == {}


def test_checks_can_be_turned_off_and_say_so():
    store = MemoryStore()
    status = tune(runtime(), store, models=TWO_CONFIGS, search=BRUTE, verify={"outputs": False, "soakSeconds": 0})
    assert [name for name, check in checks(status).items() if check.result == "Skipped"] == [
        "Outputs",
        "LightLoad",
        "Soak",
    ]
    assert "Soak" not in [entry.check for entry in store.measurements()]


def test_no_winner_refuses_a_request_that_the_baseline_accepts():
    model = replace(SLEEPER, config=config("m", 32), call_ms=25, item_ms=6)
    status = tune(runtime(model), models=[{"name": "m", "space": space(instanceCount=[1])}], constraints=p99(200))
    assert (status.reason, checks(status)["Requests"].result) == ("Improved", "Passed")
    assert published(status).max_batch_size >= 32


def test_a_lower_max_batch_that_the_job_lists_bounds_the_batches_and_refuses_nothing():
    status = tune(runtime(replace(SLEEPER, config=config("m", 32))), models=TWO_CONFIGS, search=BRUTE)
    assert (published(status).max_batch_size, published(status).batch_limit) == (32, 8)
    assert (checks(status)["Requests"].result, warnings(status)) == ("Passed", {})


def test_a_config_that_fails_at_any_load_is_out_and_the_largest_safe_one_wins():
    model = replace(SLEEPER, config=config("m", 32), batch_error=lambda items: "workspace too small" * (items > 8))
    status = tune(runtime(model), models=up_to(32, lowest=32))
    assert (published(status).max_batch_size, published(status).batch_limit) == (32, 8)
    assert "workspace too small" in warnings(status)["Rejected"]


def test_full_batches_find_a_failure_that_the_jobs_own_load_never_reaches():
    model = replace(SLEEPER, batch_error=lambda items: "workspace too small" * (items > 8))
    knobs = space(maxBatchSize=[2, 16], instanceCount=[1], concurrency=[8])
    status = tune(runtime(model), models=[{"name": "m", "space": knobs}], search=BRUTE)
    (rejected,) = status.searches[0].rejected
    assert (published(status).max_batch_size, rejected.check, rejected.reason) == (2, "Outputs", "InferenceFailed")


def test_a_failure_that_the_baseline_has_too_is_a_warning():
    own = config("m", 16, extra="dynamic_batching { max_queue_delay_microseconds: 50000 }")
    model = replace(SLEEPER, config=own, batch_error=lambda items: "workspace too small" * (items > 8))
    knobs = space(maxBatchSize=[16], instanceCount=[1], concurrency=[4], maxQueueDelayMicroseconds=[0])
    status = tune(runtime(model), models=[{"name": "m", "space": knobs}], search=BRUTE)
    assert (status.reason, checks(status)["Overload"].result) == ("Improved", "Failed")
    assert "Your own config does so too" in warnings(status)["InferenceFailed"]


def test_a_queue_delay_that_breaks_the_limit_at_light_load_is_rejected():
    knobs = space(maxBatchSize=[8], instanceCount=[1], concurrency=[8], maxQueueDelayMicroseconds=[0, 500_000])
    status = tune(runtime(), models=[{"name": "m", "space": knobs}], search=BRUTE, constraints=p99(300))
    (rejected,) = status.searches[0].rejected
    assert (published(status).max_queue_delay_microseconds, rejected.reason) == (0, "SlowAtLightLoad")
    assert f"It had gained {rejected.gain:.2f}x" in rejected.message


@pytest.mark.parametrize("period", [5, 9.5])
def test_a_pause_that_short_readings_miss_is_in_the_tail(period):
    model = replace(SLEEPER, call_ms=80, pause=(period, 1))
    status = tune(runtime(model), store := MemoryStore(), models=up_to(16), constraints=p99(300))
    assert [entry.check for entry in store.measurements()].count("Soak") <= 6, "the first two tell of the other loads"
    if status.phase == "Succeeded":
        (best,) = status.best.models
        assert best.concurrency / (best.metrics["throughput"] * (period + 1)) < 0.011
    else:
        assert status.reason in ("ConstraintsNotMet", "Inconclusive")


def test_a_stall_with_no_limit_is_published_in_the_p99_with_a_warning():
    status = tune(runtime(replace(SLEEPER, call_ms=80, pause=(8, 1))), models=TWO_CONFIGS, search=BRUTE)
    assert status.best.models[0].metrics["latencyP99Ms"] > 1000
    assert (status.reason, checks(status)["Soak"].result) == ("Improved", "Passed")
    assert "no worse than your own config" in warnings(status)["Degrades"]


@pytest.mark.parametrize(
    ("leaks_above", "constraints", "batch", "said"),
    [(4, MEMORY_LIMIT, 4, "was rejected"), (4, None, 4, "was rejected"), (0, MEMORY_LIMIT, 16, "does so too")],
    ids=["would break a limit", "no limit", "the baseline leaks too"],
)
def test_a_leak_rejects_a_config_only_if_it_is_new(leaks_above, constraints, batch, said):
    model = replace(SLEEPER, leak_mib=lambda items: 0.1 * (items > leaks_above))
    status = tune(runtime(model), models=up_to(16), constraints=constraints)
    assert published(status).batch_limit == batch
    assert (said in warnings(status)["Degrades"], checks(status)["Soak"].result) == (True, "Passed")


def test_a_stall_that_only_the_winner_has_rejects_it():
    pausing = replace(
        SLEEPER, call_ms=80, variant=lambda c: {"pause": (8, 1)} if c.HasField("dynamic_batching") else {}
    )
    status = tune(runtime(pausing), models=TWO_CONFIGS, search=BRUTE)
    assert (status.reason, checks(status)["Soak"].result) == ("KeptBaseline", "Passed")
    assert "stalled again" in warnings(status)["Degrades"]


def test_memory_that_grows_and_then_stops_is_no_leak():
    batches = []
    model = replace(
        SLEEPER,
        load_error=lambda _: batches.clear(),
        leak_mib=lambda _: batches.append(0) or 0.1 * (len(batches) < 600),
    )
    status = tune(runtime(model), models=TWO_CONFIGS, search=BRUTE, constraints=MEMORY_LIMIT)
    assert (status.reason, checks(status)["Soak"].result) == ("Improved", "Passed")


def test_a_config_that_keeps_slowing_is_rejected():
    status = tune(runtime(replace(SLEEPER, aging=lambda items: 0.0005 * (items > 4))), models=up_to(16))
    assert published(status).batch_limit == 4
    assert "throughput went steadily" in warnings(status)["Degrades"]


@pytest.mark.parametrize("start", range(0, 50, 13))
def test_a_neighbour_never_hides_a_gain_or_makes_one_up(start):
    def slowdown(moment):
        return 3 if (moment + start) % 50 < 25 else 1

    gains = tune(runtime(replace(SLEEPER, call_ms=20, item_ms=15), slowdown=slowdown), models=up_to(8))
    assert gains.reason == "Improved"
    assert 1.5 <= gains.best.models[0].gain <= 2.6
    flat = tune(runtime(replace(SLEEPER, call_ms=0, item_ms=30), slowdown=slowdown), models=up_to(8))
    assert flat.reason in ("Inconclusive", "KeptBaseline")


@pytest.mark.parametrize(
    ("rates", "start"), [({"values": [60]}, 0), ({"values": [60]}, 84), ({}, 12), ({}, 36), ({}, 60)], ids=str
)
def test_a_baseline_that_a_neighbour_made_fall_behind_gives_no_gain(rates, start):
    (model,) = up_to(8, load={"requestRate": rates})
    no_gain = replace(SLEEPER, call_ms=0, item_ms=10)
    bursts = runtime(no_gain, slowdown=lambda moment: 3 if (moment + start) % 120 < 30 else 1)
    assert tune(bursts, models=[model], constraints=p99(200)).reason in ("KeptBaseline", "Inconclusive")


def test_equal_configs_at_a_fixed_rate_keep_the_baseline():
    model = {"name": "m", "space": space(maxBatchSize=[1], instanceCount=[1], requestRate=[20])}
    assert tune(runtime(), models=[model]).reason == "KeptBaseline"


def test_noise_that_never_ends_is_inconclusive_and_the_last_good_result_stays():
    def erratic(moment):
        return random.Random(int(moment / 3)).lognormvariate(0, 0.8)

    store, model = MemoryStore(), replace(SLEEPER, call_ms=2, item_ms=30)
    good = tune(runtime(model), store, models=[one_point("m")])
    status = tune(
        runtime(model, slowdown=erratic), store, models=TWO_CONFIGS, search=BRUTE | {"budget": {"measurements": 8}}
    )
    assert (status.phase, status.reason, status.best) == ("Failed", "Inconclusive", good.best)
    assert "could not tell" in status.message
    assert "quiet node" in status.message


def test_seeded_runs_with_every_kind_of_trouble_give_no_wrong_verdict():
    assert [seed for seed in range(0, 3 * len(verdicts.TROUBLES), 3) if verdicts.play(seed)["wrong"]] == []


@pytest.mark.parametrize("seed", [1086, 1143, 1392], ids=["two leaks", "a search in bursts", "stalls under 1 %"])
def test_the_baseline_is_not_kept_where_a_safe_gain_exists(seed):
    scenario = replace(verdicts.Scenario.of(seed), noise=verdicts.NOISES[seed % 2])
    assert verdicts.mistake(scenario, scenario.run()) is None


@pytest.mark.parametrize("seed", [10_117, 10_197], ids=["the large configs", "the baseline's best load"])
def test_a_burst_that_hid_a_point_from_the_search_gives_no_wrong_verdict(seed):
    scenario = verdicts.Scenario.of(seed)
    assert verdicts.mistake(scenario, scenario.run()) is None


@pytest.mark.parametrize("seed", [10_585, 10_926], ids=["one lucky soak", "stalls just over 1 %"])
def test_a_limit_that_only_one_soak_kept_is_not_published(seed):
    scenario = verdicts.Scenario.of(seed)
    assert verdicts.mistake(scenario, scenario.run()) is None


@pytest.mark.parametrize(
    "seed", [10_841, 11_689, 10_955], ids=["a slowed start", "a slowed start with repeats", "a stall that both have"]
)
def test_a_gain_is_found_although_its_first_measurements_misled(seed):
    scenario = verdicts.Scenario.of(seed)
    status = scenario.run()
    assert (status.reason, verdicts.mistake(scenario, status)) == ("Improved", None)


@pytest.mark.parametrize("seed", [11_151, 11_591, 55_010], ids=["the model's stalls", "bursts", "constant other work"])
def test_the_baseline_is_not_called_the_best_where_its_rivals_had_no_fair_measurement(seed):
    assert verdicts.Scenario.of(seed).run().reason in ("Improved", "Inconclusive")


@pytest.mark.parametrize("start", range(0, 50, 10))
def test_a_neighbour_that_is_there_half_of_the_time_does_not_inflate_a_gain(start):
    model = replace(SLEEPER, call_ms=20, item_ms=15)
    status = tune(runtime(model, slowdown=lambda moment: 3 if (moment + start) % 50 < 25 else 1), models=up_to(8))
    assert status.reason == "Improved"
    assert 1.5 < status.best.models[0].gain < 2.6


@pytest.mark.parametrize("seed", range(3))
def test_the_demo_beside_random_bursts_is_improved_in_few_measurements(seed):
    gain, measurements = busy_demo.simulated(Case.read(ROOT / "examples/demo"), seed)
    assert gain > 1.5
    assert measurements <= busy_demo.MOST_MEASUREMENTS
