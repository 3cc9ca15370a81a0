"""A running job under a tool that applies its manifest over and over, and prunes."""

import pytest

from tests.cluster.argocd import TRACKING, is_tracked
from tests.cluster.cluster import ENDLESS, ON_CPU, Job, profile_job
from tests.models import QUICK, one_point, sleeper

CHILDREN = {
    "pods": "core/v1/Pod",
    "jobs": "batch/v1/Job",
    "secrets": "core/v1/Secret",
    "configmaps": "core/v1/ConfigMap",
    "profiletrials": "tritune.dev/v1alpha1/ProfileTrial",
}
CLIENT_SIDE, SERVER_SIDE = (), ("--server-side",)


def tracked(body):
    return body | {"metadata": body["metadata"] | TRACKING}


def children(job):
    return {(child["kind"], child["metadata"]["uid"]): child for child in job.children(",".join(CHILDREN))}


@pytest.fixture(scope="module")
def running(shared_namespace):
    """Its second run is under way, so it has a result and every other kind of child."""
    spec = {
        "repository": shared_namespace.files("models", sleeper("sleeper")),
        "models": [one_point("sleeper")],
        "constraints": [{"metric": "latencyP99", "max": "1.5s"}],
        "search": {"strategy": "Brute"},
        "server": ON_CPU,
        "verify": QUICK,
    }
    shared_namespace.apply(tracked(profile_job("job", spec)))
    job = Job(shared_namespace, "job", shared_namespace.get("profilejob/job")["metadata"]["uid"])
    job.until(phase="Succeeded")
    manifest = tracked(profile_job("job", spec | {"load": ENDLESS}))
    shared_namespace.apply(manifest)
    job.until_measuring()
    assert len({kind for kind, _ in children(job)}) == len(CHILDREN)
    return job, manifest


def test_applying_again_changes_nothing(running):
    job, manifest = running
    namespace, run, before = job.namespace, job.status()["run"], children(job)
    for mode in (CLIENT_SIDE, SERVER_SIDE, SERVER_SIDE, (*SERVER_SIDE, "--field-manager=flux"), CLIENT_SIDE):
        namespace.apply(manifest, *mode)
        assert namespace.kubectl("diff", "--filename=-", *mode, given=manifest) == ""
        live = namespace.get("profilejob/job")
        assert (live["metadata"]["generation"], live["spec"], live["status"]["run"]) == (2, manifest["spec"], run)
    # As Argo CD's Replace=true does.
    namespace.kubectl("replace", "--save-config", "--filename=-", given=manifest)
    assert (job.status()["observedGeneration"], job.status()["run"]) == (2, run)
    assert children(job).keys() == before.keys()


def test_the_operator_writes_only_the_status(running):
    job, _ = running
    metadata = job.namespace.get("profilejob/job", "--show-managed-fields")["metadata"]
    by_others = [entry for entry in metadata["managedFields"] if not entry["manager"].startswith(("kubectl", "flux"))]
    assert [(entry["subresource"], list(entry["fieldsV1"])) for entry in by_others] == [("status", ["f:status"])]


def test_no_child_is_tracked_or_pruned(running):
    job, manifest = running
    namespace, before = job.namespace, children(job)
    for child in before.values():
        assert child["metadata"]["ownerReferences"]
        assert not is_tracked(child)

    kinds = [f"--prune-allowlist={kind}" for kind in CHILDREN.values()]
    namespace.apply(tracked({"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "dropped"}}))
    output = namespace.apply(manifest, "--prune", "--selector=app.kubernetes.io/instance=app", *kinds)
    assert [line for line in output.splitlines() if "pruned" in line] == ["configmap/dropped pruned"]
    assert children(job).keys() == before.keys()
