"""A Triton that this machine reaches, and the perf_analyzer processes that call it."""

import asyncio
import errno
import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from tempfile import TemporaryDirectory

import aiohttp

from tritune.api.reasons import Failure, Reason
from tritune.api.results import Note, ServerFacts
from tritune.loadgen.generator import INPUT_FILE, PROBE_MODULE, REPORT_FILE, LoadCall, LoadOutput
from tritune.runtime.local import processes
from tritune.runtime.local.cpus import CpuUse
from tritune.runtime.local.toolchain import Program
from tritune.triton.control import Control
from tritune.triton.inputs.plan import InputPlan
from tritune.triton.inputs.render import render
from tritune.triton.samples import HOST_MEMORY, Sample, parse_samples
from tritune.tuning.runtime import Ending, Observed

LOOPBACK = "127.0.0.1"
SCRAPE_SECONDS = 0.5
# Starting a thread for each core is much of the time that NumPy takes to import.
_PROBE = Program((sys.executable, "-m", PROBE_MODULE), {"OPENBLAS_NUM_THREADS": "1"})


@dataclass
class RenderedInputs:
    """Renders each plan once."""

    input_files: Path
    scratch: Path
    _paths: dict[InputPlan, Path] = field(default_factory=dict)

    async def of(self, plan: InputPlan) -> Path:
        if plan not in self._paths:
            path = self.scratch / f"inputs-{len(self._paths)}.json"
            await asyncio.to_thread(render, plan, path, self.input_files)
            self._paths[plan] = path
        return self._paths[plan]


@dataclass(kw_only=True)
class DirectServer:
    """Known only by its ports, so it has no log and is never seen to end."""

    facts: ServerFacts
    http: str
    grpc: str
    metrics_url: str | None
    control: Control
    scratch: Path
    repository: Path | None
    perf_analyzer: Program
    inputs: RenderedInputs
    warnings: Sequence[Note] = ()

    async def generate(self, calls: Sequence[LoadCall], *, deadline: float) -> Sequence[LoadOutput]:
        inputs = [await self.inputs.of(call.inputs) for call in calls]
        try:
            async with asyncio.TaskGroup() as tasks:
                runs = [tasks.create_task(self._run(*pair, deadline)) for pair in zip(calls, inputs, strict=True)]
        except ExceptionGroup as errors:
            raise errors.exceptions[0] from None
        return [run.result() for run in runs]

    async def observe(
        self, calls: Sequence[LoadCall], *, deadline: float, need_host_memory: bool
    ) -> tuple[Sequence[LoadOutput], Observed]:
        before = await self.scrape()
        during: list[Sample] = []

        async def watch() -> None:
            while True:
                await asyncio.sleep(SCRAPE_SECONDS)
                during.extend((await self.scrape()).samples)

        watcher = asyncio.create_task(watch())
        try:
            outputs = await self.generate(calls, deadline=deadline)
        finally:
            watcher.cancel()
        after = await self.scrape()
        gap = before.gap or after.gap
        return outputs, Observed(gap=gap) if gap else Observed([*before.samples, *during, *after.samples])

    async def config_file(self, model: str) -> str | None:
        if self.repository is None:
            return None
        path = self.repository / model / "config.pbtxt"
        try:
            return path.read_text("utf-8", errors="replace")
        except OSError as error:
            if error.errno in (errno.ENOENT, errno.ENOTDIR, errno.ENAMETOOLONG):
                return None
            fix = "Make it readable, or set the model's baseConfig."
            raise Failure(Reason.STORAGE_ACCESS, f"{path} could not be read: {error.strerror}. {fix}") from error

    async def log(self) -> str:
        return ""

    async def ending(self) -> Ending | None:
        return None

    async def lost_a_process_for_memory(self) -> bool:
        """A local server has no limit of its own."""
        return False

    async def scrape(self) -> Observed:
        if self.metrics_url is None:
            return Observed(gap="Triton's metrics were not read. Name them with --triton-metrics.")
        timeout = aiohttp.ClientTimeout(total=10)
        try:
            async with aiohttp.request("GET", self.metrics_url, timeout=timeout) as response:
                response.raise_for_status()
                return Observed(parse_samples(await response.text(), time.time()))
        except (aiohttp.ClientError, TimeoutError, ValueError) as error:
            return Observed(gap=f"Triton's metrics could not be read: {error!r}.")

    async def _run(self, call: LoadCall, inputs: Path, deadline: float) -> LoadOutput:
        # gRPC and curl would otherwise measure the user's proxy too.
        hosts = ",".join(address.rpartition(":")[0].strip("[]") for address in (self.grpc, self.http) if address)
        direct = {"no_proxy": hosts, "no_grpc_proxy": hosts}
        with TemporaryDirectory(dir=self.scratch) as name:
            folder = Path(name)
            (folder / INPUT_FILE).symlink_to(inputs)
            for file, content in call.files:
                (folder / file).write_text(content)
            log, report, started, code = folder / "log", folder / REPORT_FILE, time.time(), None
            program = _PROBE if call.probe else self.perf_analyzer
            async with processes.running(program, call.args, log=log, env=direct) as process:
                with suppress(TimeoutError):
                    code = await asyncio.wait_for(process.wait(), deadline)
            text = report.read_text() if report.exists() else ""
            return LoadOutput(code, processes.tail(log), text, started, time.time())


@dataclass(kw_only=True)
class LocalServer(DirectServer):
    """A process of this run."""

    process: asyncio.subprocess.Process
    log_file: Path

    async def observe(
        self, calls: Sequence[LoadCall], *, deadline: float, need_host_memory: bool
    ) -> tuple[Sequence[LoadOutput], Observed]:
        before = await asyncio.to_thread(CpuUse.now)
        outputs, observed = await super().observe(calls, deadline=deadline, need_host_memory=need_host_memory)
        after = await asyncio.to_thread(CpuUse.now)
        return outputs, replace(observed, contention=after.notes_since(before, self.facts.node or "this machine"))

    async def log(self) -> str:
        return processes.tail(self.log_file)

    async def ending(self) -> Ending | None:
        code = self.process.returncode
        # A signal is given as a shell or a container runtime would give it.
        return None if code is None else Ending(code if code >= 0 else 128 - code)

    async def listens(self) -> bool:
        """Whether Triton is up. The metrics port is the last that it opens."""
        return (await self.scrape()).gap is None

    async def scrape(self) -> Observed:
        observed = await super().scrape()
        if observed.gap or not (memory := await asyncio.to_thread(processes.tree_memory, self.process.pid)):
            return observed
        return Observed([*observed.samples, Sample(HOST_MEMORY, {}, time.time(), memory)])
