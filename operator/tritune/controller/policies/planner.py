"""One look at every policy and Deployment: what to write, and each policy's status. It writes nothing itself."""

import asyncio
import logging
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from datetime import datetime

from pydantic import ValidationError

from tritune.api.job import describe
from tritune.api.policy import ProfilePolicy
from tritune.api.policy_reasons import PolicyReason, Unusable
from tritune.api.policy_status import DeploymentState, PolicyStatus
from tritune.api.status import Phase
from tritune.controller.policies.cache import ClusterCache, PlanCache
from tritune.controller.policies.listings import Listings
from tritune.policy import catalogue, status
from tritune.policy.jobs import JobView, job_name, owner_reference
from tritune.policy.plan import Models, Plan
from tritune.policy.schedule import Schedule, schedule_of
from tritune.runtime.kubernetes.api.client import Json, Refused, Unavailable
from tritune.runtime.kubernetes.api.informer import Key

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class JobWrite:
    """A job to write."""

    policy: ProfilePolicy
    deployment: Key
    source: str
    spec: Json | None
    """None if it only passes to this policy."""
    scheduled: datetime | None


@dataclass
class _Active:
    policy: ProfilePolicy
    schedule: Schedule | None
    states: list[DeploymentState] = field(default_factory=list)


class Planner:
    def __init__(
        self,
        cache: ClusterCache,
        plans: PlanCache,
        listings: Listings,
        refusals: Mapping[tuple[Key, str], str],
        now: datetime,
    ) -> None:
        """`refusals` are the API server's words for the jobs, by Deployment and source, that it would not take."""
        self._cache, self._listings, self._refusals = cache, listings, refusals
        self._plans, self._now = plans, now
        # Copies, since the watches go on while a pass yields.
        self._deployments, self._jobs = dict(cache.deployments.views), dict(cache.jobs.views)
        self._claims = cache.claims_by_namespace()
        self._listed: set[Key] = set()
        self._frozen: dict[str | None, str] = {}
        """The names, by uid, of the policies that are not valid or are being deleted. Their jobs are left alone."""
        self.writes: list[JobWrite] = []
        self.unwanted: list[tuple[Key, JobView]] = []
        self.statuses: list[tuple[Json, PolicyStatus]] = []
        """Those that have changed, each after its policy."""
        self.times: list[datetime] = []
        """When something falls due."""

    async def plan(self, policies: Iterable[Json]) -> None:
        bodies = sorted(policies, key=lambda body: (body["metadata"]["creationTimestamp"], body["metadata"]["name"]))
        actives = [(body, active) for body in bodies if (active := self._activate(body))]
        wanted = set()
        for key, deployment in self._deployments.items():
            selecting = [
                active for _, active in actives if deployment and self._selects(active.policy, key, deployment)
            ]
            if not (deployment and selecting):
                continue
            wanted.add(key)
            job = self._jobs.get((key[0], job_name(key[1])))
            owner = self._frozen.get(job.owner) if job else None
            if owner is None:
                first, *selecting = selecting
                first.states.append(await self._state(first, key, deployment, job))
                owner = first.policy.metadata.name
                await asyncio.sleep(0)
            for active in selecting:
                words = f"The policy {owner} has it. Narrow one of the selectors."
                active.states.append(_unusable(_entry(key), Unusable(PolicyReason.OTHER_POLICY, words)))
        owners = {active.policy.metadata.uid for _, active in actives}
        for key, job in self._jobs.items():
            if job.owner in owners and job.deployment and (key[0], job.deployment) not in wanted and not job.is_leaving:
                self.unwanted.append((key, job))
        self._plans.keep_only(wanted)
        self._listings.keep_only(self._listed)
        for body, active in actives:
            last, generation = active.policy.status, active.policy.metadata.generation
            schedule = active.schedule.state if active.schedule else None
            self._report(body, status.summary(last, generation, active.states, schedule, self._now))

    def _activate(self, body: Json) -> _Active | None:
        metadata = body["metadata"]
        try:
            last = PolicyStatus.model_validate(body.get("status", {}))
        except ValidationError:
            last = PolicyStatus()
        if "deletionTimestamp" not in metadata:
            try:
                policy = ProfilePolicy.model_validate(body | {"status": last})
                return _Active(policy, schedule_of(policy.spec, last.schedule, self._now))
            except ValidationError as error:
                reason, message = PolicyReason.INVALID_POLICY, describe(error)
            except ValueError as error:
                reason, message = PolicyReason.INVALID_SCHEDULE, str(error)
            self._report(body, status.refusal(last, metadata["generation"], reason, message, self._now))
        self._frozen[metadata["uid"]] = metadata["name"]
        return None

    def _report(self, body: Json, new: PolicyStatus) -> None:
        if new.to_json() != body.get("status"):
            self.statuses.append((body, new))

    def _selects(self, policy: ProfilePolicy, key: Key, deployment: Json) -> bool:
        spec, namespace = policy.spec, self._cache.namespaces.views.get(("", key[0]))
        if namespace is None or (spec.selector.is_empty and deployment["pod"] is None):
            return False
        return spec.namespace_selector.selects(namespace) and spec.selector.selects(deployment["labels"])

    async def _state(self, active: _Active, key: Key, deployment: Json, job: JobView | None) -> DeploymentState:
        if job and job.deployment != key[1]:
            words = f"The ProfileJob {job_name(key[1])} is not a policy's. Delete it, or create it under another name."
            return _unusable(_entry(key), Unusable(PolicyReason.NAME_TAKEN, words))
        entry = _entry(key, job)
        if job and job.is_leaving:
            return _outdated(entry, Phase.PENDING)
        if job and job.owner != active.policy.metadata.uid and (key, "") not in self._refusals:
            self.writes.append(JobWrite(active.policy, key, "", None, None))
        try:
            context = await self._cache.context(key, deployment["pod"], self._claims[key[0]])
            plan = self._plans.of(key, deployment, active.policy.spec.template.spec, context)
            entry = entry.model_copy(update={"left_out": tuple(plan.left_out)})
            return self._advance(active, key, plan, job, entry)
        except Unusable as error:
            return _unusable(entry, error)
        except (Refused, Unavailable):
            raise
        except Exception as error:  # one namespace's Deployment must not stop the others'
            logger.exception("The Deployment %s/%s could not be read", *key)
            words = f"The operator fails on it with {type(error).__name__}: see its log."
            return _unusable(entry, Unusable(PolicyReason.JOB_REFUSED, words))

    def _advance(
        self, active: _Active, key: Key, plan: Plan, job: JobView | None, entry: DeploymentState
    ) -> DeploymentState:
        """Raises Unusable."""
        schedule, source = active.schedule, plan.source
        next_time = schedule.after(job.last_active if job else self._now) if schedule else None
        latest = schedule.latest(self._now) if schedule else None
        is_late = bool(next_time and next_time <= self._now)
        if next_time and not is_late:
            self.times.append(next_time)
        # A run that is under way is never cut short by the schedule, or a slow one would never end.
        is_due = bool(job and job.phase.finished and is_late)
        if job and job.source == source and not is_due:
            if job.phase is Phase.SUSPENDED and is_late:
                return _outdated(entry, job.phase, entry.reason, entry.message)
            return entry.model_copy(update={"next_run_time": next_time if job.phase.finished else None})
        models: Models = dict.fromkeys(plan.names, ())
        if not models:
            self._listed.add(key)
            listing = self._listings.of(key, source, plan.for_listing(), owner_reference(active.policy), latest)
            self.times += filter(None, [listing.retry_time])
            if listing.failure:
                fix = "Mend that, or name the models in the annotation tritune.dev/models."
                raise Unusable(
                    PolicyReason.DISCOVERY_FAILED, f"Its repository cannot be listed: {listing.failure}\n{fix}"
                )
            if listing.calls is None:
                why = listing.waits_for.to_json() if listing.waits_for else {}
                return _outdated(entry, status.DISCOVERING, **why)
            models = catalogue.outermost(listing.calls, plan.members_of)
        scheduled = latest if is_due else job and job.scheduled
        spec = plan.spec(models, scheduled or None)
        if words := self._refusals.get((key, source)):
            raise Unusable(PolicyReason.JOB_REFUSED, f"The cluster refused its job: {words}")
        self.writes.append(JobWrite(active.policy, key, source, spec, scheduled or None))
        return _outdated(entry, Phase.PENDING)


def _entry(key: Key, job: JobView | None = None) -> DeploymentState:
    entry = DeploymentState(namespace=key[0], name=key[1], state=str(job.phase if job else Phase.PENDING))
    if job is None:
        return entry
    shown = {"reason": job.reason, "message": job.message, "tuned_at": job.tuned_at, "models": job.models}
    return entry.model_copy(update={"job": job_name(key[1]), **shown})


def _outdated(
    entry: DeploymentState, state: str, reason: str | None = None, message: str | None = None
) -> DeploymentState:
    """Whatever result its job has is no longer for the Deployment as it is."""
    models = tuple(
        model.model_copy(update={"state": str(state), "stale": None if model.stale is None else True})
        for model in entry.models or ()
    )
    return entry.model_copy(
        update={"state": str(state), "reason": reason, "message": message, "models": models or None}
    )


def _unusable(entry: DeploymentState, error: Unusable) -> DeploymentState:
    return _outdated(entry, status.UNUSABLE, str(error.reason), error.message)
