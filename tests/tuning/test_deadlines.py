"""A config that hangs is given up in minutes, and one that is only slow is not lost."""

import asyncio

import pytest

from benchmarks.simulated.clock import in_virtual_time
from benchmarks.simulated.faults import Faults
from benchmarks.simulated.jobs import config, finish
from benchmarks.simulated.model import Model
from benchmarks.simulated.server import SimulatedControl, SimulatedRuntime
from benchmarks.simulated.store import MemoryStore
from tests.models import space
from tritune.triton import config as configs
from tritune.tuning.budget import clock

FOR_EVER = 1e6
INSTANCES = space(maxBatchSize=[1], dynamicBatching=[False], instanceCount=[1, 2], concurrency=[4])
BUILT = space(maxBatchSize=[1], dynamicBatching=[False], instanceCount=[1], concurrency=[4]) | {
    "fields": [{"path": "optimization.graph.level", "values": ["0", "1"]}]
}


def instances(served):
    return configs.settings_of(served).instance_count


def loading(monkeypatch, seconds_of):
    load = SimulatedControl.load

    async def slowly(self, name, config, *, timeout, files=None):
        async with asyncio.timeout(timeout):
            await asyncio.sleep(seconds_of(config or configs.parse(self._runtime.models[name].config)))
        await load(self, name, config, timeout=timeout, files=files)

    monkeypatch.setattr(SimulatedControl, "load", slowly)


def run(knobs=INSTANCES, variant=lambda served: {}, store=None, faults=None, **spec):
    """The status, and the seconds that the run took."""

    async def timed():
        runtime = SimulatedRuntime({"m": Model(config("m"), variant=variant)}, faults or Faults())
        models = [{"name": "m", "space": knobs}]
        status = await finish(runtime, store or MemoryStore(), models=models, search={"strategy": "Brute"}, **spec)
        return status, clock()

    return in_virtual_time(timed())


@pytest.mark.parametrize("where", ["loading", "answering"])
def test_a_config_that_hangs_is_given_up_in_minutes_without_advice_on_a_timeout_that_did_not_apply(monkeypatch, where):
    loading(monkeypatch, lambda served: FOR_EVER * (where == "loading" and instances(served) == 2))
    status, seconds = run(variant=lambda served: {"call_ms": 1000 * FOR_EVER} if instances(served) == 2 else {})
    (rejected,) = status.searches[0].rejected
    assert (status.reason, rejected.reason) == ("KeptBaseline", "TimedOut")
    assert "loadTimeoutSeconds" not in rejected.message
    assert seconds < 280


def test_the_jobs_timeout_is_the_bound_and_is_then_named(monkeypatch):
    loading(monkeypatch, lambda served: 25 * (instances(served) == 2))
    status, _ = run(server={"loadTimeoutSeconds": 20})
    assert "more than 20 s. If it needs longer, raise spec.server.loadT" in status.searches[0].rejected[0].message


@pytest.mark.parametrize(("own", "other"), [(0, 120), (100, 800), (800, 800)])
def test_a_config_that_only_loads_more_slowly_wins(monkeypatch, own, other):
    loading(monkeypatch, lambda served: other if instances(served) == 2 else own)
    assert run()[0].reason == "Improved"


@pytest.mark.parametrize(("own", "other"), [(0, 100), (100, 400)])
def test_a_config_whose_first_answer_is_only_slower_wins(own, other):
    status, _ = run(variant=lambda served: {"first_time_ms": 1000 * (other if instances(served) == 2 else own)})
    assert status.reason == "Improved"


def test_a_field_that_may_start_a_build_gets_the_whole_timeout(monkeypatch):
    loading(monkeypatch, lambda served: 800 * served.optimization.graph.level)
    built = {"call_ms": 10, "first_time_ms": 800_000}
    status, _ = run(BUILT, lambda served: built if served.optimization.graph.level else {})
    assert status.reason == "Improved"


def test_a_slow_config_that_was_measured_is_not_lost_after_a_restart(monkeypatch):
    """The slow load of the user's own config, which allowed for the other's, was a first download."""
    downloads = iter([200])
    loading(monkeypatch, lambda served: 600 if instances(served) == 2 else next(downloads, 0))
    stopped = []

    def once_both_are_measured(_, name):
        is_time = not stopped and sum(bool(trial.status.measurements) for trial in store.saved.values()) == 2
        stopped.extend([name] * is_time)
        return is_time

    store = MemoryStore(Faults(once_both_are_measured))
    status, _ = run(store=store)
    assert (status.reason, bool(stopped)) == ("Improved", True)


@pytest.mark.parametrize("is_interrupted", [False, True])
def test_the_users_own_config_is_not_lost_on_a_node_that_must_fetch_it_first(monkeypatch, is_interrupted):
    loads = []

    def seconds_of(served):
        loads.append(instances(served))
        return 600 * (instances(served) == 1 and 2 in loads)

    loading(monkeypatch, seconds_of)
    interruptions = iter([is_interrupted])
    faults = Faults(lambda _, name: name == "generate" and 2 in loads and next(interruptions, False))
    status, _ = run(faults=faults)
    assert (status.reason, status.searches[0].rejected) == ("Improved", None)
