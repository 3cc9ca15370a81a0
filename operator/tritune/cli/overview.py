"""`tritune get -A`: every model on the cluster, and every Deployment that a policy cannot tune."""

import asyncio
from collections.abc import Iterator, Sequence
from datetime import datetime

from pydantic import ValidationError

from tritune.api.job import describe
from tritune.api.part import Part
from tritune.api.policy_reasons import PolicyReason
from tritune.api.policy_status import DeploymentState, PolicyStatus
from tritune.cli import cluster, output
from tritune.cli.address import OnCluster
from tritune.cli.exits import Stop
from tritune.policy.jobs import POLICY, view_of
from tritune.policy.status import UNUSABLE
from tritune.report.formatting import printable
from tritune.runtime.kubernetes.api.client import Json


class Row(Part):
    namespace: str
    deployment: str | None = None
    policy: str | None = None
    job: str | None = None
    model: str | None = None
    state: str
    gain: float | None = None
    stale: bool | None = None
    tuned_at: datetime | None = None
    reason: str | None = None
    message: str | None = None


def overview(address: OnCluster, form: str) -> None:
    jobs, policies = asyncio.run(cluster.jobs_and_policies(address))
    if policies is None:
        output.say("You may not list ProfilePolicies, so this shows only what the jobs say.", warning=True)
    rows = rows_of(jobs, policies or ())
    if form != "text":
        output.emit(output.serialised({"models": [row.to_json() for row in rows]}, form))
    elif not rows:
        output.say("There is no ProfileJob, and no policy selects a Deployment.")
    else:
        output.emit(_table(rows))
        for line in dict.fromkeys(
            f"{row.namespace}/{row.deployment}: {row.message}" for row in rows if row.state == UNUSABLE
        ):
            output.say(line, warning=True)


def rows_of(jobs: Sequence[Json], policies: Sequence[Json]) -> list[Row]:
    """A policy knows of changes that have not reached its job, so its word comes first."""
    rows = [row for policy in policies for row in _of_policy(policy)]
    told = {(row.namespace, row.job) for row in rows}
    for job in jobs:
        namespace, name = job["metadata"]["namespace"], job["metadata"]["name"]
        if (namespace, name) not in told:
            view, policy = view_of(job), job["metadata"].get("annotations", {}).get(POLICY)
            about = {"reason": view.reason, "message": view.message, "tuned_at": view.tuned_at, "models": view.models}
            entry = DeploymentState(namespace=namespace, name=view.deployment or "", state=view.phase, job=name)
            rows += _of_entry(entry.model_copy(update=about), policy if view.owner else None)
    return sorted(rows, key=lambda row: (row.namespace, row.job or row.deployment or "", row.model or ""))


def _of_policy(policy: Json) -> Iterator[Row]:
    name = policy["metadata"]["name"]
    try:
        status = PolicyStatus.model_validate(policy.get("status", {}))
    except ValidationError as error:
        raise Stop(
            f"The status of the policy {name} cannot be read. Upgrade this command.\n{describe(error)}"
        ) from error
    if status.counts is None:
        words = status.message or "No operator has read it. One that has watchNamespaces runs no policy."
        output.say(f"The policy {name} is not in force. {words}", warning=True)
    if status.omitted:
        output.say(f"The policy {name} has no room for {status.omitted} Deployments. Their jobs speak for them.", True)
    for entry in status.deployments or ():
        if entry.reason != PolicyReason.OTHER_POLICY:
            yield from _of_entry(entry, name)


def _of_entry(entry: DeploymentState, policy: str | None) -> list[Row]:
    shared = entry.model_dump(include=set(Row.model_fields), by_alias=False)
    row = Row(deployment=entry.name or None, policy=policy, **shared)
    changes = ({"model": m.name, "state": m.state, "gain": m.gain, "stale": m.stale} for m in entry.models or ())
    return [row.model_copy(update=change) for change in changes] or [row]


def _table(rows: Sequence[Row]) -> str:
    lines = [
        ("NAMESPACE", "DEPLOYMENT", "JOB", "MODEL", "STATE", "GAIN", "STALE", "TUNED", "REASON"),
        *map(_cells, rows),
    ]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "".join("   ".join(map(str.ljust, line, widths)).rstrip() + "\n" for line in lines)


def _cells(row: Row) -> tuple[str, ...]:
    gain = None if row.gain is None else f"{row.gain:.2f}x"
    stale = None if row.stale is None else "yes" if row.stale else "no"
    tuned = row.tuned_at.strftime("%Y-%m-%d") if row.tuned_at else None
    reason = None if row.reason == row.state else row.reason
    cells = (row.namespace, row.deployment, row.job, row.model, row.state, gain, stale, tuned, reason)
    return tuple(printable(cell or "-") for cell in cells)
