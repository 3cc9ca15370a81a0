"""A mesh that injects its containers whatever a pod's labels say."""

import pytest

from tests.cluster.cluster import eventually
from tests.cluster.webhook import mutate
from tests.models import one_point, sleeper

pytestmark = pytest.mark.long

INJECT = """
def change(kind, labels, spec):
    if kind != "Pod":
        return
    def added(name, script, **fields):
        ours = {key: spec["containers"][-1][key] for key in ("image", "securityContext")}
        return dict(ours, name=name, command=["sh", "-c", script], **fields)
    port = {"name": "metrics", "containerPort": 15090}
    spec["containers"].insert(0, added("proxy", "echo out of memory; sleep 3600", ports=[port]))
    agent = added("agent", "trap 'exit 2' TERM; sleep 3600 & wait", restartPolicy="Always")
    setup = added("setup", "echo no rules; exit 2" if labels["tritune.dev/job"] == "broken" else "true")
    spec["initContainers"] = [agent, setup, *spec.get("initContainers", [])]
"""


def test_injected_containers_are_told_of_and_never_taken_for_ours(namespace, cluster_wide):
    mutate(namespace, cluster_wide, INJECT)
    sound = {"repository": namespace.files("models", sleeper("sleeper")), "models": [one_point("sleeper")]}
    job, broken = namespace.start("job", **sound), namespace.start("broken", **sound)
    message = broken.until(phase="Failed", reason="PodRejected")["message"]
    assert "setup, which the cluster added to it, failed: no rules" in message
    status = job.until(phase="Succeeded")
    assert ["agent, proxy" in note["message"] for note in status["warnings"] if note["reason"] == "Sidecar"] == [True]
    assert (job.failures(), job.told("MetricUnavailable")) == ([], [])
    eventually(lambda: not job.children("pods,jobs"), "the pods to go, though their proxies never end")
