"""Keeping a search's servers on the same kind of GPU, in terms that a node autoscaler can provide."""

from collections.abc import Mapping

from tritune.runtime.kubernetes.api.client import Json
from tritune.runtime.kubernetes.manifests.gpus import PRODUCT

INSTANCE_TYPE = "node.kubernetes.io/instance-type"
# Known before a node exists. On Google's cloud one machine type takes several kinds of GPU.
_MACHINE = (INSTANCE_TYPE, "cloud.google.com/gke-accelerator")
_REQUIRED = "requiredDuringSchedulingIgnoredDuringExecution"


def machine_of(labels: Mapping[str, str]) -> dict[str, str]:
    return {key: labels[key] for key in _MACHINE if key in labels}


def on_the_same_gpu(affinity: Json | None, product: str | None, machine: Mapping[str, str]) -> Json | None:
    """The user's affinity, narrowed to nodes with this GPU and to new ones of the same machine type.

    A node gets its product label only after it has joined, so an autoscaler adds none for a pod that insists on it.
    """
    alike = [_is(key, value) for key, value in machine.items()]
    unlabelled = [{"key": PRODUCT, "operator": "DoesNotExist"}] if product else []
    ours = [*([alike + unlabelled] if alike else []), *([[_is(PRODUCT, product)]] if product else [])]
    if not ours:
        return affinity
    nodes = (affinity or {}).get("nodeAffinity") or {}
    theirs = (nodes.get(_REQUIRED) or {}).get("nodeSelectorTerms") or [{}]
    terms = [
        term | {"matchExpressions": [*(term.get("matchExpressions") or ()), *tests]}
        for tests in ours
        for term in theirs
    ]
    return (affinity or {}) | {"nodeAffinity": nodes | {_REQUIRED: {"nodeSelectorTerms": terms}}}


def _is(key: str, value: str) -> Json:
    return {"key": key, "operator": "In", "values": [value]}
