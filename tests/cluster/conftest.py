import os
import secrets

import pytest

from tests.cluster.cluster import KUBECONFIG, OPERATOR, OPERATOR_NAMESPACE, ROOT, Namespace, Refusal, tool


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
    print(tool("kubectl", "logs", "--namespace", OPERATOR_NAMESPACE, "--selector", OPERATOR, "--tail=40"))
    namespace.kubectl("delete", "profilejobs", "--all", "--wait=false")
    namespace.kubectl("delete", f"namespace/{namespace.name}", "--wait=false")


namespace = pytest.fixture(_restricted_namespace, name="namespace")
shared_namespace = pytest.fixture(_restricted_namespace, name="shared_namespace", scope="module")
