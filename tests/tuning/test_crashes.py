"""A run whose process is killed, and so can store nothing more."""

from copy import deepcopy
from dataclasses import replace

import pytest

from benchmarks.simulated.faults import Faults
from benchmarks.simulated.jobs import tune
from benchmarks.simulated.store import MemoryStore
from tests.models import space
from tests.tuning.simulated import BRUTE, SLEEPER, runtime
from tritune.tuning.measurement.trial_runner import MAX_ATTEMPTS

JOB = {"models": [{"name": "m", "space": space(maxBatchSize=[4, 8], instanceCount=[1], concurrency=[8, 16])}]}


class Killed(Exception):
    """With what was stored at that moment."""

    def __init__(self, store):
        self.store = MemoryStore(status=store.status, saved=dict(store.saved))


def finish(store, model=SLEEPER, faults=None):
    return tune(runtime(model, faults=faults or Faults()), store, **JOB, search=BRUTE, verify={"soakSeconds": 0})


def searched(store):
    return sum(entry.stage == "Search" for entry in store.measurements())


def test_a_kill_loses_only_the_measurement_in_flight():
    moments, whole = [], MemoryStore()
    finish(whole, faults=Faults(lambda number, name: name == "generate" and moments.append(Killed(whole).store)))
    counts = [len(store.measurements()) for store in moments]
    # Each was stored before the next load began.
    assert set(counts) >= set(range(len(whole.measurements())))
    for store in list(dict(zip(counts, moments, strict=True)).values())[::2]:
        before = deepcopy(store.measurements())
        assert finish(store).best.models[0].max_batch_size == 8
        assert (store.measurements()[: len(before)], searched(store)) == (before, searched(whole))


@pytest.mark.parametrize("measured_first", [0, 1])
def test_a_candidate_that_kills_the_process_is_given_up(measured_first):
    store, loaded = MemoryStore(), []

    def kill(number, name):
        trials = (trial for trial in store.saved.values() if trial.spec.settings[0].max_batch_size == 8)
        is_due = sum(len(trial.status.measurements) for trial in trials) == measured_first
        return name == "generate" and loaded[-1] == 8 and is_due and Killed(store)

    model = replace(SLEEPER, load_error=lambda settings: loaded.append(settings.max_batch_size))
    for _ in range(MAX_ATTEMPTS + 1):
        with pytest.raises(Killed) as killed:
            finish(store, model, Faults(kill))
        store = killed.value.store
    assert finish(store, model, Faults(kill)).best.models[0].max_batch_size == 4
    assert [entry.failure.reason for entry in store.measurements() if entry.failure] == ["TooManyAttempts"]
