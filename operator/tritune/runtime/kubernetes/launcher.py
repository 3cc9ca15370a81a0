"""Getting a pod from a manifest to a running container, and saying what it waits for meanwhile."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from contextlib import aclosing
from http import HTTPStatus

from tritune.api.reasons import Failure, Reason
from tritune.api.results import Note
from tritune.runtime.kubernetes import pod_state
from tritune.runtime.kubernetes.api.children import Owner
from tritune.runtime.kubernetes.api.client import Json, KubeClient, Refused, Unavailable
from tritune.runtime.kubernetes.manifests import config_files
from tritune.runtime.kubernetes.manifests.pod import COPY_CONTAINER
from tritune.runtime.kubernetes.pod_state import Role
from tritune.tuning.blame import Interrupted

# A healthy pod starts sooner, and so costs no look at its events.
SLOW_SECONDS = 4
BAD_INPUT_EXIT_CODE = 2

Stuck = Callable[[Note, float], None]
"""Hears again and again what keeps a pod from starting, and for how many seconds. It may raise Interrupted."""


class LogGone(Interrupted):
    """The pod is gone, its container never ran, or its node no longer has the log."""


class Launcher:
    def __init__(
        self,
        client: KubeClient,
        owner: Owner,
        role: Role,
        waiting: Callable[[Note | None], Awaitable[None]],
        stuck: Stuck | None,
    ) -> None:
        self._client, self._owner, self._role, self._waiting = client, owner, role, waiting
        self._stuck = stuck
        self._stuck_since: float | None = None
        self._told: Note | None = None

    async def create(self, plural: str, body: Json, *, dry_run: bool = False) -> Json:
        """Waits for a quota. Raises Failure if the cluster will never take it."""
        path, pause = self._owner.path(plural), 0.25
        # Strict, or a misspelt field of an affinity would be dropped in silence.
        query = {"fieldValidation": "Strict"} | ({"dryRun": "All"} if dry_run else {})
        while True:
            try:
                return await self._client.send("POST", path, body, query=query)
            except Refused as refusal:
                if refusal.status != HTTPStatus.CONFLICT:
                    await self.tell(pod_state.obstacle_in_refusal(refusal.message, self._role))
                # Either our own earlier try, whose answer was lost, or a race over the quota's counter.
                elif made := await self._client.get(f"{path}/{body['metadata']['name']}"):
                    return made
            await asyncio.sleep(pause)
            pause = min(2 * pause, 10)

    async def started(
        self, selector: str, *, exists: bool, when_slow: Callable[[bool], Awaitable[None]] | None
    ) -> Json:
        """The pod, once its container has started. `when_slow` is told at times whether there is a pod yet."""
        began = time.monotonic()
        async with aclosing(self._client.states(self._owner.path("pods"), {"labelSelector": selector})) as states:
            while True:
                pods = await anext(states)
                slow = time.monotonic() - began > SLOW_SECONDS
                if exists := exists or bool(pods):
                    pod = pod_state.require_present(pods[0] if pods else None, self._role)
                    await self._require_prepared(pod)
                    if pod_state.has_started(pod):
                        self._stuck_since = None
                        await self.tell(None)
                        return pod
                    note = pod_state.obstacle(pod, self._role)
                    if note is None and slow:
                        note = pod_state.gate(pod, self._role)
                        note = note or pod_state.obstacle_in_events(await self._events(pod), self._role)
                    await self.tell(note)
                if slow and when_slow:
                    await when_slow(exists)

    async def tell(self, note: Note | None) -> None:
        if note != self._told:
            self._told = note
            await self._waiting(note)
        # A long pull and another queue's turn both come to an end by themselves.
        if note and self._stuck and note.reason not in (Reason.POD_STARTING, Reason.QUEUED):
            self._stuck_since = self._stuck_since or time.monotonic()
            self._stuck(note, time.monotonic() - self._stuck_since)

    async def log(self, pod: Json, container: str, **limits: int) -> str:
        """Raises Failure if it cannot be read: Interrupted where that may pass."""
        path = self._owner.path("pods", pod["metadata"]["name"], "log")
        try:
            return await self._client.text(path, {"container": container, **limits})
        except (Refused, Unavailable) as error:
            message = f"The log of {pod['metadata']['name']} ({container}) could not be read: {str(error).rstrip('.')}."
            if isinstance(error, Unavailable):
                raise Interrupted(message) from error
            if error.status == HTTPStatus.FORBIDDEN:
                raise Failure(Reason.INTERNAL_ERROR, f"{message} Let the operator get pods/log.") from error
            raise LogGone(message) from error

    async def config_files(self, pod: Json) -> dict[str, str]:
        """What the pod's init container printed, whole."""
        for pause in (0.5, 2, 0):
            log = await self.log(pod, config_files.CONTAINER, limitBytes=config_files.MAX_LOG_BYTES)
            if (files := config_files.read_printed(log)) is not None:
                return files
            if len(log.encode()) >= config_files.MAX_LOG_BYTES:
                size = f"The models' config.pbtxt files hold over {config_files.MAX_LOG_BYTES // 2**20} MiB"
                raise Failure(Reason.INVALID_SPEC, f"{size}. Shorten them, or tune fewer models in one job.")
            await asyncio.sleep(pause)
        raise Interrupted(f"The node gave only a part of the config files that {pod['metadata']['name']} printed.")

    async def _events(self, pod: Json) -> list[Json]:
        query = {"fieldSelector": f"involvedObject.uid={pod['metadata']['uid']}"}
        return await self._client.items(self._owner.path("events"), query)

    async def _require_prepared(self, pod: Json) -> None:
        if not (failed := pod_state.failed_init(pod)):
            return
        name, state = failed
        try:
            words = (await self.log(pod, name, tailLines=200)).strip() or state.get("message") or state.get("reason")
        except LogGone as gone:
            words = state.get("message") or f"{state.get('reason')}. {gone.message}"
        if name == COPY_CONTAINER:
            field = f"{self._role.files}.image"
            fix = f"Check {field}.path. The image needs `cp`, and user 1000 must be able to read the folder."
            raise Failure(Reason.STORAGE_ACCESS, f"The files of {field} could not be copied: {words}\n{fix}")
        if name == config_files.CONTAINER:
            fix = "spec.server.image needs `sh`, and must be able to read each config.pbtxt."
            raise Failure(Reason.SERVER_CRASHED, f"The server's pod failed: {words}\n{fix}")
        if state["exitCode"] == BAD_INPUT_EXIT_CODE:
            raise Failure(Reason.INVALID_INPUT, str(words))
        fix = "\nRaise the memory limit in spec.load.resources." if state.get("reason") == "OOMKilled" else ""
        raise Failure(Reason.LOAD_GENERATOR_FAILED, f"The init container {name} failed: {words}{fix}")
