"""A policy's health as Helm and Argo CD read it, and its jobs under a tool that prunes."""

import json
from functools import partial

import pytest

from tests.cluster import argocd
from tests.cluster.cluster import SYSTEM, TRITON_IMAGE, Refusal, eventually, tool
from tests.models import QUICK, one_point, sleeper

HEALTH = {
    "Unseen": "Progressing",
    "Tuning": "Progressing",
    "NothingSelected": "Healthy",
    "UpToDate": "Healthy",
    "JobsFailed": "Degraded",
    "InvalidSchedule": "Degraded",
}


def policy(namespace, **spec):
    usual = {
        "namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": namespace.name}},
        "template": {"spec": {"search": {"strategy": "Brute"}, "verify": QUICK, "models": [one_point("*")]}},
    }
    kind = {"apiVersion": "tritune.dev/v1alpha1", "kind": "ProfilePolicy"}
    return kind | {"metadata": argocd.TRACKING | {"name": namespace.name}, "spec": usual | spec}


def serve(namespace, release, files):
    container = {
        "name": "triton",
        "image": TRITON_IMAGE,
        "args": ["tritonserver", "--model-repository=/models", "--model-control-mode=explicit", "--load-model=sleeper"],
        "volumeMounts": [{"name": "models", "mountPath": "/models"}],
    }
    pod = {"containers": [container], "volumes": [{"name": "models", **namespace.files(release, files)}]}
    labels = argocd.TRACKING["labels"]
    spec = {"replicas": 0, "selector": {"matchLabels": labels}, "template": {"metadata": argocd.TRACKING, "spec": pod}}
    metadata = argocd.TRACKING | {"name": "server"}
    namespace.apply({"apiVersion": "apps/v1", "kind": "Deployment", "metadata": metadata, "spec": spec})


def moment(body):
    return (
        body["status"]["reason"] if body["status"]["observedGeneration"] == body["metadata"]["generation"] else "Unseen"
    )


@pytest.fixture
def upgrade(namespace, empty_chart):
    """Installs or upgrades a chart of one policy, and waits."""

    def with_spec(**spec):
        (empty_chart / "templates/policy.yaml").write_text(json.dumps(policy(namespace, **spec)))
        flags = ("--install", "--wait", "--timeout=4m", f"--namespace={namespace.name}")
        tool("helm", "upgrade", "tuning", str(empty_chart), *flags)

    yield with_spec
    SYSTEM.kubectl("delete", f"profilepolicy/{namespace.name}", "--ignore-not-found")


@pytest.fixture
def check_argocd(namespace, tmp_path):
    with argocd.watching("profilepolicies", tmp_path / "watch") as seen:

        def own():
            return [body for body in seen() if body["metadata"]["name"] == namespace.name]

        yield partial(argocd.check, own, moment, HEALTH)


def test_a_policy_with_a_mistake_is_unhealthy(namespace, upgrade, check_argocd):
    upgrade()
    with pytest.raises(Refusal, match="status: Failed"):
        upgrade(schedule="61 * * * *")
    check_argocd("Unseen", "NothingSelected", "InvalidSchedule")


@pytest.mark.long
def test_helm_waits_for_a_policys_jobs_and_does_not_pass_a_failed_one(namespace, upgrade, check_argocd):
    serve(namespace, "good", sleeper("sleeper"))
    upgrade()
    (job,) = namespace.items("profilejobs")
    assert job["status"]["phase"] == "Succeeded"
    assert job["metadata"]["ownerReferences"]
    assert not argocd.is_tracked(job)

    upgrade()
    assert namespace.items("profilejobs") == [job]
    assert SYSTEM.get(f"profilepolicy/{namespace.name}")["spec"] == policy(namespace)["spec"]

    serve(namespace, "broken", sleeper("sleeper", on_load="raise ValueError('no weights')"))
    eventually(lambda: moment(SYSTEM.get(f"profilepolicy/{namespace.name}")) != "UpToDate", "the change to be seen")
    with pytest.raises(Refusal, match="status: Failed"):
        upgrade()
    check_argocd("Unseen", "Tuning", "UpToDate", "JobsFailed")
