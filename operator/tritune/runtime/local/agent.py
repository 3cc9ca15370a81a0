"""The load agent as a process of this run."""

import asyncio
import secrets
import socket
import sys
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager

from tritune.api.reasons import Failure, Reason
from tritune.runtime import processes
from tritune.runtime.agent import orders
from tritune.runtime.agent.client import LoadAgent
from tritune.runtime.agent.orders import AgentSettings
from tritune.runtime.processes import LOOPBACK, Program
from tritune.tuning.runtime import AgentLost


@asynccontextmanager
async def local_agent(settings: AgentSettings, server_key: str | None = None) -> AsyncIterator[LoadAgent]:
    """It starts at once, so that it is up by the time a model has loaded."""
    key = secrets.token_hex(16)
    keys = {orders.KEY_VARIABLE: key} | ({orders.SERVER_KEY_VARIABLE: server_key} if server_key else {})
    host = _AgentProcess(settings, keys)
    try:
        agent = LoadAgent(host, key)
        await agent.start()
        yield agent
    finally:
        await host.stop()


class _AgentProcess:
    _process: asyncio.subprocess.Process

    def __init__(self, settings: AgentSettings, keys: dict[str, str]) -> None:
        self._settings, self._keys, self._log = settings, keys, settings.scratch / "agent.log"
        self._held = AsyncExitStack()

    async def start(self) -> str:
        with socket.create_server((LOOPBACK, 0)) as listener:
            settings = self._settings.model_copy(update={"listener": listener.fileno()})
            program = Program((sys.executable, "-m", orders.MODULE), orders.ENVIRONMENT)
            running = processes.running(
                program, [settings.model_dump_json()], log=self._log, env=self._keys, inherited=[listener.fileno()]
            )
            self._process = await self._held.enter_async_context(running)
            return f"{LOOPBACK}:{listener.getsockname()[1]}"

    async def is_running(self) -> bool:
        if (code := self._process.returncode) is None:
            return True
        if code > 0:
            raise self.unreachable()
        raise AgentLost("The load agent was killed.")

    async def stop(self) -> None:
        await self._held.aclose()

    def unreachable(self) -> Failure:
        last = processes.tail(self._log).strip().rpartition("\n")[2][:300]
        return Failure(Reason.LOAD_GENERATOR_FAILED, f"The load agent does not answer. {last}".strip())
