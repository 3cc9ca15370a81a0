"""Bringing one job from whatever state it is in to the one that its spec asks for."""

from pydantic import ValidationError

from tritune.api.job import ProfileJob, describe
from tritune.api.reasons import Reason, shorten
from tritune.api.status import Phase, Status
from tritune.controller.settings import Settings
from tritune.runtime.kubernetes import children
from tritune.runtime.kubernetes.children import Owner
from tritune.runtime.kubernetes.client import Client, Json
from tritune.runtime.kubernetes.runtime import KubernetesRuntime
from tritune.runtime.kubernetes.site import Site
from tritune.runtime.kubernetes.store import KubernetesStore
from tritune.tuning.run import run_job
from tritune.tuning.status import is_finished, published_configs, run_for, with_state

_AT_REST = [phase for phase in Phase if phase.finished or phase is Phase.SUSPENDED]


def is_settled(job: Json) -> bool:
    """Whether there is nothing to do. Such a status is only written once the job has no pods."""
    status = job.get("status", {})
    return status.get("observedGeneration") == job["metadata"]["generation"] and status.get("phase") in _AT_REST


class Reconciler:
    def __init__(self, client: Client, settings: Settings) -> None:
        self._client, self._settings = client, settings

    async def reconcile(self, owner: Owner) -> None:
        """Returns when the job is settled. Raises JobGone."""
        store = KubernetesStore(self._client, owner)
        body = await store.job()
        if is_settled(body):
            return
        # Never adopted: a stray load would halve the throughput that is measured, and still succeed.
        await children.remove(self._client, owner, owner.selector)
        status = _status(body)
        try:
            job = ProfileJob.model_validate(body | {"status": status})
        except ValidationError as error:
            # This spec is no run's, so going back to the last valid one must start a new run too.
            status = status.model_copy(update={"run": status.run and status.run.model_copy(update={"spec_hash": ""})})
            await _declare(store, body, status, Phase.FAILED, Reason.INVALID_SPEC, describe(error))
            return
        run = run_for(job, self._settings.defaults)
        if status.phase and status.phase.finished and is_finished(job, run):
            reason, message = status.reason or "", status.message or ""
            generation = job.metadata.generation
            await store.save_status(
                with_state(status, generation=generation, phase=status.phase, reason=reason, message=message)
            )
        elif job.spec.suspend:
            message = "The run is paused and holds no pod. Set spec.suspend to false to go on."
            await _declare(store, body, status, Phase.SUSPENDED, Reason.SUSPENDED, message)
        else:
            settings = self._settings
            defaults = run.defaults or settings.defaults
            site = Site(owner, job.spec, defaults, settings.operator_image, settings.operator_image_pull_policy)
            runtime = KubernetesRuntime(self._client, site, settings.prometheus.connection())
            await run_job(job, runtime, store, run=run)

    async def report_fault(self, owner: Owner, error: Exception, *, final: bool) -> None:
        """Show in the status what keeps breaking the job's task."""
        store = KubernetesStore(self._client, owner)
        body = await store.job()
        words = f"{type(error).__name__}: {error}"
        if final:
            await children.remove(self._client, owner, owner.selector)
            message = f"The operator keeps failing on this job: see its log. {words}\nEdit the spec to run it again."
        else:
            message = f"The operator is trying again. {words}"
        phase = Phase.FAILED if final else Phase.PENDING
        await _declare(store, body, _status(body), phase, Reason.INTERNAL_ERROR, message)

    async def republish(self, owner: Owner) -> None:
        """Rebuild the job's ConfigMap from its status."""
        store = KubernetesStore(self._client, owner)
        await store.publish(published_configs(_status(await store.job())))


def _status(job: Json) -> Status:
    """One that cannot be read, as after a downgrade, is rebuilt from the trials."""
    try:
        return Status.model_validate(job.get("status", {}))
    except ValidationError:
        return Status()


async def _declare(
    store: KubernetesStore, job: Json, status: Status, phase: Phase, reason: Reason, message: str
) -> None:
    generation, message = job["metadata"]["generation"], shorten(message)
    await store.save_status(with_state(status, generation=generation, phase=phase, reason=reason, message=message))
    await store.announce(reason, message, warning=phase is not Phase.SUSPENDED)
