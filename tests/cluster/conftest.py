import json
import os
import secrets
from functools import partial

import pytest

from benchmarks.cluster.access import advertise_gpus
from tests.cluster.cluster import CHART, KUBECONFIG, OPERATOR, RELEASE, ROOT, SYSTEM, Namespace, Refusal, tool

_CHANGE_THE_CLUSTER = {"install", "scale", "advertise_gpu"}


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if _CHANGE_THE_CLUSTER.intersection(item.fixturenames):
            item.add_marker("alone")


@pytest.fixture(scope="session", autouse=True)
def running_cluster():
    unavailable = ROOT / ".cluster/unavailable"
    if unavailable.exists():
        pytest.skip(f"NO CLUSTER TESTS RAN: {unavailable.read_text().strip()}")
    try:
        KUBECONFIG.stat()
        tool("kubectl", "get", "--raw=/readyz", "--request-timeout=20s")
    except (Refusal, FileNotFoundError) as error:
        give_up = pytest.fail if os.environ.get("CI") else pytest.skip
        give_up(f"NO CLUSTER TESTS RAN: run `make cluster-up` ({str(error).strip()})")


def _restricted_namespace():
    namespace = Namespace(f"test-{secrets.token_hex(4)}")
    metadata = {"name": namespace.name, "labels": {"pod-security.kubernetes.io/enforce": "restricted"}}
    namespace.apply({"apiVersion": "v1", "kind": "Namespace", "metadata": metadata})
    yield namespace
    # Shown only when the test has failed.
    print(namespace.kubectl("get", "profilejobs,profiletrials,pods", "--output=wide"))
    print(SYSTEM.kubectl("logs", "--selector", OPERATOR, "--tail=40", "--ignore-errors"))
    namespace.kubectl("delete", "profilecomparisons,profilejobs", "--all", "--wait=false")
    namespace.kubectl("delete", f"namespace/{namespace.name}", "--wait=false", "--ignore-not-found")


namespace = pytest.fixture(_restricted_namespace, name="namespace")
shared_namespace = pytest.fixture(_restricted_namespace, name="shared_namespace", scope="module")


@pytest.fixture
def cluster_wide():
    """Applies an object that no namespace takes with it, and deletes it afterwards."""
    applied = []

    def apply(api_version, kind, name, **fields):
        applied.append(f"{kind}/{name}")
        SYSTEM.apply({"apiVersion": api_version, "kind": kind, "metadata": {"name": name}, **fields})

    yield apply
    if applied:
        SYSTEM.kubectl("delete", "--ignore-not-found", *applied)


@pytest.fixture
def advertise_gpu():
    yield advertise_gpus
    advertise_gpus(None)


@pytest.fixture
def install():
    """Installs the release with other values, and puts the usual ones back afterwards."""
    helm = partial(tool, "helm", "--namespace", SYSTEM.name)
    usual = json.loads(helm("get", "values", RELEASE, "--output=json"))

    def with_values(**values):
        # An earlier test may have patched a field of the release.
        helm("upgrade", "--install", RELEASE, CHART, "--values=-", "--wait", "--force-conflicts", given=usual | values)

    yield with_values
    with_values()


@pytest.fixture
def scale():
    """Sets the replicas of the release's Deployments, and sets them back to one afterwards."""
    scaled = set()

    def to(replicas, name=RELEASE):
        scaled.add(name)
        SYSTEM.patch(f"deployment/{name}", {"spec": {"replicas": replicas}}, "--field-manager=helm")
        SYSTEM.kubectl("rollout", "status", f"deployment/{name}")

    yield to
    for name in list(scaled):
        to(1, name)


@pytest.fixture
def empty_chart(tmp_path):
    (tmp_path / "chart/templates").mkdir(parents=True)
    (tmp_path / "chart/Chart.yaml").write_text("{apiVersion: v2, name: tuning, version: 1.0.0}")
    return tmp_path / "chart"
