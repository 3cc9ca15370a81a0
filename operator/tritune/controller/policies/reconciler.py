"""The one task that writes for all policies, so that two which select a Deployment cannot fight over it."""

import asyncio
import logging
import time
from contextlib import suppress
from datetime import timedelta
from http import HTTPStatus

from tritune.api import API_VERSION
from tritune.api.policy import ProfilePolicy
from tritune.api.policy_status import PolicyStatus
from tritune.controller.lease import Lease
from tritune.controller.policies.listings import Listings
from tritune.controller.policies.planner import Order, Survey
from tritune.controller.policies.plans import Plans
from tritune.controller.policies.world import World
from tritune.controller.settings import Settings
from tritune.policy import jobs
from tritune.runtime.kubernetes.api.client import Client, Json, Refused, Unavailable, path_of
from tritune.runtime.kubernetes.api.informer import Key, Mirror
from tritune.tuning.records.status import now

# Changes that come together, as from one `kubectl apply`, are taken together.
GATHER_SECONDS = 0.5
# However busy the cluster, surveys take no more than this share of the time in which jobs are run too.
BUSY_SHARE = 0.2
QUIET_SECONDS = 60
FAULT_SECONDS = 5
REFUSAL_SECONDS = 600
_RACES = (HTTPStatus.CONFLICT, HTTPStatus.NOT_FOUND)

logger = logging.getLogger(__name__)


class Keeper:
    def __init__(self, client: Client, settings: Settings, lease: Lease) -> None:
        self._client, self._lease = client, lease
        self._changed = asyncio.Event()
        self._policies = Mirror(client, "profilepolicies", _whole, self._changed.set)
        self._listings = Listings(client, settings, lease, self._changed.set)
        self._plans = Plans(settings.defaults.gpu_resource)
        self._world: World | None = None
        self._refusals: dict[tuple[Key, str], tuple[float, str]] = {}
        self._pause = GATHER_SECONDS

    async def run(self) -> None:
        watching = asyncio.create_task(self._policies.run())
        try:
            while True:
                self._changed.clear()
                try:
                    seconds = await self._round()
                except Exception:
                    logger.exception("The policies' round failed")
                    await asyncio.sleep(FAULT_SECONDS)
                    continue
                with suppress(TimeoutError):
                    await asyncio.wait_for(self._changed.wait(), seconds)
                await asyncio.sleep(self._pause)
        finally:
            watching.cancel()
            self._stop_watching()
            await self._listings.close()

    def _stop_watching(self) -> None:
        if self._world:
            self._world.close()
        self._world = None
        self._plans.keep_only(())
        self._listings.keep_only(())

    async def _round(self) -> float:
        """Returns how long the next can wait if nothing changes."""
        if not self._policies.views:
            self._stop_watching()
            return QUIET_SECONDS
        world = self._world = self._world or World(self._client, self._changed.set)
        survey = await self._survey(world)
        if survey and (survey.orders or survey.unwanted or survey.statuses):
            asked = time.monotonic()
            async with self._lease.held():
                # Another operator may have held it for hours.
                survey = await self._survey(world) if time.monotonic() - asked > 1 else survey
                if survey:
                    await self._write(world, survey)
        waits = (moment.timestamp() - time.time() for moment in (survey.times if survey else ()))
        return max(0, min([QUIET_SECONDS, *waits]))

    async def _survey(self, world: World) -> Survey | None:
        if not (world.is_complete and self._policies.is_complete):
            return None
        self._refusals = {key: entry for key, entry in self._refusals.items() if entry[0] > time.monotonic()}
        refusals = {key: words for key, (_, words) in self._refusals.items()}
        began = time.thread_time()
        survey = Survey(world, self._plans, self._listings, refusals, now())
        await survey.take(self._policies.views.values())
        self._pause = max(GATHER_SECONDS, (time.thread_time() - began) * (1 / BUSY_SHARE - 1))
        return survey

    async def _write(self, world: World, survey: Survey) -> None:
        for order in survey.orders:
            try:
                await self._write_job(world, order)
            except Refused as refusal:
                if refusal.status not in _RACES:
                    self._refusals[order.deployment, order.source] = (time.monotonic() + REFUSAL_SECONDS, str(refusal))
                self._changed.set()
            except Unavailable as error:  # one namespace's broken webhook must hold up no other
                logger.warning("The job for %s/%s is put off: %s", *order.deployment, error)
                survey.times.append(now() + timedelta(seconds=FAULT_SECONDS))
        for (namespace, name), job in survey.unwanted:
            logger.info("Deleting the job %s/%s, whose Deployment is gone or no longer selected", namespace, name)
            options = {"preconditions": {"uid": job.uid}, "propagationPolicy": "Background"}
            try:
                await self._client.send("DELETE", path_of("profilejobs", namespace, name), options)
            except Refused as refusal:
                if refusal.status not in _RACES:
                    logger.warning("The job %s/%s could not be deleted: %s", namespace, name, refusal)
        for body, status in survey.statuses:
            await self._write_status(body, status)

    async def _write_job(self, world: World, order: Order) -> None:
        (namespace, deployment), name = order.deployment, jobs.job_name(order.deployment[1])
        if not await self._stands(order.policy):
            return
        stored = await self._client.get(path_of("profilejobs", namespace, name))
        if stored is None and order.spec is None:
            return
        if stored and jobs.view_of(stored).deployment != deployment:
            return  # someone has just taken the name
        job = jobs.claimed(stored or {"metadata": {"name": name}}, order.policy, deployment)
        if order.spec is not None:
            job = jobs.with_spec(job, order.spec, order.source, order.scheduled)
        method, rest = ("PUT", [name]) if stored else ("POST", [])
        world.jobs.wrote(await self._client.send(method, path_of("profilejobs", namespace, *rest), job, retry=False))
        logger.info("The policy %s wrote the job %s/%s", order.policy.metadata.name, namespace, name)

    async def _stands(self, policy: ProfilePolicy) -> bool:
        """Asked afresh: a job that was claimed back from `kubectl delete --cascade=orphan` would be deleted."""
        metadata = (await self._client.get(path_of("profilepolicies", None, policy.metadata.name)) or {}).get(
            "metadata", {}
        )
        same = (metadata.get("uid"), metadata.get("generation")) == (policy.metadata.uid, policy.metadata.generation)
        return same and "deletionTimestamp" not in metadata

    async def _write_status(self, body: Json, status: PolicyStatus) -> None:
        path = path_of("profilepolicies", None, body["metadata"]["name"], "status")
        try:
            self._policies.wrote(await self._client.send("PUT", path, body | {"status": status.to_json()}))
        except Refused as refusal:
            if refusal.status not in _RACES:  # else the watch brings the newer one
                logger.warning("The status of the policy %s was refused: %s", body["metadata"]["name"], refusal)


def _whole(policy: Json) -> Json:
    return {"apiVersion": API_VERSION, "kind": "ProfilePolicy", "spec": {}} | policy
