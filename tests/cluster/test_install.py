"""The chart's other ways to be installed. Each test replaces the release, and puts it back."""

import json

import pytest
import yaml

from tests.cluster.cluster import OPERATOR_NAMESPACE, RELEASE, ROOT, Namespace, tool
from tests.models import one_point, sleeper

pytestmark = pytest.mark.long

CHART = str(ROOT / "helm/tritune")
SYSTEM = Namespace(OPERATOR_NAMESPACE)


def helm(*words, given=None):
    return tool("helm", "--namespace", OPERATOR_NAMESPACE, *words, given=given)


@pytest.fixture
def install():
    usual = json.loads(helm("get", "values", RELEASE, "--output=json"))

    def with_values(**values):
        helm("upgrade", "--install", RELEASE, CHART, "--values=-", "--wait", given=usual | values)

    yield with_values
    with_values()


@pytest.fixture
def own_prometheus(namespace):
    """Values for a Prometheus that needs a token and a CA: a real one, behind the API server's proxy."""
    templates = (f"--show-only=templates/prometheus/{name}.yaml" for name in ("rbac", "server"))
    values = f"--values={ROOT / 'hack/values.yaml'}"
    only_here = (f"--set=watchNamespaces={{{namespace.name}}}", "--set=prometheus.bundled.kubelet.enabled=false")
    manifests = tool("helm", "template", "own", CHART, "--namespace", namespace.name, values, *only_here, *templates)
    for manifest in filter(None, yaml.safe_load_all(manifests)):
        namespace.apply(manifest)
    namespace.kubectl("create", "serviceaccount", "reader")
    namespace.kubectl("create", "role", "reader", "--verb=get", "--resource=services/proxy")
    namespace.kubectl("create", "rolebinding", "reader", "--role=reader", f"--serviceaccount={namespace.name}:reader")
    access = {
        "token": namespace.kubectl("create", "token", "reader"),
        "ca.crt": SYSTEM.get("configmap/kube-root-ca.crt")["data"]["ca.crt"],
    }
    SYSTEM.apply({"apiVersion": "v1", "kind": "Secret", "metadata": {"name": "access"}, "stringData": access})
    namespace.kubectl("rollout", "status", "deployment/own-tritune-prometheus")
    proxy = f"api/v1/namespaces/{namespace.name}/services/own-tritune-prometheus:9090/proxy"
    secret = {"name": "access"}
    yield {"url": f"https://kubernetes.default.svc/{proxy}", "tokenSecret": secret, "caSecret": secret}
    SYSTEM.kubectl("delete", "secret/access")


def start(namespace, **spec):
    repository = namespace.files("models", sleeper("sleeper"))
    return namespace.start("job", repository=repository, models=[one_point("sleeper")], **spec)


def test_listed_namespaces_with_the_clusters_own_prometheus(namespace, shared_namespace, own_prometheus, install):
    install(watchNamespaces=[namespace.name], prometheus=own_prometheus)
    outside, inside = start(shared_namespace), start(namespace)
    assert inside.until(phase="Succeeded")["best"]["models"][0]["metrics"]["meanBatchSize"] == 1
    assert outside.status() == {}
    assert SYSTEM.items("clusterroles", f"app.kubernetes.io/instance={RELEASE}") == []
    shared_namespace.kubectl("delete", "profilejob/job")


def test_results_survive_an_uninstall_and_no_prometheus_costs_only_its_figures(namespace, install):
    job = start(namespace, suspend=True)
    before = job.until(phase="Suspended")
    helm("uninstall", RELEASE, "--wait")
    assert job.status() == before
    install(prometheus={"url": "http://127.0.0.1:1"})
    job.edit(suspend=False)
    status = job.until(phase="Succeeded")
    assert "meanBatchSize" not in status["best"]["models"][0]["metrics"]
    assert "http://127.0.0.1:1 could not be queried" in json.dumps(status["warnings"])
