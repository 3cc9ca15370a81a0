"""A job's records as resources: trials, status, the ConfigMap and events."""

import logging
import re
from collections.abc import Mapping, Sequence
from datetime import UTC, datetime
from http import HTTPStatus

from tritune.api.job import child_name, digest
from tritune.api.reasons import Failure, Reason
from tritune.api.status import Status
from tritune.api.trial import ProfileTrial
from tritune.runtime.kubernetes.children import Owner
from tritune.runtime.kubernetes.client import Client, Json, Refused, Unavailable

MAX_NAME_LENGTH = 253
MAX_EVENT_LENGTH = 1024
RESULT = "result"

logger = logging.getLogger(__name__)


class JobGone(Exception):
    """The job was deleted, whether or not another has taken its name."""


def config_map_name(job: str) -> str:
    return name if len(name := f"{job}-best") <= MAX_NAME_LENGTH else child_name(job, "best")


def config_key(model: str) -> str:
    legal = re.sub(r"[^-._a-zA-Z0-9]", "_", model)
    return f"{model}.pbtxt" if legal == model else f"{legal}-{digest(model)[:6]}.pbtxt"


class KubernetesStore:
    def __init__(self, client: Client, owner: Owner) -> None:
        self._client, self._owner = client, owner

    async def job(self) -> Json:
        job = await self._client.get(self._owner.path("profilejobs", self._owner.name))
        if job is None or job["metadata"]["uid"] != self._owner.uid or "deletionTimestamp" in job["metadata"]:
            raise JobGone
        return job

    async def trials(self) -> Sequence[ProfileTrial]:
        found = await self._client.items(self._owner.path("profiletrials"), {"labelSelector": self._owner.selector})
        return [ProfileTrial.model_validate(trial) for trial in found]

    async def save_trial(self, trial: ProfileTrial) -> None:
        name = trial.metadata.name
        # Server-side apply creates or replaces, and drops the fields that are no longer sent.
        await self._client.send(
            "PATCH",
            self._owner.path("profiletrials", name),
            trial.to_json() | {"metadata": self._owner.metadata(name, "trial", trial.metadata.labels)},
            query={"fieldManager": "tritune", "force": "true"},
            content_type="application/apply-patch+yaml",
        )

    async def save_status(self, status: Status) -> None:
        # Not a merge patch, under which old keys would survive.
        patch = [
            {"op": "test", "path": "/metadata/uid", "value": self._owner.uid},
            {"op": "add", "path": "/status", "value": status.to_json()},
        ]
        path = self._owner.path("profilejobs", self._owner.name, "status")
        try:
            await self._client.send("PATCH", path, patch, content_type="application/json-patch+json")
        except Refused:
            await self.job()
            raise

    async def publish(self, configs: Mapping[str, str]) -> str | None:
        if not configs:
            return None
        name = config_map_name(self._owner.name)
        try:
            await self._write_config_map(name, {config_key(model): text for model, text in configs.items()})
        except Refused as refusal:
            message = f"The ConfigMap {name} was refused: {refusal}. The configs are in status.best."
            raise Failure(Reason.CONFIG_MAP_CONFLICT, message) from refusal
        return name

    async def announce(self, reason: Reason, message: str, *, warning: bool = False) -> None:
        logger.log(logging.WARNING if warning else logging.INFO, "%s: %s", reason, message)
        now = datetime.now(UTC)
        event = {
            "apiVersion": "v1",
            "kind": "Event",
            # As client-go names them, so that those of one second are listed in order.
            "metadata": {"name": child_name(self._owner.name, f"{int(now.timestamp() * 1e9):x}")},
            "involvedObject": self._owner.reference | {"namespace": self._owner.namespace},
            "type": "Warning" if warning else "Normal",
            "reason": str(reason),
            "message": message[:MAX_EVENT_LENGTH],
            "source": {"component": "tritune"},
            "count": 1,
            **dict.fromkeys(("firstTimestamp", "lastTimestamp"), now.isoformat(timespec="seconds")),
        }
        try:
            await self._client.send("POST", self._owner.path("events"), event, retry=False)
        except (Refused, Unavailable) as error:
            logger.warning("An event was not recorded: %s", error)

    async def _write_config_map(self, name: str, data: Json) -> None:
        path = self._owner.path("configmaps", name)
        body = {"apiVersion": "v1", "kind": "ConfigMap", "metadata": self._owner.metadata(name, RESULT), "data": data}
        while not await self._client.create(self._owner.path("configmaps"), body):
            if not (existing := await self._client.get(path)):
                continue
            self._require_ours(existing)
            labels = existing["metadata"].get("labels", {})
            metadata = existing["metadata"] | self._owner.metadata(name, RESULT, labels)
            try:
                await self._client.send("PUT", path, body | {"metadata": metadata})
                break
            except Refused as refusal:
                if refusal.status not in (HTTPStatus.CONFLICT, HTTPStatus.NOT_FOUND):
                    raise

    def _require_ours(self, config_map: Json) -> None:
        """One that a deleted job of the same name left behind is ours too."""
        owners = config_map["metadata"].get("ownerReferences", ())
        if not any((owner["kind"], owner["name"]) == ("ProfileJob", self._owner.name) for owner in owners):
            raise Failure(
                Reason.CONFIG_MAP_CONFLICT,
                f"The ConfigMap {config_map['metadata']['name']} is not this job's, so it was left as it is. "
                "Delete it and edit the job, or give the job another name.",
            )
