"""Signals for the processes of the test cluster's node, which no API sends.

They come from a pod that shares the node's process ids, so they work on kind too, and reach nothing outside the node.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from benchmarks.cluster.access import TRITON_IMAGE, Json, kubectl

_NAMESPACE, _POD = "kube-system", "node-shell"
_SIGNAL = 'kill -s "$1" $(grep -ls "$2" /proc/[0-9]*/cgroup | cut -d/ -f3)'
# It must wake the API server by itself, since nobody could ask it to.
_PAUSE = """
pid=$(grep -lsx kube-apiserver /proc/[0-9]*/comm | cut -d/ -f3)
setsid sh -c "sleep 1; kill -s STOP $pid; sleep $1; kill -s CONT $pid" </dev/null >/dev/null 2>&1 &
"""


def signal_container(pod: Json, name: str) -> None:
    """Sends KILL, STOP or CONT to the processes of the pod's container."""
    (status,) = pod["status"]["containerStatuses"]
    _shell(_SIGNAL, name, status["containerID"].rpartition("/")[2])


@contextmanager
def frozen(pod: Json) -> Iterator[None]:
    signal_container(pod, "STOP")
    try:
        yield
    finally:
        signal_container(pod, "CONT")


def pause_api_server(seconds: int) -> None:
    """It stops answering a second after this returns."""
    _shell(_PAUSE, str(seconds))


def _shell(script: str, *args: str) -> None:
    container = {"name": "shell", "image": TRITON_IMAGE, "command": ["sleep", "infinity"]}
    spec = {"hostPID": True, "securityContext": {"runAsUser": 0}, "containers": [container]}
    pod = {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": _POD}, "spec": spec}
    kubectl(_NAMESPACE, "apply", "--filename=-", given=pod)
    kubectl(_NAMESPACE, "wait", "--for=condition=Ready", f"pod/{_POD}")
    kubectl(_NAMESPACE, "exec", _POD, "--", "sh", "-c", script, "sh", *args)
