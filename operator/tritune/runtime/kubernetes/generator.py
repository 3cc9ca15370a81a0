"""Running perf_analyzer against one server, a Job at a time."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Sequence
from contextlib import aclosing, suppress

from tritune.api.job import digest
from tritune.api.reasons import Failure, Reason
from tritune.api.results import Note
from tritune.loadgen.generator import INPUT_FILE, LoadCall, LoadOutput
from tritune.runtime.kubernetes import pod_state
from tritune.runtime.kubernetes.api import children
from tritune.runtime.kubernetes.api.client import Json, KubeClient, Refused, Unavailable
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


class Loads:
    def __init__(
        self,
        client: KubeClient,
        site: Site,
        launcher: Launcher,
        server: Json,
        server_ending: Callable[[], Awaitable[Ending | None]],
    ) -> None:
        self._client, self._site, self._launcher = client, site, launcher
        self._server, self._server_ending = server, server_ending
        self._staged: dict[str, StagedInputs] = {}
        self._admitted = False
        self.throttling: Sequence[Note] = ()
        """Of the last load."""

    async def run(self, calls: Sequence[LoadCall], deadline: float) -> list[LoadOutput]:
        owner = self._site.owner
        name = owner.new_name("load")
        selector = f"{children.LOAD}={name}"
        inputs = [await self._stage(call.inputs) for call in calls]
        job = load_job(name, self._site, self._server, calls, inputs, deadline)
        if not self._admitted:
            # A Job whose pod is refused is accepted all the same, and then only hangs.
            await self._launcher.create("pods", pod_of(job), dry_run=True)
            self._admitted = True
        try:
            await self._launcher.create("jobs", job)
            pod = await self._launcher.started(selector, exists=False, when_slow=lambda has: self._look_into(job, has))
            transcript = await self._follow(pod, deadline)
            outputs = self._outputs(transcript, len(calls))
        except BaseException:
            await children.remove(self._client, owner, selector)
            raise
        fix = "Raise the CPU limit in spec.load.resources."
        self.throttling = list(
            throttled(f"perf_analyzer's pod {pod['metadata']['name']}", Periods.parse(transcript.cpu_stat), fix=fix)
        )
        if any(output.exit_code is None for output in outputs):
            await children.remove(self._client, owner, selector)
        else:  # nothing of it can send any more, so the next load need not wait
            await self._client.delete(owner.path("jobs", name))
        return outputs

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

    async def _look_into(self, job: Json, has_pod: bool) -> None:
        if await self._server_ending():
            raise Interrupted("The server ended while its load waited to start.")
        if not has_pod:
            state = await self._client.get(self._site.owner.path("jobs", job["metadata"]["name"]))
            if state is None or state["status"].get("failed"):
                raise Interrupted("perf_analyzer's Job was deleted, or lost its pod.")
            if note := pod_state.suspension(state, LOAD_ROLE):
                await self._launcher.tell(note)
            else:
                await self._launcher.create("pods", pod_of(job), dry_run=True)

    async def _follow(self, pod: Json, deadline: float) -> Transcript:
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
            pod = pod_state.require_present(await self._client.get(path), LOAD_ROLE)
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
                    "Set spec.load.image to an image that has it on its PATH, such as NVIDIA's -py3-sdk.",
                )
            outputs.append(output)
        return outputs


def _died(state: Json, transcript: Transcript) -> Failure:
    if state.get("reason") == "OOMKilled":
        message = "perf_analyzer ran out of memory. Raise the memory limit in spec.load.resources."
    else:
        words = state.get("message") or "\n".join(transcript.stray[-10:])
        message = (
            f"perf_analyzer's container ended with code {state['exitCode']}: {words}\n"
            "spec.load.image needs perf_analyzer and a POSIX shell."
        )
    return Failure(Reason.LOAD_GENERATOR_FAILED, message)
