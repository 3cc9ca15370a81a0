"""What the queue must ask the cluster, since another operator may have left it there."""

from collections import Counter
from collections.abc import AsyncIterator, Sequence
from http import HTTPStatus

from tritune.controller.job_state import is_settled
from tritune.controller.queue.ordering import Holder
from tritune.runtime.kubernetes.api.children import JOB_UID, SERVERS
from tritune.runtime.kubernetes.api.client import Json, KubeClient, Refused, path_of
from tritune.runtime.kubernetes.manifests.gpus import gpus_of_pod


class ClusterUsage:
    def __init__(self, client: KubeClient, namespaces: Sequence[str], gpu_resource: str) -> None:
        self._client, self._namespaces, self._gpu_resource = client, namespaces or (None,), gpu_resource

    async def gpus_in_use(self) -> Counter[Holder]:
        """By every server's pod that has not ended: also one that is terminating, or whose job is gone."""
        query = {"labelSelector": SERVERS, "fieldSelector": "status.phase!=Succeeded,status.phase!=Failed"}
        found: Counter[Holder] = Counter()
        async for pod in self._in_all_namespaces("pods", query):
            holder = pod["metadata"]["namespace"], pod["metadata"]["labels"].get(JOB_UID, "")
            found[holder] += gpus_of_pod(pod, self._gpu_resource)
        return found

    async def unsettled_jobs(self) -> set[str]:
        """Their uids."""
        return {
            job["metadata"]["uid"]
            async for job in self._in_all_namespaces("profilejobs", {})
            if "deletionTimestamp" not in job["metadata"] and not is_settled(job)
        }

    async def _in_all_namespaces(self, plural: str, query: Json) -> AsyncIterator[Json]:
        for namespace in self._namespaces:
            try:
                async for item in self._client.listing(path_of(plural, namespace), query):
                    yield item
            except Refused as refusal:
                # A listed namespace that was deleted took our Role with it, and must not stop the others.
                if not (namespace and refusal.status == HTTPStatus.FORBIDDEN):
                    raise
