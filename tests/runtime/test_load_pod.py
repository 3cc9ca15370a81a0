"""A load pod's resources and its end, against a cluster that each test dictates."""

import asyncio
from contextlib import asynccontextmanager

import pytest
from aiohttp import test_utils

from tests.runtime.test_pods import RUNNING, load, mounted, plan, server, site
from tritune.api.reasons import Failure
from tritune.loadgen.generator import KILLED, LoadCall, Needs
from tritune.runtime import sidecar
from tritune.runtime.kubernetes.generator import Loads
from tritune.runtime.kubernetes.manifests.generator_job import check_load
from tritune.runtime.kubernetes.manifests.generator_resources import sized
from tritune.runtime.local.toolchain import Program
from tritune.triton.server_flags import KEY_HEADER
from tritune.tuning.blame import Interrupted

MIB = 2**20
SHARED = {"sharedMemory": "System"}


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ({}, {"requests": {"cpu": "700m", "memory": "1024Mi"}, "limits": {"memory": "4352Mi"}}),
        ({"limits": {"cpu": "50m", "memory": "1Gi"}}, {"limits": {"cpu": "50m", "memory": "1Gi"}}),
        ({"requests": {"memory": "8Gi"}}, {"requests": {"cpu": "700m", "memory": "8Gi"}}),
    ],
)
def test_what_the_calls_need_fills_in_what_the_job_leaves_open(given, expected):
    assert sized(given, [Needs(0.1, 100 * MIB), Needs(0.55, 900 * MIB)]) == expected


def test_a_fast_model_asks_for_one_cpu_at_most():
    assert sized({}, [Needs(cpus=7)])["requests"]["cpu"] == "1000m"


def test_only_a_job_with_shared_memory_has_a_sidecar_and_it_has_tritons_dev_shm():
    assert len(server()["containers"]) == 1
    image = {"image": {"reference": "files", "path": "/files"}}
    pod = server(load=SHARED, repository=image, inputFiles=image)
    triton, beside = pod["containers"]
    (shm,) = (mount for mount in triton["volumeMounts"] if mount["mountPath"] == "/dev/shm")
    assert shm in beside["volumeMounts"]
    assert set(mounted(pod, beside)) == {"/dev/shm", "/load", "/input-files"}
    assert (beside["image"], beside["securityContext"]) == ("operator", triton["securityContext"])
    assert len({each["name"] for each in pod["initContainers"]}) == len(pod["initContainers"])
    assert load()["containers"][0]["image"] == "sdk"


@pytest.mark.parametrize("field", [{"image": "sdk"}, {"nodeSelector": {"a": "b"}}])
def test_shared_memory_refuses_a_place_for_the_load_that_it_would_ignore(field):
    with pytest.raises(Failure, match="runs in the server's pod"):
        check_load(site(load=SHARED | field).spec, "gpu")


class Cluster:
    """Its one load pod has started, and ends in this status."""

    def __init__(self, status):
        self.pod = {"metadata": {"name": "p"}, "status": status}

    async def lines(self, *_, **__):
        yield "1970-01-01T00:00:01Z started 0"

    async def get(self, _):
        return self.pod


def terminated(code, reason):
    state = {"terminated": {"exitCode": code, "reason": reason}}
    return {"containerStatuses": [{"name": "perf-analyzer", "state": state}]}


def evicted(message):
    return {"phase": "Failed", "reason": "Evicted", "message": message}


async def follow(status):
    cluster = Cluster(status)
    return await Loads(cluster, site(), None, RUNNING | {"status": {}}, None, "key")._follow(cluster.pod, 5)


@pytest.mark.parametrize("status", [terminated(137, "OOMKilled"), evicted("The node was low on resource: memory.")])
async def test_a_pod_that_is_killed_or_evicted_for_its_memory_reads_as_a_killed_call(status):
    transcript = await follow(status)
    assert (transcript.finished, transcript.killed(0).exit_code, transcript.killed(0).started) == (None, KILLED, 1)


async def test_an_eviction_for_another_cause_is_an_interruption():
    with pytest.raises(Interrupted):
        await follow(evicted("The node was low on resource: pids."))


@asynccontextmanager
async def serving(folder, program):
    (script := folder / "perf_analyzer").write_text(f"#!/bin/sh\n{program}\n")
    script.chmod(0o755)
    app = sidecar.application("secret", Program((str(script),), {}), folder, folder)
    async with test_utils.TestClient(test_utils.TestServer(app)) as client:

        def post(key="secret", inputs=None):
            order = sidecar.Order(calls=(LoadCall(("a b",), inputs or plan()),), deadline=60)
            return client.post("/", data=order.model_dump_json(), headers={KEY_HEADER: key})

        yield post


async def test_the_sidecar_runs_a_call_with_the_key_and_never_shows_it(tmp_path):
    async with serving(tmp_path, 'printf "%s|" "$@"; head -c 8 inputs.json >report.csv; touch ../ran') as post:
        assert (await post(key="other")).status == 403
        assert not (tmp_path / "ran").exists()
        (output,) = sidecar.Answer.model_validate_json(await (await post()).read()).outputs
        missing = await post(inputs=plan(input_data={"file": "absent.json"}))
        assert "absent.json" in sidecar.Answer.model_validate_json(await missing.read()).failure.message
    assert output.log == "-Htritune-key:<key>|-Htriton-grpc-protocol-tritune-key:<key>|a b|"
    assert (output.exit_code, "data" in output.report) == (0, True)


async def test_the_sidecar_stops_a_load_whose_order_is_hung_up_on(tmp_path):
    async with serving(tmp_path, "while :; do touch ../alive; sleep 0.05; done") as post:
        sending, alive = asyncio.ensure_future(post()), tmp_path / "alive"
        async with asyncio.timeout(30):
            while not alive.exists():
                await asyncio.sleep(0.05)
            sending.cancel()
            while alive.exists():
                alive.unlink()
                await asyncio.sleep(0.5)
