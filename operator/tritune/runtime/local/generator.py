"""Running perf_analyzer or the probe as processes, each within its memory."""

import asyncio
import fcntl
import os
import shlex
import signal
import sys
import time
from collections.abc import AsyncIterator, Sequence
from contextlib import ExitStack, asynccontextmanager, nullcontext, suppress
from dataclasses import dataclass, field
from pathlib import Path
from tempfile import TemporaryDirectory

import psutil

from tritune.loadgen.generator import ANALYZER_VARIABLE, INPUT_FILE, REPORT_FILE, LoadCall, LoadOutput
from tritune.runtime.local import processes, sweeper
from tritune.runtime.local.toolchain import Program
from tritune.triton.server_flags import KEY_HEADER

SHARED_MEMORY = Path("/dev/shm")
WATCH_SECONDS = 0.1


def with_key(perf_analyzer: Program, key: str) -> Program:
    """One that may register shared memory with a locked server, by either protocol."""
    headers = (f"-H{prefix}{KEY_HEADER}:{key}" for prefix in ("", "triton-grpc-protocol-"))
    return Program((*perf_analyzer.command, *headers), perf_analyzer.env)


@dataclass(frozen=True)
class Generators:
    perf_analyzer: Program
    scratch: Path
    addresses: Sequence[str]
    """The server's, as host:port."""

    async def run(self, calls: Sequence[LoadCall], inputs: Sequence[Path], deadline: float) -> list[LoadOutput]:
        """All at once, each with its rendered inputs."""
        try:
            async with (
                _turn_at_shared_memory() if any(call.shared_memory for call in calls) else nullcontext(),
                asyncio.TaskGroup() as tasks,
            ):
                runs = [tasks.create_task(self._run(*pair, deadline)) for pair in zip(calls, inputs, strict=True)]
        except ExceptionGroup as errors:
            raise errors.exceptions[0] from None
        return [run.result() for run in runs]

    def _program(self, call: LoadCall) -> Program:
        if call.module is None:
            return self.perf_analyzer
        analyzer = ("env", *(f"{name}={value}" for name, value in self.perf_analyzer.env.items()))
        command = shlex.join((*analyzer, *self.perf_analyzer.command))
        # Starting a thread for each core is much of the time that NumPy takes to import.
        return Program((sys.executable, "-m", call.module), {"OPENBLAS_NUM_THREADS": "1", ANALYZER_VARIABLE: command})

    async def _run(self, call: LoadCall, inputs: Path, deadline: float) -> LoadOutput:
        # gRPC and curl would otherwise measure the user's proxy too.
        hosts = ",".join(address.rpartition(":")[0].strip("[]") for address in self.addresses if address)
        direct = {"no_proxy": hosts, "no_grpc_proxy": hosts}
        with TemporaryDirectory(dir=self.scratch) as name:
            folder = Path(name)
            (folder / INPUT_FILE).symlink_to(inputs)
            for file, content in call.files:
                (folder / file).write_text(content)
            log, report, started, code = folder / "log", folder / REPORT_FILE, time.time(), None
            program, watch = self._program(call), _Watch(call)
            try:
                async with processes.running(program, call.args, log=log, env=direct) as process:
                    with suppress(TimeoutError):
                        code = await asyncio.wait_for(watch.until_it_ends(process), deadline)
            finally:
                watch.remove_regions()
            text = report.read_text() if report.exists() else ""
            return LoadOutput(code, processes.tail(log), text, started, time.time(), watch.peak)


@dataclass
class _Watch:
    call: LoadCall
    peak: int | None = None
    _regions: set[Path] = field(default_factory=set)
    _guards: ExitStack = field(default_factory=ExitStack)

    async def until_it_ends(self, process: asyncio.subprocess.Process) -> int:
        """Its exit code as a shell gives it. Past its memory limit it counts as killed, and the caller kills it."""
        while process.returncode is None:
            with suppress(psutil.Error):
                self._look_at(psutil.Process(process.pid))
            if (self.peak or 0) > self.call.needs.memory_limit:
                return 128 + signal.SIGKILL
            with suppress(TimeoutError):
                await asyncio.wait_for(process.wait(), WATCH_SECONDS)
        return process.returncode if process.returncode >= 0 else 128 - process.returncode

    def remove_regions(self) -> None:
        """perf_analyzer removes them itself, unless it is killed or fails while it starts."""
        for region in self._regions:
            with suppress(OSError):
                region.unlink()
        self._guards.close()

    def _look_at(self, process: psutil.Process) -> None:
        family = (process, *process.children()) if self.call.module else (process,)
        self.peak = max(self.peak or 0, sum(each.memory_info().rss for each in family))
        if self.call.shared_memory and sys.platform == "linux":
            for descriptor in Path(f"/proc/{process.pid}/fd").glob("*"):
                with suppress(OSError):
                    if (path := descriptor.readlink()).parent == SHARED_MEMORY and path not in self._regions:
                        self._regions.add(path)
                        self._guards.enter_context(sweeper.guarding_path(path))


@asynccontextmanager
async def _turn_at_shared_memory() -> AsyncIterator[None]:
    """perf_analyzer names its regions after the tensors, so two runs on one machine would write into each other's."""
    folder = os.open(SHARED_MEMORY, os.O_RDONLY)
    try:
        while True:
            with suppress(BlockingIOError):
                fcntl.flock(folder, fcntl.LOCK_EX | fcntl.LOCK_NB)
                break
            await asyncio.sleep(WATCH_SECONDS)
        yield
    finally:
        os.close(folder)
