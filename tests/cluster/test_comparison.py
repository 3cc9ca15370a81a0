import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks.cluster.access import eventually
from tests.cluster.cluster import KUBECONFIG, ON_CPU
from tests.models import one_point, sleeper


def start(namespace, hardware, **spec):
    template = {
        "repository": namespace.files("models", sleeper("sleeper", 8, 0)),
        "models": [one_point("sleeper")],
        "constraints": [{"metric": "latencyP99", "max": "500ms"}],
        "capacity": {"targetRate": 1000},
        "verify": {"soakSeconds": 0},
        "server": ON_CPU,
    }
    listed = [
        {"name": name, "gpuHourPrice": 1, "server": {"nodeSelector": labels}} for name, labels in hardware.items()
    ]
    head = {"apiVersion": "tritune.dev/v1alpha1", "kind": "ProfileComparison", "metadata": {"name": "c"}}
    namespace.apply(head | {"spec": {"template": {"spec": template}, "hardware": listed, "patienceSeconds": 3, **spec}})


def finished(namespace):
    def look():
        body = namespace.get("profilecomparison/c")
        status = body["status"]
        is_current = status["observedGeneration"] == body["metadata"]["generation"]
        return is_current and status["phase"] in ("Succeeded", "ConstraintsNotMet", "Failed") and status

    return eventually(look, "the comparison to end")


def test_a_comparison_owns_its_jobs_and_fails_if_no_pair_finds_a_node(namespace):
    start(namespace, {"l4": {"gpu": "l4"}, "h100": {"gpu": "h100"}})
    status = finished(namespace)
    assert (status["phase"], [row["reason"] for row in status["ranking"]]) == ("Failed", ["Unschedulable"] * 2)
    assert {each["type"]: each["status"] for each in status["conditions"]}["Stalled"] == "True"
    start(namespace, {"l4": {"gpu": "l4"}})
    assert len(finished(namespace)["ranking"]) == 1
    eventually(
        lambda: [job["metadata"]["name"] for job in namespace.items("profilejobs")] == ["c-l4-default"], "one job"
    )
    namespace.kubectl("delete", "profilecomparison/c")
    eventually(lambda: not namespace.items("profilejobs,pods"), "the jobs to go")


@pytest.mark.long
@pytest.mark.quiet
def test_the_rest_are_ranked_and_a_new_rate_runs_nothing(namespace):
    start(namespace, {"nowhere": {"gpu": "h100"}, "linux": {"kubernetes.io/os": "linux"}})
    words = [Path(sys.executable).with_name("tritune"), "watch", "c", "-n", namespace.name, "--kubeconfig", KUBECONFIG]
    said = subprocess.run(words, capture_output=True, text=True, check=True, timeout=600).stdout
    assert "1 of the 2 pairs could not be judged" in said
    first, last = finished(namespace)["ranking"]
    assert (first["hardware"], first["outputErrorPercent"], last["reason"]) == ("linux", 0, "Unschedulable")
    assert "node affinity/selector" in last["message"]
    namespace.patch("profilecomparison/c", {"spec": {"template": {"spec": {"capacity": {"targetRate": 5000}}}}})
    assert finished(namespace)["best"]["replicas"] > first["replicas"]
    assert namespace.get("profilejob/c-linux-default")["metadata"]["generation"] == 1
