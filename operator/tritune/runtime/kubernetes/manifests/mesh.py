"""Service meshes: asking the known ones to stay out, and living with a proxy that is injected all the same."""

from collections.abc import Collection

from tritune.api.reasons import Reason
from tritune.api.results import Note
from tritune.runtime.kubernetes.api.client import Json

LABELS = {
    "sidecar.istio.io/inject": "false",
    "istio.io/dataplane-mode": "none",
    "kuma.io/sidecar-injection": "disabled",
}
ANNOTATIONS = {
    "sidecar.istio.io/inject": "false",
    "linkerd.io/inject": "disabled",
    "consul.hashicorp.com/connect-inject": "false",
    "appmesh.k8s.aws/sidecarInjectorWebhook": "disabled",
}
PROXY_SECONDS = 60

# A proxy accepts a connection before it can pass it on, so only an answer counts. The kubelet leaves these $ alone.
_ASK = (
    'exec 3<>"/dev/tcp/$1/$2" && printf "GET /v2/health/live HTTP/1.1\\r\\nHost: %s\\r\\n\\r\\n" "$3" >&3'
    ' && read -r -t 2 _ status _ <&3 && [ "$status" = 200 ]'
)
_UNTIL = f'until ({_ASK}) || [ "$SECONDS" -ge {PROXY_SECONDS} ]; do sleep 0.2; done'
_WAIT = f"""\
if command -v bash >/dev/null; then bash -c '{_UNTIL}' bash "$1" "$2" "$3" 2>/dev/null; else sleep 5; fi
shift 3
exec "$@"
"""


def once_reachable(server: str, command: list[str]) -> list[str]:
    """A container's command, held back until Triton's HTTP port at host:port answers it."""
    host, _, port = server.rpartition(":")
    return ["sh", "-c", _WAIT, "sh", host.strip("[]"), port, server, *command]


def sidecars(pod: Json, ours: Collection[str]) -> list[str]:
    """The injected containers that run beside our own."""
    native = (each for each in pod["spec"].get("initContainers", ()) if each.get("restartPolicy") == "Always")
    return [each["name"] for each in (*native, *pod["spec"]["containers"]) if each["name"] not in ours]


def sidecar_warnings(pod: Json, ours: Collection[str]) -> list[Note]:
    if not (names := sidecars(pod, ours)):
        return []
    message = (
        f"The cluster added {', '.join(names)} to the server's pod. If that is a proxy, its time is in the figures. "
        "To measure without it, turn its injection off in the labels or annotations of spec.server and spec.load."
    )
    return [Note(reason=Reason.SIDECAR, message=message)]
