"""A generator that holds each request of a window in memory, as perf_analyzer does, on a simulated server."""

from dataclasses import replace

import pytest

from benchmarks.simulated import perf_analyzer
from benchmarks.simulated.clock import in_virtual_time
from benchmarks.simulated.jobs import tune
from benchmarks.simulated.store import MemoryStore
from tests.models import QUICK, space
from tests.tuning.simulated import BRUTE, checks, runtime
from tritune.api.metrics import Metric, to_readings
from tritune.loadgen.generator import KILLED, LoadOutput, Needs

MIB = 2**20
BASE = 50 * MIB


@pytest.fixture
def holding(monkeypatch):
    """Gives the list of the calls, each with what it would have held."""

    def each_request(size, *, base=BASE):
        run, calls = perf_analyzer.run, []

        def watched(call, model, now, deadline, executed):
            ends = []

            def count(batch, rows):
                ends.extend([batch.ended] * len(batch.sent))
                executed(batch, rows)

            output = run(call, model, now, deadline, count)
            flags = dict(zip(call.args, call.args[1:], strict=False))
            in_flight = int(flags.get("--concurrency-range", "1:").partition(":")[0])
            peak, limit = base + size * (len(ends) // 3 + in_flight), call.needs.memory_limit
            calls.append((call, peak))
            if peak > limit:
                return LoadOutput(KILLED, "", "", now, now + (output.ended - now) / 3 * limit / peak, limit)
            return replace(output, peak_memory=peak)

        monkeypatch.setattr(perf_analyzer, "run", watched)
        return calls

    return each_request


def models(**load):
    return [{"name": "m", "space": space(maxBatchSize=[8], instanceCount=[1], **(load or {"concurrency": [16]}))}]


def kills(calls):
    return sum(peak > call.needs.memory_limit for call, peak in calls)


def run(**spec):
    """The status, and all measurements."""
    server = runtime()
    store = MemoryStore(server.faults)
    status = tune(server, store, **{"models": models(), "search": BRUTE, **spec})
    trials = in_virtual_time(store.trials())
    return status, [entry for trial in trials for entry in trial.status.measurements]


def test_a_long_soak_is_spread_over_runs_that_fit_and_reads_the_same(holding):
    whole, _ = run(verify={"soakSeconds": 120})
    calls = holding(MIB)
    status, measurements = run(verify={"soakSeconds": 120})
    soak = next(entry.models[0] for entry in measurements if entry.check == "Soak")
    assert soak.runs > 3
    assert soak.seconds == pytest.approx(120, rel=0.01)
    assert (kills(calls), len(soak.windows)) == (0, 3)
    assert max(call.needs.memory_limit for call, _ in calls) == Needs().memory_limit
    assert all(call.needs.memory >= peak for call, peak in calls[-soak.runs :])
    assert (checks(status)["Soak"].result, f"({soak.runs} runs" in checks(status)["Soak"].message) == ("Passed", True)
    spread, unbroken = (to_readings(each.best.models[0].metrics) for each in (status, whole))
    for metric in (Metric.THROUGHPUT, Metric.LATENCY_P99, Metric.MEAN_BATCH_SIZE):
        assert spread[metric] == pytest.approx(unbroken[metric], rel=0.02)


def test_small_requests_are_never_spread_and_ask_for_little(holding):
    calls = holding(1024)
    _, measurements = run(verify={"soakSeconds": 120})
    assert not any(entry.models[0].runs for entry in measurements)
    assert {(call.needs.cpus, call.needs.memory) for call, _ in calls} == {(0.1, 128 * MIB)}


def test_a_run_that_is_killed_is_made_shorter_and_blames_nobody(holding):
    calls = holding(4 * MIB)
    status, measurements = run(load={"windowMilliseconds": 60_000}, verify=QUICK)
    # Before anything is known, and when a config is several times as fast as the last.
    assert (status.phase, kills(calls)) == ("Succeeded", 2)
    assert not any(entry.failure or entry.warnings for entry in measurements)
    assert all(entry.models[0].seconds >= 3.6 * 60 for entry in measurements if entry.stage == "Search")


def test_the_limit_grows_for_what_the_shortest_run_needs_and_no_further(holding):
    calls = holding(48 * MIB, base=3000 * MIB)
    status, measurements = run(verify={"soakSeconds": 60})
    assert status.phase == "Succeeded"
    assert not any(entry.failure for entry in measurements)
    assert 6000 * MIB < max(call.needs.memory_limit for call, _ in calls) <= 16 * 1024 * MIB


def test_a_load_that_never_fits_the_jobs_limit_fails_alone(holding):
    calls = holding(4 * MIB)
    limited = {"resources": {"limits": {"memory": "1Gi"}}}
    status, measurements = run(models=models(concurrency=[16, 512]), load=limited, verify=QUICK)
    assert (status.phase, status.best.models[0].concurrency) == ("Succeeded", 16)
    assert status.best.models[0].metrics["throughput"] > 200
    failed = [entry for entry in measurements if entry.failure]
    assert {(e.models[0].concurrency, e.failure.reason, e.failure_scope) for e in failed} == {
        (512, "LoadGeneratorFailed", "Load")
    }
    assert "spec.load.resources" in failed[0].failure.message
    assert max(call.needs.memory_limit for call, _ in calls) < 1024 * MIB


def test_inputs_that_never_fit_end_the_job_with_the_fix(holding):
    holding(0, base=2000 * MIB)
    status, measurements = run(load={"resources": {"limits": {"memory": "1Gi"}}})
    assert (status.phase, status.reason, measurements) == ("Failed", "LoadGeneratorFailed", [])
    assert "Raise the memory limit in spec.load.resources" in status.message


def test_a_rate_that_is_not_kept_up_with_is_still_seen_in_short_runs(holding):
    holding(MIB)
    rates = models(requestRate=[100, 240])
    status, measurements = run(models=rates, load={"windowMilliseconds": 30_000}, verify=QUICK)
    assert status.best.models[0].request_rate == 100
    assert any(entry.models[0].runs for entry in measurements)
    assert not [entry for entry in measurements if entry.models[0].request_rate == 240 and not entry.failure]
