"""A ProfilePolicy's status: counts of every Deployment, and entries for as many as fit."""

from datetime import datetime
from typing import Literal

from tritune.api.part import Part
from tritune.api.status import Condition


class PolicyCondition(Condition):
    """One aspect of the policy's state."""

    type: Literal["Ready", "Reconciling", "Stalled"]
    """As kstatus reads them."""


class ModelState(Part):
    """One model of a job."""

    name: str
    """The model."""
    state: str
    """Its outcome if the job's last run gave one, and else the job's phase."""
    gain: float | None = None
    """How many times better than the baseline its last good result is."""
    stale: bool | None = None
    """Whether that result is from before a change or a scheduled time. Absent if there is no result."""


class DeploymentState(Part):
    """One selected Deployment."""

    namespace: str
    """Its namespace."""
    name: str
    """Its name."""
    state: str
    """Discovering, Unusable, or its job's phase."""
    reason: str | None = None
    """Why: one word from the policy's reasons, or from its job's."""
    message: str | None = None
    """The cause, and what to do."""
    left_out: tuple[str, ...] | None = None
    """What the Deployment has and its job lacks, and why."""
    job: str | None = None
    """Its ProfileJob, in its namespace."""
    tuned_at: datetime | None = None
    """When its result was found."""
    next_run_time: datetime | None = None
    """When the schedule next tunes it."""
    models: tuple[ModelState, ...] | None = None
    """Its models."""


class Counts(Part):
    """Deployments, by state."""

    selected: int = 0
    """All of them."""
    tuned: int = 0
    """Those whose job has succeeded."""
    tuning: int = 0
    """Those that are Discovering, Pending or Running."""
    suspended: int = 0
    """Those whose job is suspended."""
    failed: int = 0
    """Those whose job has failed, or has not met its constraints."""
    unusable: int = 0
    """Those that cannot be given a job."""
    stale: int = 0
    """Those, in any state, with a stale result."""


class ScheduleState(Part):
    """The schedule in force."""

    expression: str
    """Its cron fields and time zone."""
    since: datetime
    """When it was set. Its earlier times do not count as missed."""


class PolicyStatus(Part):
    """The state of each Deployment and model."""

    observed_generation: int = -1
    """The generation that this status speaks of."""
    reason: str | None = None
    """One word from the policy's reasons."""
    message: str | None = None
    """What is happening, or the cause and what to do."""
    conditions: tuple[PolicyCondition, ...] | None = None
    """Ready, Reconciling and Stalled."""
    counts: Counts | None = None
    """The selected Deployments, by state."""
    schedule: ScheduleState | None = None
    """The schedule in force."""
    deployments: tuple[DeploymentState, ...] | None = None
    """The selected Deployments, with those that need attention first."""
    omitted: int | None = None
    """How many more there are than `deployments` has room for."""
