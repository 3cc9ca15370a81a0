"""Each mistake ends the job, or keeps it waiting, with the cause and the field to change."""

import pytest

from tests.cluster.cluster import ON_CPU, TRITON_IMAGE, eventually
from tests.models import one_point, sleeper

# The registry is the node's own loopback, where nothing listens.
ABSENT_IMAGE = "localhost:1/absent:1"
MISTAKES = {
    "wrong-model": ({"models": [one_point("sleper")]}, "Failed", "ModelNotFound", ["sleper", "sleeper"]),
    "missing-claim": (
        {"repository": {"persistentVolumeClaim": {"claimName": "absent"}}},
        *("Pending", "VolumeUnavailable", ['"absent" not found', "spec.repository"]),
    ),
    "missing-config-map": (
        {"repository": {"configMap": {"name": "absent"}}},
        *("Pending", "VolumeUnavailable", ['"absent" not found', "spec.repository"]),
    ),
    "unpullable": (
        {"server": ON_CPU | {"image": ABSENT_IMAGE}},
        *("Pending", "ImagePullFailed", [ABSENT_IMAGE, "spec.server.image"]),
    ),
    "invalid-image": ({"server": ON_CPU | {"image": "No Image"}}, "Failed", "ImagePullFailed", ["spec.server.image"]),
    "unschedulable": (
        {"server": ON_CPU | {"nodeSelector": {"pool": "absent"}}},
        *("Pending", "Unschedulable", ["didn't match Pod's node affinity/selector", "nodeSelector"]),
    ),
    "refused-pod": (
        {"server": ON_CPU | {"runtimeClassName": "absent"}},
        *("Failed", "PodRejected", ['"absent" not found', "spec.server.runtimeClassName"]),
    ),
    "wrong-image-folder": (
        {"repository": {"image": {"reference": TRITON_IMAGE, "path": "/absent"}}},
        *("Failed", "StorageAccess", ["No such file", "spec.repository.image.path"]),
    ),
    "no-perf-analyzer": (
        {"load": {"image": "localhost/tritune-prometheus:test"}},
        *("Failed", "LoadGeneratorFailed", ["not found", "spec.load.image"]),
    ),
    "invalid-spec": (
        {"constraints": [{"metric": "gpuMemory", "min": "2Gi", "max": "1Gi"}]},
        *("Failed", "InvalidSpec", ["spec.constraints[0]: min 2Gi is above max 1Gi"]),
    ),
}


@pytest.fixture(scope="module")
def jobs(shared_namespace):
    """All at once, since none gets as far as a measurement."""
    sound = {"repository": shared_namespace.files("models", sleeper("sleeper")), "models": [one_point("sleeper")]}
    return {name: shared_namespace.start(name, **sound | spec) for name, (spec, *_) in MISTAKES.items()}


@pytest.mark.parametrize("name", MISTAKES)
def test_the_status_names_the_cause_and_the_field(jobs, name):
    _, phase, reason, phrases = MISTAKES[name]
    status = jobs[name].until(phase=phase, reason=reason)
    assert [phrase for phrase in phrases if phrase not in status["message"]] == [], status["message"]
    assert jobs[name].measurements() == []
    if phase == "Failed":
        assert jobs[name].children("pods") == []


def test_a_full_quota_is_waited_for(namespace):
    namespace.kubectl("create", "quota", "none", "--hard=pods=0")
    eventually(lambda: namespace.get("quota/none")["status"], "the quota to count")
    job = namespace.start("job", repository={"configMap": {"name": "absent"}}, models=[one_point("sleeper")])
    assert "exceeded quota: none" in job.until(phase="Pending", reason="QuotaExceeded")["message"]
    namespace.kubectl("delete", "quota/none")
    eventually(lambda: job.children("pods"), "the server's pod")
