import pytest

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
