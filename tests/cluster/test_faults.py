"""Pods, jobs and rights that go away in mid-run."""

import json

import pytest

from tests.cluster.cluster import OPERATOR_NAMESPACE, RELEASE, eventually
from tests.models import one_point, sleeper

pytestmark = pytest.mark.long


def start(namespace, **spec):
    repository = namespace.files("models", sleeper("sleeper"))
    return namespace.start("job", repository=repository, models=[one_point("sleeper")], **spec)


def running(job, component):
    pods = job.children("pods", component)
    alive = (pod for pod in pods if pod["status"]["phase"] == "Running" and "deletionTimestamp" not in pod["metadata"])
    return next((f"pod/{pod['metadata']['name']}" for pod in alive), None)


def measuring(job):
    """The load pod of a measurement, which the job's long windows keep from ending."""
    return job.status().get("reason") == "Baseline" and running(job, "load")


def interruptions(job):
    return [event["message"] for event in job.events() if event["reason"] == "Interrupted"]


def test_a_deleted_load_and_a_server_at_its_deadline_are_tried_again(namespace):
    job = start(namespace, load={"windowMilliseconds": 8000})
    namespace.kubectl("delete", eventually(lambda: measuring(job), "a measurement"))
    (first,) = eventually(lambda: interruptions(job), "an interruption")
    assert "perf_analyzer's pod was deleted" in first
    eventually(lambda: measuring(job), "the next try")
    namespace.kubectl("patch", running(job, "server"), "--patch", json.dumps({"spec": {"activeDeadlineSeconds": 1}}))
    (second,) = eventually(lambda: interruptions(job)[1:], "another interruption")
    assert "DeadlineExceeded" in second
    assert job.measurements() == []


def test_a_fault_that_recurs_ends_the_job_and_one_of_the_same_name_starts_afresh(namespace):
    role = f"clusterrole/{RELEASE}-{OPERATOR_NAMESPACE}"
    rules = namespace.get(role)["rules"]

    def grant(granted):
        namespace.kubectl(
            "patch", role, "--type=merge", "--patch", json.dumps({"rules": granted}), "--field-manager=helm"
        )

    grant([rule for rule in rules if "profiletrials" not in rule["resources"]])
    try:
        broken = start(namespace)
        assert (
            "profiletrials.tritune.dev is forbidden" in broken.until(phase="Failed", reason="InternalError")["message"]
        )
        assert broken.children("pods") == []
    finally:
        grant(rules)
    namespace.kubectl("delete", "profilejob/job")
    assert start(namespace).until(phase="Succeeded")["run"]["number"] == 1
