"""Clusters that assign a user, and claims of another owner."""

import subprocess

import pytest

from tests.cluster.cluster import ON_CPU, ROOT, TRITON_IMAGE, Refusal, eventually, tool
from tests.cluster.webhook import mutate
from tests.models import one_point, sleeper

pytestmark = pytest.mark.long

FIRST = 1000650000
ASSIGN = f"""
def change(kind, labels, spec):
    if kind == "Pod" and "runAsUser" not in spec["securityContext"]:
        for container in spec["containers"] + spec.get("initContainers", []):
            container["securityContext"]["runAsUser"] = {FIRST}
"""


def allow_only_the_range(namespace, cluster_wide):
    """As OpenShift's restricted-v2 validates."""
    user = "c.?securityContext.?runAsUser.orValue(object.spec.?securityContext.?runAsUser.orValue(0))"
    rule = {"apiGroups": [""], "apiVersions": ["v1"], "operations": ["CREATE"], "resources": ["pods"]}
    test = {
        "expression": f"object.spec.containers.all(c, {user} >= {FIRST} && {user} < {FIRST + 10000})",
        "message": "unable to validate against any security context constraint",
    }
    policy = {"matchConstraints": {"resourceRules": [rule]}, "validations": [test]}
    here = {"namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": namespace.name}}}
    binding = {"policyName": namespace.name, "validationActions": ["Deny"], "matchResources": here}
    cluster_wide("admissionregistration.k8s.io/v1", "ValidatingAdmissionPolicy", namespace.name, spec=policy)
    cluster_wide("admissionregistration.k8s.io/v1", "ValidatingAdmissionPolicyBinding", namespace.name, spec=binding)

    def refuses():
        try:
            namespace.run_pod("any", TRITON_IMAGE, ["true"])
        except Refusal as refusal:
            return "security context constraint" in str(refusal)
        return not namespace.kubectl("delete", "pod/any")

    eventually(refuses, "the policy")


@pytest.mark.parametrize("told_by", ["annotation", "admission"])
def test_the_user_that_the_cluster_assigns_is_taken(namespace, cluster_wide, told_by):
    if told_by == "annotation":
        namespace.kubectl("annotate", f"namespace/{namespace.name}", f"openshift.io/sa.scc.uid-range={FIRST}/10000")
    else:
        mutate(namespace, cluster_wide, ASSIGN)
    allow_only_the_range(namespace, cluster_wide)
    job = namespace.start_sleeper(files=sleeper("sleeper", on_load=f"assert __import__('os').getuid() == {FIRST}"))
    named = namespace.start("named", **_same_as(job), server=ON_CPU | {"securityContext": {"runAsUser": 1000}})
    assert "spec.server.securityContext" in named.until(phase="Failed", reason="PodRejected")["message"]
    job.until(phase="Succeeded")


def _same_as(job):
    spec = job.namespace.get(f"profilejob/{job.name}")["spec"]
    return {field: spec[field] for field in ("repository", "models")}


def test_a_claim_of_another_owner_names_the_field_and_is_read_once_that_is_set(namespace, tmp_path):
    for path, text in sleeper("sleeper").items():
        (tmp_path / path).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / path).write_text(text)
    try:
        subprocess.run([ROOT / "hack/volume.sh", namespace.name, "claim", tmp_path, "2000:3000"], check=True)
        claim = {"persistentVolumeClaim": {"claimName": "claim"}}
        job = namespace.start("job", repository=claim, models=[one_point("sleeper")])
        message = job.until(phase="Failed", reason="StorageAccess")["message"]
        assert "spec.server.securityContext.supplementalGroups to [3000]" in message
        job.edit(server={"securityContext": {"supplementalGroups": [3000]}})
        job.until(phase="Succeeded")
    finally:
        tool("kubectl", "delete", f"pv/{namespace.name}.claim", "--ignore-not-found", "--wait=false")
