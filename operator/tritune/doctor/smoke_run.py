"""Running the test job, and leaving nothing of it."""

import asyncio
import time
from collections.abc import Callable

from tritune.doctor import smoke_job
from tritune.doctor.smoke_outcome import Outcome, is_over
from tritune.runtime.kubernetes.api.children import Owner
from tritune.runtime.kubernetes.api.client import Json, KubeClient, Refused, Unavailable, path_of

CLEAN_UP_SECONDS = 30
_POLL_SECONDS = 1


async def run(
    client: KubeClient, namespace: str, job: Json, *, on_gpu: bool, timeout: float, say: Callable[[str], None]
) -> Outcome:
    """Raises Refused. Cancel it only once, and it cleans up first."""
    name = job["metadata"]["name"]
    creation = asyncio.ensure_future(client.create(path_of("profilejobs", namespace), job))
    try:
        # A request that was cut off might still make the job, after its deletion.
        made = await asyncio.shield(creation) or await client.send("GET", path_of("profilejobs", namespace, name))
        owner = Owner.of(made)
        await client.create(owner.path("configmaps"), smoke_job.repository(name, owner.reference, on_gpu=on_gpu))
        return await _follow(client, owner, timeout, say)
    finally:
        try:
            async with asyncio.timeout(CLEAN_UP_SECONDS):
                await asyncio.wait([creation])
                # It owns all else, which the garbage collector then takes.
                await client.delete(path_of("profilejobs", namespace, name))
        except (Refused, Unavailable, TimeoutError):
            say(f"The test job may be left. Run `kubectl -n {namespace} delete profilejob {name}`.")


async def _follow(client: KubeClient, owner: Owner, timeout: float, say: Callable[[str], None]) -> Outcome:
    began = changed = time.monotonic()
    reason = None
    while True:
        status = (await client.send("GET", owner.path("profilejobs", owner.name))).get("status", {})
        now = time.monotonic()
        if reason != status.get("reason"):
            reason, changed = status.get("reason"), now
            say(f"{owner.name}: {reason}: {status.get('message', '')}".partition("\n")[0])
        if is_over(status, now - changed) or now - began > timeout:
            trials = await client.items(owner.path("profiletrials"), {"labelSelector": owner.selector})
            return Outcome(status, trials, now - began)
        await asyncio.sleep(_POLL_SECONDS)
