"""A plain Triton, and the one way in which every answer is measured again."""

import asyncio
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from pathlib import Path
from statistics import fmean
from tempfile import TemporaryDirectory

from benchmarks.live.case import Answer, Case
from tritune.api.metrics import Metric, Readings
from tritune.api.results import Traffic
from tritune.loadgen.generator import LoadCall, Windows
from tritune.loadgen.perf_analyzer import flags
from tritune.loadgen.perf_analyzer import report as perf_report
from tritune.runtime.local import toolchain
from tritune.runtime.local.folders import Folders
from tritune.runtime.local.runtime import LocalRuntime
from tritune.runtime.local.server import LocalServer
from tritune.tuning.runtime import ServerRequest

ROUNDS = 3
WINDOWS = Windows(milliseconds=2000)


@asynccontextmanager
async def serving(case: Case, repository: Path, *args: str) -> AsyncIterator[LocalServer]:
    with TemporaryDirectory() as scratch:
        runtime = LocalRuntime(case.job.spec, Folders(repository, repository), toolchain.find(say=print), Path(scratch))
        async with runtime.server(ServerRequest(args, (), None, lambda _: asyncio.sleep(0))) as server:
            yield server


async def measure_again(case: Case, answers: Sequence[Answer]) -> list[Readings]:
    """Each answer's mean throughput and p99. They take turns, so that a drift of the machine touches all alike."""
    rounds = [[await _measure(case, answer) for answer in answers] for _ in range(ROUNDS)]
    metrics = (Metric.THROUGHPUT, Metric.LATENCY_P99)
    return [{m: fmean(readings[m] for readings in own) for m in metrics} for own in zip(*rounds, strict=True)]


async def _measure(case: Case, answer: Answer) -> Readings:
    """On a new server that reads the answer's text from its config.pbtxt."""
    with TemporaryDirectory() as repository:
        folder = Path(repository, case.model.name)
        folder.mkdir()
        (folder / "config.pbtxt").write_text(answer.config)
        for path in (case.repository / case.model.name).iterdir():
            if path.name != "config.pbtxt":
                (folder / path.name).symlink_to(path)
        async with serving(case, folder.parent) as server:
            traffic = Traffic(name=case.model.name, concurrency=answer.concurrency)
            for windows in (Windows(milliseconds=200), WINDOWS):  # the first only warms
                args = flags.arguments(flags.Options(version=1), server.grpc, traffic, windows)
                (output,) = await server.generate([LoadCall(args, case.inputs)], deadline=120)
    report = perf_report.read_report(output.report, output.log)
    if report is None:
        raise RuntimeError(f"{answer} could not be measured:\n{output.log}")
    return report.readings
