"""Comparing answers through their sketches, and whole jobs whose answers or first batches differ."""

from dataclasses import replace

import numpy as np
import pytest

from benchmarks.simulated import probe
from benchmarks.simulated.jobs import config, tune
from tests.models import space
from tests.tuning.simulated import SLEEPER, checks, p99, runtime, up_to, warnings
from tritune.loadgen.generator import LoadOutput
from tritune.loadgen.probe import report
from tritune.loadgen.probe.report import Answer, Answers
from tritune.loadgen.probe.sketch import summarise
from tritune.triton import config as configs
from tritune.tuning.outputs.comparison import compare

REQUESTS = 32


def answers(alone, batched=(), datatype="FP32"):
    """As they come out of a pod's log. Each request is answered twice alone, and once in a batch of 8."""

    def answer(request, batch, row):
        return Answer(request, batch, {"y": summarise(datatype, [row.shape], row.tobytes(), seed=7)})

    found = [answer(request, 0, row) for _ in range(2) for request, row in enumerate(alone)]
    found += [answer(request, 8, row) for request, row in enumerate(batched)]
    return report.decode_answers(report.encode(Answers(found, len(alone), batch_sizes=[1, 8])))


def rows(size, seed=0):
    return np.random.default_rng(seed).normal(size=(REQUESTS, size)).astype(np.float32)


def result(own, batched, datatype="FP32"):
    return compare(answers(own, datatype=datatype), answers(own, batched, datatype), tolerance_percent=2)


@pytest.mark.parametrize("size", [3, 128, 384, 50_000])
@pytest.mark.parametrize(("share", "expected"), [(0, "Passed"), (0.005, "Passed"), (0.05, "Failed")])
def test_the_tolerance_holds_for_outputs_of_any_size(size, share, expected):
    own, noise = rows(size), rows(size, seed=1)
    noise *= np.linalg.norm(own, axis=1, keepdims=True) / np.linalg.norm(noise, axis=1, keepdims=True)
    assert result(own, own + np.float32(share) * noise).result == expected


def test_two_swapped_answers_fail_although_they_are_within_the_tolerance():
    own = 1000 + rows(384)
    outcome = result(own, own[[1, 0, *range(2, REQUESTS)]])
    assert (outcome.result, outcome.from_batch_size) == ("Failed", 8)
    assert "another request's answer" in outcome.message


def test_one_nan_fails():
    batched = rows(50_000)
    batched[5, 123] = np.nan
    assert "had a new NaN or Inf in 1 of" in result(rows(50_000), batched).message


@pytest.mark.parametrize(("flipped", "expected"), [(2, "Passed"), (12, "Failed")])
def test_a_few_labels_may_flip(flipped, expected):
    own = np.arange(REQUESTS, dtype=np.int64).reshape(-1, 1) % 3
    batched = own + (np.arange(REQUESTS) < flipped).reshape(-1, 1)
    assert result(own, batched, "INT64").result == expected


DRIFTS = replace(SLEEPER, config=config("m", max_batch_size=16), answer_drift=lambda items: 0.18 * (items > 4))


def test_a_veto_names_the_difference_its_cost_and_the_way_out_and_the_largest_sound_batch_wins():
    status = tune(runtime(DRIFTS), models=up_to(16, lowest=16))
    winner = configs.settings_of(configs.parse(status.best.models[0].config))
    assert (winner.max_batch_size, winner.batch_limit) == (16, 4)
    for words in ("18 % of its norm", "It had gained", "spec.verify.outputTolerancePercent"):
        assert words in warnings(status)["OutputMismatch"]


@pytest.mark.parametrize(
    ("verify", "check"), [({"outputs": "Warn"}, "Failed"), ({"outputTolerancePercent": 20}, "Passed")]
)
def test_a_difference_can_be_accepted(verify, check):
    status = tune(runtime(DRIFTS), models=up_to(16, lowest=16), verify=verify)
    assert (status.best.models[0].gain > 8, checks(status)["Outputs"].result) == (True, check)
    assert ("OutputMismatch" in warnings(status)) == (check == "Failed")


def test_a_probe_that_cannot_run_is_warned_of(monkeypatch):
    monkeypatch.setattr(probe, "run", lambda call, model, now, *_: LoadOutput(137, "Killed", "", now, now))
    status = tune(runtime(), models=up_to(8))
    assert checks(status)["Outputs"].result == "Skipped"
    assert "answers were not checked" in warnings(status)["LoadGeneratorFailed"]


def test_a_cost_for_each_new_batch_size_is_reported_and_in_no_figure():
    model = {"name": "m", "space": space(maxBatchSize=[32], instanceCount=[1], requestRate=[200])}
    status = tune(runtime(replace(SLEEPER, first_time_ms=600)), models=[model], constraints=p99(200))
    assert status.best.models[0].metrics["latencyP99Ms"] < 100
    assert "600 ms more than the usual" in warnings(status)["ColdStart"]
