import os
import platform
import socket
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import tritonclient.grpc as triton

from tritune.runtime.local import toolchain
from tritune.runtime.local.toolchain import ToolchainError

pytestmark = pytest.mark.skipif(
    (platform.system(), platform.machine()) != ("Linux", "x86_64"),
    reason="NVIDIA's PyPI builds of Triton run only on x86-64 Linux",
)

ECHO_CONFIG = """
backend: "python"
input [{name: "IN", data_type: TYPE_FP32, dims: [4]}]
output [{name: "OUT", data_type: TYPE_FP32, dims: [4]}]
instance_group [{kind: KIND_CPU}]
"""
ECHO_MODEL = """
import triton_python_backend_utils as pb

class TritonPythonModel:
    def execute(self, requests):
        inputs = [pb.get_input_tensor_by_name(r, "IN").as_numpy() for r in requests]
        return [pb.InferenceResponse([pb.Tensor("OUT", x.copy())]) for x in inputs]
"""
SWALLOWS_FAILURE = "echo 'usage: --concurrency-range'"


def script(path, body):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{body}\n")
    path.chmod(0o755)
    return path


@pytest.fixture(autouse=True)
def project_python_first(monkeypatch):
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}:/usr/bin:/bin")


@pytest.fixture
def tools(project_python_first):
    return toolchain.find(say=print)


@pytest.fixture
def real_analyzer(tools):
    """Shell text that runs the real binary."""
    return f"LD_LIBRARY_PATH='{tools.perf_analyzer.env['LD_LIBRARY_PATH']}' '{tools.perf_analyzer.command[0]}'"


def answers(client):
    try:
        return client.is_model_ready("echo")
    except triton.InferenceServerException:
        return False


def test_a_model_receives_what_was_sent_though_numpy_2_is_first_on_the_paths(tmp_path, monkeypatch):
    assert int(np.__version__.split(".")[0]) >= 2
    monkeypatch.setenv("PYTHONPATH", str(Path(np.__file__).parent.parent))
    (tmp_path / "echo/1").mkdir(parents=True)
    (tmp_path / "echo/config.pbtxt").write_text(ECHO_CONFIG)
    (tmp_path / "echo/1/model.py").write_text(ECHO_MODEL)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    program = toolchain.find(say=print).tritonserver
    flags = ["--allow-http=false", "--allow-metrics=false", "--grpc-address=127.0.0.1", f"--grpc-port={port}"]
    sent = np.array([1, 2, 3, 4], dtype=np.float32)

    command = [*program.command, f"--model-repository={tmp_path}", *flags]
    with subprocess.Popen(command, env={**os.environ, **program.env}) as server:
        try:
            with triton.InferenceServerClient(f"127.0.0.1:{port}") as client:
                deadline = time.monotonic() + 120
                while not answers(client):
                    assert server.poll() is None and time.monotonic() < deadline
                    time.sleep(0.1)
                result = client.infer("echo", [triton.InferInput("IN", [4], "FP32").set_data_from_numpy(sent)])
        finally:
            server.terminate()

    assert result.as_numpy("OUT").tolist() == sent.tolist()


def test_the_cached_analyzer_starts_and_reports_failure(tools):
    program = tools.perf_analyzer
    assert subprocess.run(program.command, env={**os.environ, **program.env}, capture_output=True).returncode == 99


def test_a_filled_cache_needs_no_index_and_says_nothing(tools, monkeypatch):
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    said = []
    assert toolchain.find(say=said.append) == tools
    assert said == []


def test_programs_on_path_come_before_the_cache(tmp_path, monkeypatch, real_analyzer):
    server = script(tmp_path / "bin/tritonserver", "")
    analyzer = script(tmp_path / "bin/perf_analyzer", real_analyzer)
    (tmp_path / "backends").mkdir()
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))
    found = toolchain.find(say=print)
    assert found.tritonserver.command == (str(server), f"--backend-directory={tmp_path / 'backends'}")
    assert found.perf_analyzer.command == (str(analyzer),)


def test_a_given_path_comes_before_path(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(script(tmp_path / "bin/tritonserver", "").parent), prepend=":")
    given = script(tmp_path / "own/bin/server", "")
    assert toolchain.find(tritonserver=given, say=print).tritonserver.command == (str(given),)


def test_the_binary_is_used_in_place_of_a_wrapper_that_drops_its_exit_code(tmp_path, real_analyzer):
    binary = script(tmp_path / "lib/python3.12/site-packages/perf_analyzer/bin/perf_analyzer", real_analyzer)
    wrapper = script(tmp_path / "bin/perf_analyzer", f"'{binary}'; exit 0")
    assert toolchain.find(perf_analyzer=wrapper, say=print).perf_analyzer.command == (str(binary),)


@pytest.mark.parametrize("body", ["echo placeholder", "exit 127", SWALLOWS_FAILURE])
def test_a_useless_analyzer_is_passed_over_on_path_and_refused_as_a_flag(tmp_path, monkeypatch, tools, body):
    useless = script(tmp_path / "bin/perf_analyzer", body)
    monkeypatch.setenv("PATH", str(useless.parent), prepend=":")
    said = []
    assert toolchain.find(say=said.append).perf_analyzer == tools.perf_analyzer
    assert str(useless) in said[0]
    with pytest.raises(ToolchainError, match="--perf-analyzer"):
        toolchain.find(perf_analyzer=useless, say=print)


@pytest.mark.parametrize(("name", "flag"), [("tritonserver", "--tritonserver"), ("perf_analyzer", "--perf-analyzer")])
def test_a_wrong_path_names_its_flag(tmp_path, name, flag):
    with pytest.raises(ToolchainError, match=f"not an executable file. Give {flag} "):
        toolchain.find(**{name: tmp_path / "absent"}, say=print)


def test_a_failed_download_gives_the_cause_and_leaves_nothing_that_looks_finished(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    with pytest.raises(ToolchainError, match="No matching distribution found for nvidia-pytriton"):
        toolchain.find(say=print)
    assert not (toolchain.cache_folder() / "programs").exists()


def test_a_cache_that_was_upgraded_to_numpy_2_is_refused(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    (toolchain.cache_folder() / "programs").mkdir(parents=True)
    script(toolchain.cache_folder() / "python/bin/python", "")
    (toolchain.cache_folder() / "python/lib/python3.11/site-packages/numpy-2.1.0.dist-info").mkdir(parents=True)
    with pytest.raises(ToolchainError, match="pip install 'numpy<2'"):
        toolchain.find(say=print)


def test_another_platform_is_told_what_to_do(monkeypatch):
    monkeypatch.setattr(platform, "machine", lambda: "aarch64")
    with pytest.raises(ToolchainError, match="only on x86-64 Linux"):
        toolchain.find(say=print)
