"""Running perf_analyzer against one server, a Job at a time, or in the server's sidecar if it needs shared memory."""

import asyncio
import re
import time
from collections.abc import Awaitable, Callable, Sequence
from contextlib import aclosing, suppress
from functools import partial

from tritune.api.job import digest
from tritune.api.reasons import Failure, Reason
from tritune.api.results import Note
from tritune.loadgen.generator import INPUT_FILE, KILLED, LoadCall, LoadOutput
from tritune.runtime.kubernetes import pod_state
from tritune.runtime.kubernetes.api import children
from tritune.runtime.kubernetes.api.client import Json, KubeClient, Refused, Unavailable
from tritune.runtime.kubernetes.generator_sidecar import Sidecar
from tritune.runtime.kubernetes.launcher import Launcher
from tritune.runtime.kubernetes.manifests.generator_inputs import StagedInputs, config_map_data
from tritune.runtime.kubernetes.manifests.generator_job import CONTAINER, load_job, pod_of
from tritune.runtime.kubernetes.manifests.generator_script import Transcript
from tritune.runtime.kubernetes.manifests.site import Site
from tritune.runtime.kubernetes.pod_state import LOAD_ROLE
from tritune.triton.inputs.plan import InputPlan
from tritune.tuning.blame import Interrupted
from tritune.tuning.measurement.contention import Periods, throttled
from tritune.tuning.runtime import Ending

# Past its deadline by this much, a pod that has said nothing is on a lost node.
SILENCE_SECONDS = 60
NOT_RUNNABLE = (126, 127)
_EVICTED_FOR_MEMORY = re.compile(r"low on resource: \[?memory")


class _NoRoom(Exception):
    """The requests that tritune chose keep the pod from its node."""


