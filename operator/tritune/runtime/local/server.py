"""A Triton process, and the perf_analyzer processes that call it."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

import aiohttp

from tritune.api.results import Note, ServerFacts
from tritune.runtime.local import processes
from tritune.runtime.local.toolchain import Program
from tritune.triton.inputs.plan import InputPlan
from tritune.triton.perf_flags import INPUT_FILE, REPORT_FILE
from tritune.triton.samples import HOST_MEMORY, Sample, parse_samples
from tritune.tuning.runtime import Ending, LoadCall, LoadOutput, Observed

LOOPBACK = "127.0.0.1"
_SCRAPE_SECONDS = 0.5
# gRPC and curl would otherwise send loopback traffic to the user's proxy.
_DIRECT = {"no_proxy": LOOPBACK, "no_grpc_proxy": LOOPBACK}


@dataclass
class LocalServer:
    process: asyncio.subprocess.Process
    facts: ServerFacts
    http: str
    grpc: str
    metrics: str
    key: str
    log_file: Path
    repository: Path | None
    perf_analyzer: Program
    rendered: Callable[[InputPlan], Awaitable[Path]]
    warnings: Sequence[Note] = ()

    async def generate(self, calls: Sequence[LoadCall], *, deadline: float) -> Sequence[LoadOutput]:
        inputs = [await self.rendered(call.inputs) for call in calls]
        try:
            async with asyncio.TaskGroup() as tasks:
                runs = [tasks.create_task(self._run(*pair, deadline)) for pair in zip(calls, inputs, strict=True)]
        except ExceptionGroup as errors:
            raise errors.exceptions[0] from None
        return [run.result() for run in runs]

    async def observe(
        self, calls: Sequence[LoadCall], *, deadline: float, need_host_memory: bool
    ) -> tuple[Sequence[LoadOutput], Observed]:
        before = await self._scrape()
        during: list[Sample] = []

        async def watch() -> None:
            while True:
                await asyncio.sleep(_SCRAPE_SECONDS)
                during.extend((await self._scrape()).samples)

        watcher = asyncio.create_task(watch())
        try:
            outputs = await self.generate(calls, deadline=deadline)
        finally:
            watcher.cancel()
        after = await self._scrape()
        gap = before.gap or after.gap
        return outputs, Observed(gap=gap) if gap else Observed([*before.samples, *during, *after.samples])

    async def config_file(self, model: str) -> str | None:
        with suppress(OSError):
            if self.repository:
                return (self.repository / model / "config.pbtxt").read_text("utf-8", errors="replace")
        return None

    async def log(self) -> str:
        return processes.tail(self.log_file)

    async def ending(self) -> Ending | None:
        code = self.process.returncode
        # A signal is given as a shell or a container runtime would give it.
        return None if code is None else Ending(code if code >= 0 else 128 - code)

    async def listens(self) -> bool:
        """Whether Triton is up. The metrics port is the last that it opens."""
        return (await self._scrape()).gap is None

    async def _run(self, call: LoadCall, inputs: Path, deadline: float) -> LoadOutput:
        with TemporaryDirectory(dir=self.log_file.parent) as name:
            folder = Path(name)
            (folder / INPUT_FILE).symlink_to(inputs)
            log, report, started, code = folder / "log", folder / REPORT_FILE, time.time(), None
            async with processes.running(self.perf_analyzer, call.args, log=log, env=_DIRECT) as process:
                with suppress(TimeoutError):
                    code = await asyncio.wait_for(process.wait(), deadline)
            text = report.read_text() if report.exists() else ""
            return LoadOutput(code, processes.tail(log), text, started, time.time())

    async def _scrape(self) -> Observed:
        timeout = aiohttp.ClientTimeout(total=10)
        try:
            async with aiohttp.request("GET", f"http://{self.metrics}/metrics", timeout=timeout) as response:
                response.raise_for_status()
                samples = parse_samples(await response.text(), time.time())
        except (aiohttp.ClientError, TimeoutError, ValueError) as error:
            return Observed(gap=f"Triton's metrics could not be read: {error!r}.")
        if memory := await asyncio.to_thread(processes.tree_memory, self.process.pid):
            samples.append(Sample(HOST_MEMORY, {}, time.time(), memory))
        return Observed(samples)
