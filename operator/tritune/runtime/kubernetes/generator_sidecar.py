"""Having the sidecar of a server's pod run perf_analyzer."""

import asyncio
import time
from collections.abc import Sequence

import aiohttp

from tritune.api.reasons import Failure, Reason
from tritune.api.results import Note
from tritune.loadgen.generator import LoadCall, LoadOutput
from tritune.runtime.kubernetes import pod_state
from tritune.runtime.kubernetes.api.client import Json, KubeClient
from tritune.runtime.kubernetes.launcher import Launcher
from tritune.runtime.kubernetes.manifests.generator_job import START_SECONDS
from tritune.runtime.kubernetes.manifests.generator_sidecar import CONTAINER
from tritune.runtime.kubernetes.manifests.site import Site
from tritune.runtime.kubernetes.pod_state import SERVER_ROLE
from tritune.runtime.sidecar import PORT, Answer, Order
from tritune.triton.server_flags import KEY_HEADER
from tritune.tuning.blame import Interrupted
from tritune.tuning.measurement.contention import Periods, throttled

# A running sidecar that cannot be reached for this long is behind a firewall.
UNREACHABLE_SECONDS = 60
LOOK_SECONDS = 5


class Sidecar:
    def __init__(self, client: KubeClient, site: Site, launcher: Launcher, server: Json, key: str) -> None:
        self._client, self._site, self._launcher, self._key = client, site, launcher, key
        self._name, address = server["metadata"]["name"], server["status"].get("podIP", "")
        self._url = f"http://[{address}]:{PORT}/" if ":" in address else f"http://{address}:{PORT}/"

    async def run(self, calls: Sequence[LoadCall], deadline: float) -> tuple[list[LoadOutput], list[Note]]:
        """With what is known of throttling."""
        sending = asyncio.create_task(self._send(Order(calls=tuple(calls), deadline=deadline)))
        try:
            # A connection to a lost node is never closed.
            while not (await asyncio.wait([sending], timeout=LOOK_SECONDS))[0]:
                await self._pod()
            answer = await sending
        finally:
            sending.cancel()
        if answer.failure:
            raise Failure(Reason(answer.failure.reason), answer.failure.message)
        before, after = map(Periods.parse, answer.cpu_stats)
        fix = "Raise the CPU limit in spec.load.resources."
        return list(answer.outputs), list(throttled(f"perf_analyzer in pod {self._name}", after - before, fix=fix))

    async def _send(self, order: Order) -> Answer:
        timeout = aiohttp.ClientTimeout(total=order.deadline + START_SECONDS, sock_connect=LOOK_SECONDS)
        body, headers, since = order.model_dump_json(), {KEY_HEADER: self._key}, time.monotonic()
        while True:
            try:
                async with aiohttp.request("POST", self._url, data=body, headers=headers, timeout=timeout) as response:
                    response.raise_for_status()
                    return Answer.model_validate_json(await response.read())
            except (aiohttp.ClientConnectorError, aiohttp.ConnectionTimeoutError) as error:
                if not await self._runs():
                    since = time.monotonic()
                elif time.monotonic() - since > UNREACHABLE_SECONDS:
                    fix = f"Let the operator through any NetworkPolicy to port {PORT} of the server's pod."
                    raise Failure(Reason.LOAD_GENERATOR_FAILED, f"perf_analyzer cannot be reached. {fix}") from error
                await asyncio.sleep(0.25)
            except aiohttp.ClientResponseError as error:
                log = await self._launcher.log(await self._pod(), CONTAINER, tailLines=5)
                message = (
                    f"perf_analyzer could not be run in {self._site.operator_image}: {log.strip() or error.status}"
                )
                raise Failure(Reason.LOAD_GENERATOR_FAILED, message) from error
            except (aiohttp.ClientError, TimeoutError) as error:
                await self._runs()
                raise Interrupted(f"perf_analyzer's container in {self._name} stopped answering.") from error

    async def _runs(self) -> bool:
        """False while it has yet to start. Raises Interrupted if it has ended."""
        pod = await self._pod()
        statuses = pod["status"].get("containerStatuses", ())
        state: Json = next((status["state"] for status in statuses if status["name"] == CONTAINER), {})
        if ended := state.get("terminated"):
            fix = " Raise the memory limit in spec.load.resources." * (ended.get("reason") == "OOMKilled")
            raise Interrupted(f"perf_analyzer's container in {self._name} ended with code {ended['exitCode']}.{fix}")
        await self._launcher.tell(pod_state.obstacle(pod, SERVER_ROLE))
        return "running" in state

    async def _pod(self) -> Json:
        pod = await self._client.get(self._site.owner.path("pods", self._name))
        return pod_state.require_present(pod, SERVER_ROLE)