class Loads:
    def __init__(
        self,
        client: KubeClient,
        site: Site,
        launcher: Launcher,
        server: Json,
        server_ending: Callable[[], Awaitable[Ending | None]],
        key: str = "",
    ) -> None:
        self._client, self._site, self._launcher = client, site, launcher
        self._server, self._server_ending = server, server_ending
        self._staged: dict[str, StagedInputs] = {}
        self._sidecar = Sidecar(client, site, launcher, server, key)
        self._admitted: list[Json] = []
        self._has_room = True
        self.throttling: Sequence[Note] = ()
        """Of the last load."""

    async def run(self, calls: Sequence[LoadCall], deadline: float) -> list[LoadOutput]:
        if any(call.shared_memory for call in calls):
            outputs, self.throttling = await self._sidecar.run(calls, deadline)
            return outputs
        try:
            return await self._run_job(calls, deadline)
        except _NoRoom:
            # The pod is tied to a node that this very server may have filled, so to wait would be to wait for ever.
            self._has_room = False
            return await self._run_job(calls, deadline)

    async def _run_job(self, calls: Sequence[LoadCall], deadline: float) -> list[LoadOutput]:
        owner = self._site.owner
        name = owner.new_name("load")
        selector = f"{children.LOAD}={name}"
        inputs = [await self._stage(call.inputs) for call in calls]
        job_with = partial(load_job, name, self._site, self._server, calls, inputs, deadline)
        sized, lean = job_with(), job_with(with_needs=False)
        job = await self._admissible([sized, lean] if self._has_room else [lean, sized])
        smaller = lean if self._has_room and job != lean else None
        try:
            await self._launcher.create("jobs", job)
            look = partial(self._look_into, job, smaller)
            pod = await self._launcher.started(selector, exists=False, when_slow=look)
            transcript = await self._follow(pod, deadline)
            if not transcript.finished:
                await children.remove(self._client, owner, selector)
                return [transcript.killed(number) for number in range(len(calls))]
            outputs = self._outputs(transcript, len(calls))
        except BaseException:
            await children.remove(self._client, owner, selector)
            raise
        fix = "Raise the CPU limit in spec.load.resources."
        self.throttling = list(
            throttled(f"perf_analyzer's pod {pod['metadata']['name']}", Periods.parse(transcript.cpu_stat), fix=fix)
        )
        if any(output.exit_code in (None, KILLED) for output in outputs):
            await children.remove(self._client, owner, selector)
        else:  # nothing of it can send any more, so the next load need not wait
            await self._client.delete(owner.path("jobs", name))
        return outputs

    async def _admissible(self, jobs: Sequence[Json]) -> Json:
        """The first whose pod the namespace takes: a Job whose pod is refused is accepted, and then only hangs."""
        for job in jobs:
            if (resources := _resources(job)) in self._admitted:
                return job
            with suppress(Refused):
                query = {"dryRun": "All", "fieldValidation": "Strict"}
                pod = await self._launcher.admission.fit(pod_of(job))
                await self._client.send("POST", self._site.owner.path("pods"), pod, query=query)
                self._admitted.append(resources)
                return job
        # It waits for a quota, or says why it never will be taken.
        await self._launcher.create("pods", pod_of(jobs[0]), dry_run=True)
        return jobs[0]

    async def _stage(self, plan: InputPlan) -> StagedInputs:
        key = digest(plan.to_json())
        if key not in self._staged:
            owner = self._site.owner
            name, data = owner.new_name("inputs"), await asyncio.to_thread(config_map_data, plan)
            metadata = owner.metadata_under(self._server, name, "inputs")
            body = {"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata, "immutable": True, "data": data}
            if sum(len(text.encode()) for text in data.values()) > 2**20:
                raise Failure(Reason.INVALID_INPUT, f"{plan.field}.inputs holds over 1 MiB. Use `file` for long text.")
            await self._launcher.create("configmaps", body)
            self._staged[key] = StagedInputs(name, rendered=INPUT_FILE in data, needs_files=plan.needs_files)
        return self._staged[key]

    async def _look_into(self, job: Json, smaller: Json | None, has_pod: bool) -> None:
        owner = self._site.owner
        if await self._server_ending():
            raise Interrupted("The server ended while its load waited to start.")
        if has_pod and smaller:
            query = {"labelSelector": f"{children.LOAD}={job['metadata']['name']}"}
            notes = (pod_state.obstacle(pod, LOAD_ROLE) for pod in await self._client.items(owner.path("pods"), query))
            if any(note and note.reason == Reason.UNSCHEDULABLE and "Insufficient" in note.message for note in notes):
                raise _NoRoom
        if not has_pod:
            state = await self._client.get(owner.path("jobs", job["metadata"]["name"]))
            if state is None or state["status"].get("failed"):
                raise Interrupted("perf_analyzer's Job was deleted, or lost its pod.")
            if note := pod_state.suspension(state, LOAD_ROLE):
                await self._launcher.tell(note)
            elif smaller:  # a quota may have filled up since
                self._admitted.clear()
                if await self._admissible([job, smaller]) is smaller:
                    raise _NoRoom
            else:
                await self._launcher.create("pods", pod_of(job), dry_run=True)

    async def _follow(self, pod: Json, deadline: float) -> Transcript:
        """An unfinished one is of a pod that was killed or evicted for its memory."""
        path = self._site.owner.path("pods", pod["metadata"]["name"])
        query = {"container": CONTAINER, "follow": "true", "timestamps": "true"}
        give_up = time.monotonic() + deadline + SILENCE_SECONDS
        while (left := give_up - time.monotonic()) > 0:
            transcript, whole, ended = Transcript(), False, pod_state.termination(pod)
            with suppress(Refused, Unavailable):  # the pod's state says why
                async with aclosing(self._client.lines(f"{path}/log", query, seconds=left)) as lines:
                    async for line in lines:
                        transcript.read(line)
                        if transcript.finished:
                            return transcript
                whole = True
            try:
                pod = pod_state.require_present(await self._client.get(path), LOAD_ROLE)
            except Interrupted as interruption:
                if _EVICTED_FOR_MEMORY.search(interruption.message):
                    return transcript
                raise
            if ended and ended["exitCode"] == KILLED:
                return transcript
            if ended and (whole or ended["exitCode"] != 0):
                raise _died(ended, transcript)
            await asyncio.sleep(0.5)
        raise Interrupted("The log of perf_analyzer's pod could not be read, or stopped: its node may be lost.")

    def _outputs(self, transcript: Transcript, count: int) -> list[LoadOutput]:
        outputs = []
        for output in map(transcript.output, range(count)):
            if output is None or output.exit_code in NOT_RUNNABLE:
                words = output.log.strip() if output else "\n".join(transcript.stray)
                raise Failure(
                    Reason.LOAD_GENERATOR_FAILED,
                    f"perf_analyzer cannot be run in {self._site.load_image}: {words}\n"
                    "Set spec.load.image to an image that has it on its PATH, or remove it.",
                )
            outputs.append(output)
        return outputs


def _resources(job: Json) -> Json:
    resources: Json = job["spec"]["template"]["spec"]["containers"][0].get("resources", {})
    return resources


def _died(state: Json, transcript: Transcript) -> Failure:
    words = state.get("message") or "\n".join(transcript.stray[-10:])
    return Failure(
        Reason.LOAD_GENERATOR_FAILED,
        f"perf_analyzer's container ended with code {state['exitCode']}: {words}\n"
        "spec.load.image needs perf_analyzer and a POSIX shell.",
    )
