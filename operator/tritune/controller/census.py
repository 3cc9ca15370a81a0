"""What the queue must ask the cluster, since another operator may have left it there."""

from collections import Counter
from collections.abc import Sequence

from tritune.controller.line import Holder
from tritune.controller.standing import is_settled
from tritune.runtime.kubernetes.children import JOB_UID, SERVERS
from tritune.runtime.kubernetes.client import PAGE_SIZE, Client, Json, path_of
from tritune.runtime.kubernetes.gpus import gpus_of_pod


class Census:
    def __init__(self, client: Client, namespaces: Sequence[str], gpu_resource: str) -> None:
        self._client, self._namespaces, self._gpu_resource = client, namespaces or (None,), gpu_resource

    async def gpus_in_use(self) -> Counter[Holder]:
        """By every server's pod that has not ended: also one that is terminating, or whose job is gone."""
        query = {"labelSelector": SERVERS, "fieldSelector": "status.phase!=Succeeded,status.phase!=Failed"}
        found: Counter[Holder] = Counter()
        for namespace in self._namespaces:
            for pod in await self._client.items(path_of("pods", namespace), query):
                holder = pod["metadata"]["namespace"], pod["metadata"]["labels"].get(JOB_UID, "")
                found[holder] += gpus_of_pod(pod, self._gpu_resource)
        return found

    async def unsettled_jobs(self) -> set[str]:
        """Their uids. A page at a time, since all finished jobs at once might not fit in memory."""
        found: set[str] = set()
        for namespace in self._namespaces:
            query: Json = {"limit": PAGE_SIZE}
            while query:
                page = await self._client.send("GET", path_of("profilejobs", namespace), query=query)
                live = (job for job in page["items"] if "deletionTimestamp" not in job["metadata"])
                found.update(job["metadata"]["uid"] for job in live if not is_settled(job))
                token = page["metadata"].get("continue")
                query = query | {"continue": token} if token else {}
        return found
