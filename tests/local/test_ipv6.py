"""Triton's flag for IPv6, and every client against its bracketed addresses."""

import os
import socket
import subprocess
import time

import pytest

from tests.local.programs import free_port
from tests.models import one_point, sleeper
from tritune.runtime.local import toolchain
from tritune.triton.server_flags import EXPLICIT_CONTROL, listen_on

pytestmark = pytest.mark.long


@pytest.fixture
def addresses(project):
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        pytest.skip("this machine has no IPv6")
    project.add(sleeper("m", 5, 0))
    program, log = toolchain.find(say=print).tritonserver, project.folder / "triton.log"
    ports = {name: free_port() for name in ("grpc", "http", "metrics")}
    flags = [f"--model-repository={project.folder}/models", EXPLICIT_CONTROL, listen_on("::1"), "--grpc-address=[::1]"]
    command = [*program.command, *flags, *(f"--{name}-port={port}" for name, port in ports.items())]
    with log.open("wb") as out, subprocess.Popen(command, env=os.environ | program.env, stderr=out) as triton:
        try:
            while "Started Metrics" not in log.read_text():
                assert triton.poll() is None, log.read_text()
                time.sleep(0.1)
            yield {name: f"[::1]:{port}" for name, port in ports.items()}
        finally:
            triton.terminate()


@pytest.mark.parametrize("protocol", ["gRPC", "HTTP"])
def test_a_server_that_has_only_ipv6_is_controlled_loaded_probed_and_scraped(project, addresses, protocol):
    flags = ["--triton-grpc", addresses["grpc"], "--triton-http", addresses["http"]]
    flags += ["--triton-metrics", f"http://{addresses['metrics']}/metrics"]
    ended = project.run(one_point("m"), flags=flags, load={"protocol": protocol}, verify={"soakSeconds": 0})
    assert ended.succeeded().best["metrics"]["throughput"] > 0
    assert "MetricUnavailable" not in ended.warnings
