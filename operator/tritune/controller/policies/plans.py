"""Each Deployment's plan, kept until what it was made from changes, so that a pass over a large cluster is cheap."""

from collections.abc import Collection

from tritune.api.policy import TemplateSpec
from tritune.api.policy_reasons import Unusable
from tritune.policy.jobs import job_name
from tritune.policy.mounts import NamespaceContext
from tritune.policy.plan import Plan, plan_for
from tritune.runtime.kubernetes.api.client import Json
from tritune.runtime.kubernetes.api.informer import Key
from tritune.runtime.kubernetes.store import config_map_name


class PlanCache:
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
