import pytest

from benchmarks.simulated.jobs import config, tune
from benchmarks.simulated.model import Model
from benchmarks.simulated.server import SimulatedRuntime
from tritune.api.spec import Search
from tritune.api.status import Spent
from tritune.tuning.budget import Meter


class Clock:
    now = 0

    def __call__(self):
        return self.now


def test_waiting_costs_nothing_and_an_earlier_process_counts():
    clock = Clock()
    meter = Meter(Search(), 1, Spent(seconds=5, gpu_seconds=10), clock)
    meter.start(gpus=2)
    clock.now = 10
    meter.stop()
    clock.now = 1000
    meter.start(gpus=2)
    clock.now = 1001
    assert meter.spent(3) == Spent(measurements=3, seconds=16, gpu_seconds=32)


@pytest.mark.parametrize(("name", "cap"), [("measurements", 8), ("seconds", 20), ("gpuSeconds", 80)])
def test_each_cap_is_shared_by_the_models_and_named_when_reached(name, cap):
    clock = Clock()
    meter = Meter(Search.model_validate({"budget": {name: cap}}), 2, Spent(), clock)
    meter.start(gpus=4)
    clock.now = 9
    assert meter.remaining(3) > 0
    assert meter.reached(3) is None
    clock.now = 10
    assert meter.remaining(4) == 0
    assert f"spec.search.budget.{name}" in meter.reached(4).message


def test_a_gpu_that_is_held_while_the_search_waits_counts():
    clock = Clock()
    meter = Meter(Search(), 1, Spent(), clock)
    meter.pause()
    clock.now = 5
    meter.start(gpus=2)
    clock.now = 15
    meter.pause()
    clock.now = 115
    assert meter.spent(0) == Spent(seconds=10, gpu_seconds=220)
    meter.start(gpus=2)
    clock.now = 116
    assert meter.spent(0) == Spent(seconds=11, gpu_seconds=222)


@pytest.mark.parametrize("strategy", ["Auto", "Brute"])
@pytest.mark.parametrize(("name", "whole"), [("measurements", 1), ("measurements", 3), ("seconds", 2)])
def test_each_model_is_told_by_name_that_the_baseline_used_up_its_share(strategy, name, whole):
    machine = SimulatedRuntime({model: Model(config(model), call_ms=30, item_ms=1) for model in "ab"})
    search = {"strategy": strategy, "budget": {name: whole}}
    status = tune(machine, models=[{"name": "a"}, {"name": "b"}], search=search)
    kept = "The baseline is kept. The budget ran out before any other config was measured."
    assert status.message == f"a: {kept}\nb: {kept}"
    assert sorted(note.message for note in status.warnings if note.reason == "BudgetSpent") == [
        f"The search for {model} reached its share, {whole // 2}, of the job's budget of {whole} {name}. "
        f"Raise spec.search.budget.{name}."
        for model in "ab"
    ]
