"""A mutating admission webhook in a test's namespace, which stands in for what real clusters do to pods."""

import base64
import subprocess
import tempfile
from pathlib import Path

from tests.cluster.cluster import TRITON_IMAGE, Refusal, eventually

KIND = "MutatingWebhookConfiguration"
_SERVER = """
import base64, http.server, json, os, ssl

class Admit(http.server.BaseHTTPRequestHandler):
    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))["request"]
        made = request["object"]
        if made["metadata"].get("name") == "probe":
            made["spec"]["activeDeadlineSeconds"] = 7
        else:
            change(made["kind"], made["metadata"]["labels"], made["spec"])
        patch = base64.b64encode(json.dumps([{"op": "replace", "path": "/spec", "value": made["spec"]}]).encode())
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
server = http.server.ThreadingHTTPServer(("", 8443), Admit)
server.socket = context.wrap_socket(server.socket, server_side=True)
server.serve_forever()
"""


def mutate(namespace, cluster_wide, code):
    """`code` defines change(kind, labels, spec), for each Pod and Job that tritune makes in the namespace."""
    with tempfile.TemporaryDirectory() as folder:
        key, certificate = Path(folder, "key"), Path(folder, "certificate")
        names = ("-subj", "/CN=webhook", "-addext", f"subjectAltName=DNS:webhook.{namespace.name}.svc")
        request = ("req", "-x509", "-newkey", "rsa:2048", "-nodes", "-keyout", key, "-out", certificate, *names)
        subprocess.run(("openssl", *request), check=True, capture_output=True)
        variables = [{"name": "PEM", "value": key.read_text() + certificate.read_text()}]
        authority = base64.b64encode(certificate.read_bytes()).decode()
    namespace.run_pod("webhook", TRITON_IMAGE, ["python3", "-c", code + _SERVER], {"env": variables})
    namespace.kubectl("label", "pod/webhook", "app=webhook")
    namespace.kubectl("expose", "pod/webhook", "--port=443", "--target-port=8443")
    ours = {"app.kubernetes.io/managed-by": "tritune"}
    rule = {"apiGroups": ["", "batch"], "apiVersions": ["v1"], "operations": ["CREATE"], "resources": ["pods", "jobs"]}
    hook = {
        "name": "webhook.example.com",
        "clientConfig": {"service": {"namespace": namespace.name, "name": "webhook"}, "caBundle": authority},
        "rules": [rule],
        "namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": namespace.name}},
        "objectSelector": {"matchLabels": ours},
        "admissionReviewVersions": ["v1"],
        "sideEffects": "None",
        "timeoutSeconds": 5,
    }

    def in_force():
        pod = {"restartPolicy": "Never", "containers": [{"name": "probe", "image": TRITON_IMAGE}]}
        metadata = {"name": "probe", "labels": ours}
        probe = {"apiVersion": "batch/v1", "kind": "Job", "metadata": metadata, "spec": {"template": {"spec": pod}}}
        try:
            return namespace.apply(probe, "--dry-run=server", "--output=jsonpath={.spec.activeDeadlineSeconds}") == "7"
        except Refusal:
            return False

    cluster_wide("admissionregistration.k8s.io/v1", KIND, namespace.name, webhooks=[hook])
    eventually(in_force, "the webhook")
