"""Checking the published winner on a new version, with no search."""

from dataclasses import replace

import pytest

from benchmarks.simulated.jobs import config, tune
from benchmarks.simulated.store import MemoryStore
from tests.tuning.simulated import BRUTE, SLEEPER, TWO_CONFIGS, checks, runtime

JOB = {"models": TWO_CONFIGS, "search": BRUTE}


@pytest.fixture
def store():
    tuned = MemoryStore()
    assert tune(runtime(), tuned, **JOB).reason == "Improved"
    return tuned


def check(store, revision, model=SLEEPER, **spec):
    return tune(runtime(model), store, **JOB | {"checkOnly": True, "gate": {}, "revision": revision} | spec)


def test_an_unchanged_model_passes_time_after_time_and_stays_published(store):
    winner, own = store.status.best.models[0].config, store.status.baseline.models[0].config
    for revision in ("v2", "v3"):
        status = check(store, revision)
        assert (status.phase, status.searches[0].gate.ratio) == ("Succeeded", pytest.approx(1, abs=0.05))
        assert (status.best.models[0].config, status.best.config_map) == (winner, "best")
        assert (status.baseline.models[0].config, checks(status)["Outputs"].result) == (own, "Passed")
        assert "The published winner was checked" in status.message


def test_a_slower_version_is_regressed(store):
    assert check(store, "v2", replace(SLEEPER, call_ms=60)).reason == "Regressed"


def test_a_version_that_is_wrong_only_in_batches_fails_though_it_is_as_fast(store):
    status = check(store, "v2", replace(SLEEPER, answer_drift=lambda items: 0.2 * (items > 1)))
    assert (status.phase, status.reason) == ("Failed", "OutputMismatch")
    assert status.best.models[0].outcome == "Improved", "the last good result stays"


def test_a_config_that_was_changed_in_the_repository_is_the_one_that_is_checked(store):
    edited = replace(SLEEPER, config=config("m", 2, extra="dynamic_batching {}"))
    assert check(store, "v2", edited).reason == "Regressed"
    assert check(store, "v3", edited, checkConfig="Published").phase == "Succeeded"


def test_the_own_config_can_still_be_asked_for(store):
    assert check(store, "v2", checkConfig="Own").reason == "Regressed"
    assert check(store, "v3", gate=None).best.models[0].max_batch_size == 1


def test_a_winner_that_was_never_published_cannot_be_checked():
    status = check(MemoryStore(), "v1", checkConfig="Published")
    assert (status.reason, "has published no config for 'm'" in status.message) == ("NoReference", True)
