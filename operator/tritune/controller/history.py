"""Keeping the immutable ConfigMaps of results within bounds. No owner does that, since a workload may name them."""

import json
import logging
from collections import defaultdict
from collections.abc import Collection
from http import HTTPStatus

from tritune.controller.lease import Lease
from tritune.runtime.kubernetes.api.children import HISTORIES, JOB_NAME, PUBLISHED_AT
from tritune.runtime.kubernetes.api.client import METADATA_ONLY, Json, KubeClient, Refused, path_of

KEPT_RESULTS = 10
"""For each job. As many as a Deployment keeps revisions."""
# With the old revisions that `kubectl rollout undo` returns to, and those of Argo Rollouts and Knative.
_WORKLOADS = (
    *("deployments", "replicasets", "statefulsets", "daemonsets", "controllerrevisions"),
    *("cronjobs", "jobs", "pods", "inferenceservices"),
)

logger = logging.getLogger(__name__)


class History:
    def __init__(self, client: KubeClient, lease: Lease) -> None:
        self._client, self._lease = client, lease

    async def prune(self, namespace: str | None) -> None:
        """Deletes those that are old or whose job is gone, unless a workload names them. Raises Unavailable."""
        by_job: dict[tuple[str, str], list[Json]] = defaultdict(list)
        async for body in self._client.listing(
            path_of("configmaps", namespace), {"labelSelector": HISTORIES}, METADATA_ONLY
        ):
            if (marks := body["metadata"].get("annotations", {})).keys() >= {JOB_NAME, PUBLISHED_AT}:
                by_job[body["metadata"]["namespace"], marks[JOB_NAME]].append(body["metadata"])
        # Listed second, so that no job is missed whose ConfigMap was seen.
        listing = self._client.listing(path_of("profilejobs", namespace), {}, METADATA_ONLY)
        jobs = {(body["metadata"]["namespace"], body["metadata"]["name"]) async for body in listing} if by_job else ()
        surplus: dict[str, list[Json]] = defaultdict(list)
        for job, own in by_job.items():
            own.sort(key=lambda metadata: metadata["annotations"][PUBLISHED_AT], reverse=True)
            surplus[job[0]] += own[KEPT_RESULTS * (job in jobs) :]
        for place, own in surplus.items():
            try:
                await self._delete_unnamed(place, own)
            except Refused as refusal:
                logger.warning("The old results in %s are kept: %s", place, refusal)

    async def _delete_unnamed(self, namespace: str, surplus: list[Json]) -> None:
        named = await self._named(namespace, [metadata["name"] for metadata in surplus]) if surplus else set()
        for metadata in (metadata for metadata in surplus if metadata["name"] not in named):
            # Refused if it has just been published again.
            options = {"preconditions": {"resourceVersion": metadata["resourceVersion"]}}
            async with self._lease.held():
                await self._client.send("DELETE", path_of("configmaps", namespace, metadata["name"]), options)

    async def _named(self, namespace: str, names: Collection[str]) -> set[str]:
        """Anywhere in a spec, since a ConfigMap can be used in many ways."""
        found = set()
        for plural in _WORKLOADS:
            try:
                async for body in self._client.listing(path_of(plural, namespace), {}):
                    text = json.dumps(body.get("spec") or body.get("data"))
                    found |= {name for name in names if f'"{name}"' in text}
            except Refused as refusal:
                if refusal.status != HTTPStatus.NOT_FOUND:  # which says that KServe is not installed
                    raise
        return found
