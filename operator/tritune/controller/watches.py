"""kopf's wiring. Only `on.event`: its other handlers write annotations or finalizers on the user's objects."""

from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import kopf

from tritune.api import GROUP, VERSION
from tritune.controller.janitor import Janitor
from tritune.controller.job_state import is_settled
from tritune.controller.reconciler import Reconciler
from tritune.controller.supervisor import Supervisor
from tritune.runtime.kubernetes.api.children import RESULTS, Owner
from tritune.runtime.kubernetes.api.client import PAGE_SIZE
from tritune.runtime.kubernetes.store import JobGone

CLEAN_UP_SECONDS = 10


async def job_changed(supervisor: Supervisor, janitor: Janitor, *, event: Any, **_: Any) -> None:
    job = event["object"]
    if event["type"] == "DELETED" or "deletionTimestamp" in job["metadata"]:
        janitor.forget(Owner.of(job))
        supervisor.cancel(Owner.of(job))
        return
    janitor.note(job, listed=event["type"] is None)
    if not is_settled(job):
        supervisor.ensure(Owner.of(job), job["metadata"]["generation"])


async def result_changed(reconciler: Reconciler, *, event: Any, **_: Any) -> None:
    metadata = event["object"]["metadata"]
    for reference in metadata.get("ownerReferences", ()) if event["type"] == "DELETED" else ():
        with suppress(JobGone):
            await reconciler.republish(Owner(metadata["namespace"], reference["name"], reference["uid"]))


async def watch(namespaces: Sequence[str], supervisor: Supervisor, reconciler: Reconciler, janitor: Janitor) -> None:
    """Returns on SIGTERM or SIGINT, once the jobs' tasks have stopped."""
    registry = kopf.OperatorRegistry()
    kopf.on.login(registry=registry)(kopf.login_with_service_account)
    kopf.on.event(GROUP, VERSION, "profilejobs", registry=registry)(partial(job_changed, supervisor, janitor))
    kopf.on.event("v1", "configmaps", registry=registry)(partial(result_changed, reconciler))

    @kopf.on.cleanup(registry=registry)
    async def stop(**_: Any) -> None:
        await supervisor.stop(CLEAN_UP_SECONDS)

    settings = kopf.OperatorSettings()
    settings.posting.enabled = False
    settings.scanning.disabled = True  # it would need the right to watch CRDs and namespaces
    settings.watching.server_timeout = 300
    settings.watching.client_timeout = 310
    settings.watching.connect_timeout = 30
    settings.watching.label_selectors["v1", "configmaps"] = RESULTS
    settings.watching.chunk_size = PAGE_SIZE
    await kopf.operator(
        registry=registry, settings=settings, standalone=True, clusterwide=not namespaces, namespaces=namespaces
    )
