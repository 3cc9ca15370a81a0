"""What the policies see of the cluster. It is watched only while there is a policy."""

import asyncio
import time
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence

from tritune.policy.deployment import config_maps_needed, relevant_fields
from tritune.policy.jobs import view_of
from tritune.policy.mounts import NamespaceContext
from tritune.runtime.kubernetes.api.client import Json, KubeClient, path_of
from tritune.runtime.kubernetes.api.informer import Informer, Key

# A watch of all ConfigMaps would cost far more than reading the few that Deployments name.
CONFIG_MAP_SECONDS = 300


class ClusterCache:
    def __init__(self, client: KubeClient, changed: Callable[[], None]) -> None:
        self._client = client
        self.namespaces = Informer(client, "namespaces", _labels_unless_leaving, changed)
        self.deployments = Informer(client, "deployments", _fields_unless_leaving, changed)
        self.jobs = Informer(client, "profilejobs", view_of, changed)
        self._claims = Informer(client, "persistentvolumeclaims", _access_modes, changed)
        self._informers = (self.namespaces, self.deployments, self.jobs, self._claims)
        self._tasks = [asyncio.create_task(informer.run()) for informer in self._informers]
        self._read: dict[Key, tuple[float, Json, dict[str, Mapping[str, str]]]] = {}

    @property
    def is_complete(self) -> bool:
        return all(informer.is_complete for informer in self._informers)

    def close(self) -> None:
        for task in self._tasks:
            task.cancel()

    def claims_by_namespace(self) -> Mapping[str, Mapping[str, Sequence[str]]]:
        claims: dict[str, dict[str, Sequence[str]]] = defaultdict(dict)
        for (namespace, name), modes in self._claims.views.items():
            claims[namespace][name] = modes
        return claims

    async def context(self, key: Key, pod: Json | None, claims: Mapping[str, Sequence[str]]) -> NamespaceContext:
        names = config_maps_needed(pod) if pod else set()
        if not (pod and names):
            return NamespaceContext(claims, {})
        until, read_for, found = self._read.get(key, (0, {}, {}))
        if time.monotonic() > until or read_for != pod:
            until, found = time.monotonic() + CONFIG_MAP_SECONDS, {}
            self._read = {other: entry for other, entry in self._read.items() if other in self.deployments.views}
        # One that is missing is asked for each time, since it is often applied a moment after its Deployment.
        for name in names - found.keys():
            if body := await self._client.get(path_of("configmaps", key[0], name)):
                found[name] = body.get("data", {})
        self._read[key] = (until, pod, found)
        return NamespaceContext(claims, dict(found))


def _labels_unless_leaving(namespace: Json) -> dict[str, str] | None:
    return None if "deletionTimestamp" in namespace["metadata"] else namespace["metadata"].get("labels", {})


def _fields_unless_leaving(deployment: Json) -> Json | None:
    return None if "deletionTimestamp" in deployment["metadata"] else relevant_fields(deployment)


def _access_modes(claim: Json) -> Sequence[str]:
    """A bound volume may offer more than its claim asked for."""
    modes: Sequence[str] = claim.get("status", {}).get("accessModes") or claim["spec"].get("accessModes", ())
    return modes
