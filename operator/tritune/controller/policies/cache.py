"""What the policies see of the cluster. It is watched only while there is a policy."""

import asyncio
import time
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence

from tritune.api.policy import TemplateSpec
from tritune.api.policy_reasons import Unusable
from tritune.policy.deployment import config_maps_needed, relevant_fields
from tritune.policy.jobs import job_name, view_of
from tritune.policy.mounts import NamespaceContext
from tritune.policy.plan import Plan, plan_for
from tritune.runtime.kubernetes.api.client import Json, KubeClient, path_of
from tritune.runtime.kubernetes.api.informer import Informer, Key
from tritune.runtime.kubernetes.store import config_map_name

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


class PlanCache:
    """Each Deployment's plan, kept until what it was made from changes, so that a large cluster is cheap."""

    def __init__(self, gpu_resource: str) -> None:
        self._gpu_resource = gpu_resource
        self._known: dict[Key, tuple[object, Plan | Unusable]] = {}

    def of(self, key: Key, deployment: Json, template: TemplateSpec, context: NamespaceContext) -> Plan:
        """Raises Unusable."""
        made_from, plan = self._known.get(key, (None, None))
        if plan is None or made_from != (deployment, template, context):
            result = config_map_name(job_name(key[1]))
            try:
                plan = plan_for(deployment, template, context, result=result, gpu_resource=self._gpu_resource)
            except Unusable as error:
                plan = error
        self._known[key] = ((deployment, template, context), plan)
        if isinstance(plan, Unusable):
            raise plan.with_traceback(None)
        return plan

    def keep_only(self, keys: Collection[Key]) -> None:
        self._known = {key: entry for key, entry in self._known.items() if key in keys}


def _labels_unless_leaving(namespace: Json) -> dict[str, str] | None:
    return None if "deletionTimestamp" in namespace["metadata"] else namespace["metadata"].get("labels", {})


def _fields_unless_leaving(deployment: Json) -> Json | None:
    return None if "deletionTimestamp" in deployment["metadata"] else relevant_fields(deployment)


def _access_modes(claim: Json) -> Sequence[str]:
    """A bound volume may offer more than its claim asked for."""
    modes: Sequence[str] = claim.get("status", {}).get("accessModes") or claim["spec"].get("accessModes", ())
    return modes
