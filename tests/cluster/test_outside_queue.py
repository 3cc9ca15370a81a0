"""A queue of the cluster's own, which holds back what carries its label in the ways that Kueue does."""

import base64
import subprocess

import pytest

from tests.cluster.cluster import ON_CPU, TRITON_IMAGE, Refusal, eventually

LABEL, GATE = "example.com/queue", "example.com/admission"
WEBHOOK = """
import base64, http.server, json, os, ssl

class Hold(http.server.BaseHTTPRequestHandler):
    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))["request"]
        field, value = ("suspend", True)
        if request["kind"]["kind"] == "Pod":
            field, value = "schedulingGates", [{"name": os.environ["GATE"]}]
        patch = base64.b64encode(json.dumps([{"op": "add", "path": "/spec/" + field, "value": value}]).encode())
        response = {"uid": request["uid"], "allowed": True, "patchType": "JSONPatch", "patch": patch.decode()}
        body = json.dumps({"apiVersion": "admission.k8s.io/v1", "kind": "AdmissionReview", "response": response})
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", len(body))
        self.end_headers()
        self.wfile.write(body.encode())

with open("/dev/shm/pem", "w") as file:
    file.write(os.environ["PEM"])
context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
context.load_cert_chain("/dev/shm/pem")
server = http.server.ThreadingHTTPServer(("", 8443), Hold)
server.socket = context.wrap_socket(server.socket, server_side=True)
server.serve_forever()
"""


@pytest.fixture
def outside_queue(namespace, cluster_wide, tmp_path):
    """Gives a function that ends it."""
    key, certificate = tmp_path / "key", tmp_path / "certificate"
    names = ("-subj", "/CN=queue", "-addext", f"subjectAltName=DNS:queue.{namespace.name}.svc")
    request = ("openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-keyout", key, "-out", certificate, *names)
    subprocess.run(request, check=True, capture_output=True)
    variables = [{"name": "PEM", "value": key.read_text() + certificate.read_text()}, {"name": "GATE", "value": GATE}]
    namespace.run_pod("queue", TRITON_IMAGE, ["python3", "-c", WEBHOOK], {"env": variables})
    namespace.kubectl("label", "pod/queue", "app=queue")
    namespace.kubectl("expose", "pod/queue", "--port=443", "--target-port=8443")

    def hook(group, plural, component):
        return {
            "name": f"{plural}.example.com",
            "clientConfig": {
                "service": {"namespace": namespace.name, "name": "queue"},
                "caBundle": base64.b64encode(certificate.read_bytes()).decode(),
            },
            "rules": [{"apiGroups": [group], "apiVersions": ["v1"], "operations": ["CREATE"], "resources": [plural]}],
            "namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": namespace.name}},
            "objectSelector": {"matchLabels": {LABEL: component}},
            "admissionReviewVersions": ["v1"],
            "sideEffects": "None",
            "timeoutSeconds": 2,
        }

    def in_force():
        metadata = {"name": "probe", "labels": {LABEL: "load"}}
        pod = {"restartPolicy": "Never", "containers": [{"name": "probe", "image": TRITON_IMAGE}]}
        probe = {"apiVersion": "batch/v1", "kind": "Job", "metadata": metadata, "spec": {"template": {"spec": pod}}}
        try:
            return namespace.apply(probe, "--dry-run=server", "--output=jsonpath={.spec.suspend}") == "true"
        except Refusal:
            return False

    kind, hooks = "MutatingWebhookConfiguration", [hook("", "pods", "server"), hook("batch", "jobs", "load")]
    cluster_wide("admissionregistration.k8s.io/v1", kind, namespace.name, webhooks=hooks)
    eventually(in_force, "the webhook")
    return lambda: namespace.kubectl("delete", f"{kind}/{namespace.name}")


@pytest.mark.long
def test_a_gated_pod_and_a_suspended_job_are_waited_for(namespace, outside_queue):
    job = namespace.start_sleeper(server=ON_CPU | {"labels": {LABEL: "server"}}, load={"labels": {LABEL: "load"}})
    status = job.until(phase="Pending", reason="Queued")
    assert GATE in status["message"]
    assert "queuePosition" not in status
    (server,) = job.children("pods")
    namespace.patch(f"pod/{server['metadata']['name']}", {"spec": {"schedulingGates": None}})

    eventually(lambda: "is suspended" in job.status()["message"], "the load to be held")
    job.until(phase="Pending", reason="Queued")
    (load,) = job.children("jobs")
    outside_queue()
    namespace.patch(f"job/{load['metadata']['name']}", {"spec": {"suspend": False}})
    job.until(phase="Succeeded")
    assert (job.failures(), job.told("Interrupted")) == ([], [])
