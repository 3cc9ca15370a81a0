"""Pods that are taken away or refused, and candidates that kill their server."""

import time

import pytest

from benchmarks.cluster.access import operator_metric
from tests.cluster.cluster import ON_CPU, TRITON_IMAGE, Refusal, eventually
from tests.models import one_point, sleeper

SLOW = {"windowMilliseconds": 3000}
ON_LOAD = {
    "greedy": "[np.ones(2**26, np.uint8) for _ in range(64)]",
    "stuck": "time.sleep(3600)",
}
ON_CALL = {
    "fatal": "os.abort()",
    "silent": "time.sleep(3600)",
}


def test_a_lost_load_agent_is_replaced_beside_the_same_server(namespace):
    job = namespace.start_sleeper(load=SLOW)
    first, servers = job.until_measuring(), job.running("server")
    namespace.kubectl("delete", first)
    eventually(lambda: job.running("load") not in ([], [first]), "another agent")
    assert (job.running("server"), len(job.children("jobs"))) == (servers, 1)
    job.until(phase="Succeeded")
    assert (job.failures(), job.told("Interrupted")) == ([], [])


def test_an_evicted_server_and_one_at_its_deadline_are_tried_again(namespace):
    job = namespace.start_sleeper(load=SLOW)

    def evict(pod):
        name = pod.removeprefix("pod/")
        eviction = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": name}}
        path = f"/api/v1/namespaces/{namespace.name}/pods/{name}/eviction"
        namespace.kubectl("create", f"--raw={path}", "--filename=-", given=eviction)

    faults = [
        ("server", evict, "The server's pod was"),
        ("server", lambda pod: namespace.patch(pod, {"spec": {"activeDeadlineSeconds": 1}}), "DeadlineExceeded"),
    ]
    for count, (component, strike, words) in enumerate(faults):
        job.until_measuring()
        strike(job.running(component)[0])
        (message,) = eventually(lambda count=count: job.told("Interrupted")[count:], "an interruption")
        assert words in message
        assert f"again in {2**count} s" in message
    assert job.measurements() == []
    job.until(phase="Succeeded")
    assert job.failures() == []


@pytest.mark.long
def test_a_preempted_server_waits_for_its_gpu_at_no_cost(namespace, advertise_gpu, cluster_wide):
    advertise_gpu("1")
    cluster_wide("scheduling.k8s.io/v1", "PriorityClass", namespace.name, value=1000)
    began, waited = time.monotonic(), 20
    job = namespace.start_sleeper(server={}, load=SLOW)
    job.until_measuring()
    rival = {"resources": {"limits": {"nvidia.com/gpu": 1}}}
    namespace.run_pod("production", TRITON_IMAGE, ["sleep", "infinity"], rival, priorityClassName=namespace.name)
    assert "Insufficient nvidia.com/gpu" in job.until(phase="Pending", reason="Unschedulable")["message"]
    time.sleep(waited)
    namespace.kubectl("delete", "pod/production")
    spent = job.until(phase="Succeeded")["spent"]
    assert 0 < spent["gpuSeconds"] <= spent["seconds"] < time.monotonic() - began - waited
    assert job.told("Interrupted")
    assert job.failures() == []


@pytest.mark.long
@pytest.mark.parametrize("component", ["server", "load"])
def test_a_policy_that_refuses_a_pod_is_quoted(namespace, cluster_wide, component):
    """No pod that a job can describe breaks Pod Security, so the refusal is a policy's own."""
    group, name = "admissionregistration.k8s.io/v1", namespace.name
    rule = {"apiGroups": [""], "apiVersions": ["v1"], "operations": ["CREATE"], "resources": ["pods"]}
    labelled = {"matchLabels": {"app.kubernetes.io/component": component}}
    match = {
        "resourceRules": [rule],
        "objectSelector": labelled,
        "namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": name}},
    }
    never = [{"expression": "false", "message": "not on Fridays"}]
    cluster_wide(group, "ValidatingAdmissionPolicy", name, spec={"matchConstraints": match, "validations": never})
    binding = {"policyName": name, "validationActions": ["Deny"]}
    cluster_wide(group, "ValidatingAdmissionPolicyBinding", name, spec=binding)

    def in_force():
        labels = f"--labels=app.kubernetes.io/component={component}"
        try:
            namespace.kubectl("run", "probe", f"--image={TRITON_IMAGE}", labels, "--dry-run=server")
        except Refusal as refusal:
            return "Fridays" in str(refusal)
        return False

    # Pod Security would refuse the probe before any policy saw it.
    namespace.kubectl("label", f"namespace/{name}", "pod-security.kubernetes.io/enforce-")
    eventually(in_force, "the policy")
    job = namespace.start_sleeper()
    assert "not on Fridays" in job.until(phase="Failed", reason="PodRejected")["message"]
    assert job.children("pods,jobs") == []


@pytest.mark.long
def test_each_deadly_candidate_is_recorded_with_its_cause_and_the_search_goes_on(namespace):
    def acting(faults):
        return f"eval({faults!r}.get(self.parameters.get('mode'), '0'))"

    # The baseline is slow, since two equal configs take many measurements to tell apart.
    model = one_point("sleeper")
    model["space"]["parameters"] = [{"name": "mode", "values": [*ON_LOAD, *ON_CALL, "sound"]}]
    limits = ON_CPU["resources"]["limits"] | {"memory": "600Mi"}
    job = namespace.start_sleeper(
        files=sleeper("sleeper", on_load=acting(ON_LOAD), on_call=acting(ON_CALL | {None: "time.sleep(0.06)"})),
        models=[model],
        server={"resources": {"limits": limits}, "loadTimeoutSeconds": 20},
    )
    job.until(phase="Succeeded")
    ends = {
        field["value"]: trial["status"].get("reason", trial["status"]["phase"])
        for trial in job.children("profiletrials")
        for field in trial["spec"]["settings"][0].get("fields", ())
    }
    assert ends == {
        "greedy": "HostOutOfMemory",
        "stuck": "TimedOut",
        "fatal": "ServerCrashed",
        "silent": "TimedOut",
        "sound": "Measured",
    }
    assert operator_metric("tritune_failures_total", namespace=namespace.name, of="candidate", reason="TimedOut") == 2
