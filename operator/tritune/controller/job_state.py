"""What a job still needs, read without validating it, so that a thousand finished ones cost little."""

import math
from datetime import datetime, timedelta

from tritune.api.status import Phase
from tritune.runtime.kubernetes.api.client import Json

_AT_REST = [phase for phase in Phase if phase.finished or phase is Phase.SUSPENDED]
# A watch tells of a new job sooner.
_LATE = timedelta(seconds=3)


def is_settled(job: Json) -> bool:
    """Whether there is nothing to run. Such a status is only written once the job has no pods."""
    status = job.get("status", {})
    return status.get("observedGeneration") == job["metadata"]["generation"] and status.get("phase") in _AT_REST


def asked_at(job: Json, seen: datetime) -> datetime:
    """When its new run was asked for. Its creation time has whole seconds only, so it serves only if we were away."""
    created = datetime.fromisoformat(job["metadata"]["creationTimestamp"])
    return created if job["metadata"]["generation"] == 1 and seen - created > _LATE else seen


def has_published(job: Json) -> bool:
    return "configMap" in job.get("status", {}).get("best", {})


def trials_expire_at(job: Json) -> float:
    """In seconds since the epoch."""
    seconds, run = job["spec"].get("trialTtlSecondsAfterFinished"), job.get("status", {}).get("run", {})
    if seconds is None or not is_settled(job) or "completionTime" not in run or run.get("trialsDropped"):
        return math.inf
    return datetime.fromisoformat(run["completionTime"]).timestamp() + float(seconds)
