"""A job never waits for ever on a quota while it holds a server."""

import pytest

from tests.cluster.cluster import ON_CPU, TRITON_IMAGE, eventually

pytestmark = pytest.mark.long

SIZED = {"resources": {"requests": {"cpu": "10m"}, "limits": {"cpu": 1, "memory": "1Gi", "nvidia.com/gpu": 0}}}


def set_quota(namespace, hard):
    namespace.kubectl("create", "quota", "tight", f"--hard={hard}")
    eventually(lambda: len(namespace.get("quota/tight")["status"].get("used", ())) == hard.count("="), "the quota")


@pytest.mark.parametrize(
    "hard", ["pods=1", "limits.memory=1100Mi", "count/jobs.batch=0", "secrets=0", "count/profiletrials.tritune.dev=0"]
)
def test_a_quota_that_can_never_hold_the_job_ends_it(namespace, hard):
    set_quota(namespace, hard)
    job = namespace.start_sleeper(server=SIZED)
    status = job.until(phase="Failed", reason="QuotaExceeded")
    assert "tight" in status["message"]
    assert hard.partition("=")[0] in status["message"]
    assert status["spent"]["seconds"] > 0 or hard == "secrets=0"
    assert job.children("pods") == []


def test_room_that_others_have_taken_is_waited_for_without_a_server(namespace):
    set_quota(namespace, "pods=2")
    namespace.run_pod("other", TRITON_IMAGE, ["sleep", "600"])
    job = namespace.start_sleeper()
    eventually(lambda: "holds nothing" in job.status().get("message", ""), "the job to give way")
    assert job.children("pods") == []
    assert job.status()["spent"]["seconds"] > 0
    namespace.kubectl("delete", "pod/other")
    job.until(phase="Succeeded")
    assert job.failures() == []


def test_limits_that_a_quota_demands_are_asked_for_the_server_and_given_to_the_load(namespace):
    set_quota(namespace, "limits.cpu=8,limits.memory=16Gi,requests.cpu=8,requests.memory=16Gi")
    job = namespace.start_sleeper(server=ON_CPU)
    message = job.until(phase="Failed", reason="PodRejected")["message"]
    assert "quota: tight" in message
    assert "spec.server.resources, which needs limits.cpu and limits.memory" in message
    job.edit(server=SIZED)
    job.until(phase="Succeeded")
