"""verify.sharing, on a simulated server."""

from dataclasses import replace

import pytest

from benchmarks.simulated.jobs import config, tune
from benchmarks.simulated.model import Model
from benchmarks.simulated.server import SimulatedRuntime
from tests.tuning.simulated import p99

BATCHING = "dynamic_batching {}"
MODELS = {name: Model(config(name, 8, extra=BATCHING), call_ms=ms, item_ms=1) for name, ms in (("a", 10), ("b", 20))}


def shared(models=MODELS, soak=3, **sharing):
    entries = [{"name": name, "space": {"requestRate": {"values": [20]}}} for name in models]
    verify = {"sharing": sharing, "soakSeconds": soak}
    runtime = SimulatedRuntime(models)
    return tune(runtime, models=entries, colocate=True, checkOnly=True, constraints=p99(80), verify=verify)


def test_own_configs_that_share_get_every_check_and_are_seen_beside_an_overload():
    status = shared(otherLoads=[{"requestRates": [200, 5]}])
    assert status.phase == "Succeeded", status.message
    a, b = status.best.models
    assert [check.result for check in a.checks] == ["Passed"] * 5
    assert (a.sharing.full_batches["meanBatchSize"], b.sharing.full_batches["meanBatchSize"]) == pytest.approx(
        (8, 8), 0.05
    )
    assert [(seen.of, seen.metrics["throughput"]) for seen in a.sharing.beside_overload] == [
        ("b", pytest.approx(20, 0.2))
    ]
    assert a.sharing.other_loads[0].metrics["throughput"] == pytest.approx(200, 0.1)


@pytest.mark.parametrize("rate", [275, 600])
def test_a_limit_that_breaks_under_another_load_fails_the_job(rate):
    status = shared(otherLoads=[{"requestRates": [5, rate]}])
    assert (status.phase, status.best.models[0].config) == ("ConstraintsNotMet", None)
    assert f"{rate} requests/s to b" in status.message


def test_a_model_that_stalls_only_at_its_peak_fails_the_job():
    stalling = MODELS | {"a": replace(MODELS["a"], pause=(45, 1.5))}
    assert shared(stalling, soak=60).phase == "Succeeded"
    status = shared(stalling, soak=60, otherLoads=[{"requestRates": [300, 100]}])
    assert (status.phase, "300 requests/s to a" in status.message) == ("ConstraintsNotMet", True)


def test_models_that_fail_only_with_full_batches_fail_the_job():
    greedy = replace(MODELS["b"], batch_error=lambda items: "CUDA out of memory" if items == 8 else None)
    assert shared(MODELS | {"b": greedy}).phase == "Failed"
