"""`tritune run --triton-grpc`: whatever happens, the server ends up serving what it did."""

import signal

import pytest

from tests.local.programs import free_port, serving
from tests.models import EVERY_CHECK, ensemble, one_point, sleeper, space

MODEL = {"name": "m", "space": space(maxBatchSize=[8], instanceCount=[1], dynamicBatching=[True], concurrency=[8, 16])}
BRUTE = {"strategy": "Brute"}


@pytest.fixture
def triton(project):
    """Serves `m` with a config that is in no file, an ensemble that calls it, and a bystander."""
    project.add(sleeper("m", 20, 0), sleeper("other"), sleeper("unloaded", 5, 0), ensemble("caller", ["m"]))
    with serving(project.folder / "models", project.folder / "triton.log") as server:
        assert [server.load(name) for name in ("other", "caller")] == ["", ""]
        config = server.client.get_model_config("m", as_json=True)["config"]
        assert server.load("m", config | {"max_batch_size": 3}) == ""
        yield server


def served(triton):
    ready = [model.name for model in triton.client.get_model_repository_index().models if model.state == "READY"]
    return {name: triton.client.get_model_config(name, as_json=True)["config"] for name in ready}


def on(triton):
    return {"flags": ["--triton-grpc", triton.address], "search": BRUTE}


def test_it_tunes_on_the_server_and_puts_back_what_was_loaded(project, triton):
    before = served(triton)
    ended = project.run(MODEL, verify=EVERY_CHECK, **on(triton)).succeeded()
    assert (ended.best["outcome"], ended.config().max_batch_size) == ("Improved", 8)
    assert "Triton also serves other" in ended.warnings["SharedGpu"]
    assert (served(triton), before["m"]["max_batch_size"]) == (before, 3)
    assert list(project.folder.glob(".tritune/job/served-*")) == []


@pytest.mark.long
def test_a_model_that_was_not_loaded_is_unloaded_again(project, triton):
    before = served(triton)
    project.run(one_point("unloaded"), **on(triton)).succeeded()
    assert served(triton) == before


@pytest.mark.parametrize("number", [signal.SIGINT, pytest.param(signal.SIGKILL, marks=pytest.mark.long)])
def test_ctrl_c_puts_it_back_and_after_a_kill_the_next_run_does(project, triton, number):
    before = served(triton)
    with project.start(MODEL, **on(triton)) as process:
        assert any("max batch 8" in line for line in process.stderr)
        process.send_signal(number)
        process.communicate()
    if number == signal.SIGKILL:
        assert served(triton) != before
        assert "An earlier run did not put Triton back" in project.run(MODEL, **on(triton)).succeeded().stderr
    else:
        assert process.returncode == 130
    assert served(triton) == before


def test_a_server_that_is_not_in_explicit_mode_is_left_alone(project):
    project.add(sleeper("m"))
    with serving(project.folder / "models", project.folder / "triton.log", "--model-control-mode=none") as triton:
        ended = project.run(MODEL, **on(triton))
        assert (ended.code, "--model-control-mode=explicit" in ended.stderr) == (2, True)
        assert list(served(triton)) == ["m"]


def test_a_port_where_nothing_listens_is_named(project):
    address = f"127.0.0.1:{free_port()}"
    ended = project.add(sleeper("m")).run(MODEL, flags=["--triton-grpc", address])
    assert (ended.code, f"No Triton answers at {address}" in ended.stderr) == (2, True)
