"""The published config is the user's text."""

import pytest

from benchmarks.simulated.jobs import config, tune
from benchmarks.simulated.model import Model
from benchmarks.simulated.server import SimulatedControl, SimulatedServer
from benchmarks.simulated.store import MemoryStore
from tests.models import QUICK, one_point
from tests.tuning.simulated import TWO_CONFIGS, runtime, warnings
from tritune.triton import config as configs
from tritune.triton.control import ControlError

WHOLE = f"# Ask before you change this.\n{config('m')}".replace("\n", "\r\n").rstrip()
PARTIAL = "# The backend knows the rest.\nmax_batch_size: 1\n"
ENVIRONMENT = 'parameters { key: "EXECUTION_ENV_PATH" value { string_value: "$$TRITON_MODEL_DIRECTORY/../e" } }'


def tuned(text, models=TWO_CONFIGS, store=None, **spec):
    return tune(runtime(Model(text, call_ms=30, item_ms=1)), store, models=models, verify=QUICK, **spec)


def texts(status):
    return status.baseline.models[0].config, status.best.models[0].config


def complete_with(monkeypatch, change):
    """Has the backend rewrite each config that it loads."""
    load = SimulatedControl.load

    async def loading(self, name, given, *, timeout, files):
        asked = configs.copy_of(given) if given else configs.parse(self._runtime.models[name].config)
        change(asked)
        await load(self, name, asked, timeout=timeout)

    monkeypatch.setattr(SimulatedControl, "load", loading)


def fill_in(asked, instances=1):
    if not asked.input:
        asked.MergeFrom(configs.parse(config("m", asked.max_batch_size, instances)))


def test_a_kept_baseline_is_the_same_text():
    assert texts(tuned(WHOLE, [one_point("m")])) == (WHOLE, WHOLE)


@pytest.mark.parametrize("as_base_config", [False, True])
def test_only_the_tuned_fields_change(as_base_config):
    given = [TWO_CONFIGS[0] | {"baseConfig": WHOLE}]
    before, after = texts(tuned(config("m", 2), given) if as_base_config else tuned(WHOLE))
    assert before == WHOLE
    assert after == WHOLE.replace("size: 1", "size: 8").replace("instance_", "dynamic_batching { }\r\ninstance_")


def test_a_partial_file_stays_partial_and_the_result_has_the_served_figures(monkeypatch):
    complete_with(monkeypatch, fill_in)
    status = tuned(PARTIAL)
    assert texts(status) == (PARTIAL, PARTIAL.replace("1", "8") + "dynamic_batching { }\n")
    assert status.best.models[0].instance_count == 1
    assert "ConfigNotApplied" not in warnings(status)


@pytest.mark.parametrize("fails", [False, True])
def test_a_partial_file_that_triton_would_complete_otherwise_is_spelled_out(monkeypatch, fails):
    def change(asked):
        if fails and not asked.input and asked.max_batch_size > 1:
            raise ControlError("cannot complete the config")
        fill_in(asked, instances=asked.max_batch_size)

    complete_with(monkeypatch, change)
    status = tuned(PARTIAL)
    _, after = texts(status)
    assert after.startswith("# The backend knows the rest.\n")
    assert configs.parse(f'name: "m" {after}') == configs.parse(config("m", 8, extra="dynamic_batching {}"))
    assert "spells out" in warnings(status)["ConfigNotApplied"]


def test_a_path_that_triton_rewrites_is_measured_and_published_as_written(monkeypatch):
    def localise(asked):
        asked.parameters["EXECUTION_ENV_PATH"].string_value = "/models/e"

    complete_with(monkeypatch, localise)
    store = MemoryStore()
    status = tuned(config("m", extra=ENVIRONMENT), store=store)
    assert all(ENVIRONMENT in text for text in texts(status))
    assert "/models/e" not in f"{status} {vars(store)}"


def test_a_path_that_may_have_been_rewritten_is_pointed_out_if_the_file_is_out_of_reach(monkeypatch):
    async def nothing(*_):
        return None

    monkeypatch.setattr(SimulatedServer, "config_file", nothing)
    status = tuned(config("m", extra=ENVIRONMENT.replace("$$TRITON_MODEL_DIRECTORY/..", "/models")))
    assert "give the file as baseConfig" in warnings(status)["Ignored"]


def test_a_file_that_the_server_did_not_read_is_not_published(monkeypatch):
    async def stale(*_):
        return config("m", 4, extra="# stale")

    monkeypatch.setattr(SimulatedServer, "config_file", stale)
    status = tuned(config("m"), [one_point("m")])
    assert configs.parse(texts(status)[1]) == configs.parse(config("m"))
    assert "serves another config" in warnings(status)["Ignored"]


def test_comments_that_would_not_fit_in_the_status_are_dropped():
    status = tuned(config("m", extra="# " + "x" * 450_000), [one_point("m")])
    assert "#" not in texts(status)[1]
    assert "too long" in warnings(status)["Ignored"]


@pytest.mark.parametrize(("name", "file"), [("wide", "configs/wide.pbtxt"), ("absent", None)])
def test_the_result_names_a_named_config(monkeypatch, name, file):
    async def read(_, model, path="config.pbtxt"):
        return {"config.pbtxt": config("m"), "configs/wide.pbtxt": WHOLE}.get(path)

    monkeypatch.setattr(SimulatedServer, "config_file", read)
    (best,) = tuned(config("m"), [one_point("m")], server={"args": ["--model-config-name", name]}).best.models
    assert (best.file, best.config) == (file, WHOLE if file else config("m"))
