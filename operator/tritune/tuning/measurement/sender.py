"""Running the generator within its memory: a reading whose windows would not fit is taken in several runs."""

import math
import random
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import replace

from tritune.api.metrics import MEBIBYTE, Metric
from tritune.api.pods import Resources
from tritune.api.reasons import Failure, Reason
from tritune.loadgen.generator import (
    KILLED,
    MERGED_WINDOWS,
    WINDOW_STRETCH,
    GeneratorError,
    LoadCall,
    LoadOutput,
    Report,
    Windows,
)
from tritune.search.problem import Point
from tritune.tuning.blame import Step, StepFailure
from tritune.tuning.budget import clock
from tritune.tuning.measurement import backlog
from tritune.tuning.measurement.footprint import Footprint
from tritune.tuning.measurement.reading import Reading, Run
from tritune.tuning.measurement.server_session import ServerSession
from tritune.tuning.measurement.windows import Effort, Timing
from tritune.tuning.records.steps import doing
from tritune.tuning.runtime import Observed
from tritune.tuning.workload import Workload

# perf_analyzer waits for the answers in flight, so the shortest windows do for warming.
_SHORTEST = Windows(milliseconds=50)
_STRESS = Windows(milliseconds=400)
# Runs stop early once the pauses between them have made a reading last twice its length, and this much more.
_SPARE_SECONDS = 300


class _Killed(Exception):
    def __init__(self, calls: Sequence[LoadCall], outputs: Sequence[LoadOutput]) -> None:
        killed = [pair for pair in zip(calls, outputs, strict=True) if pair[1].exit_code == KILLED]
        self.calls = [call for call, _ in killed]
        self.seconds = min(output.ended - output.started for _, output in killed)

    def message(self, point: Point) -> str:
        load = " and ".join(f"{traffic.name!r} at {traffic.in_words}" for traffic in point.load)
        return (
            f"perf_analyzer ran out of memory ({self.calls[0].needs.memory_limit // MEBIBYTE} MiB) for {load}, even "
            "in its shortest runs. Raise the memory limit in spec.load.resources, or use smaller inputs."
        )


class Sender:
    """Raises StepFailure for what the config or the load may have caused, and Failure for the rest."""

    def __init__(
        self,
        session: ServerSession,
        workload: Workload,
        resources: Resources | None,
        prepare: Callable[[Point], Awaitable[None]],
    ) -> None:
        """`prepare` has the server serve the point's config, warm."""
        self._session, self._workload, self._prepare = session, workload, prepare
        self._footprints = {name: Footprint.within(resources, len(workload.clients)) for name in workload.clients}
        self._index, self._runs = 0, 0

    def begin(self, index: int) -> None:
        self._index, self._runs = index, 0

    async def warm(self, point: Point) -> float:
        """Returns how long the answers took. If memory will not do for all requests at once, fewer are sent."""
        while True:
            try:
                outputs = await self._send(point, _SHORTEST, Step.WARMING)
                break
            except _Killed as killed:
                if self._allow_more(killed):
                    continue
                if all(traffic.concurrency == 1 for traffic in point.load):
                    raise Failure(Reason.LOAD_GENERATOR_FAILED, killed.message(point)) from None
                halved = (
                    each.model_copy(update={"concurrency": math.ceil(each.concurrency / 2)}) for each in point.load
                )
                point = Point(point.candidate, tuple(halved))
        for traffic, output in zip(point.load, outputs, strict=True):
            self._footprints[traffic.name].learn_base(output.peak_memory)
        seconds = max(output.ended - output.started for output in outputs)
        self._session.deadlines.answered(seconds)
        return seconds

    async def stress(self, point: Point) -> float:
        """Returns how long it took. The generator waits for the answers in flight, so a queue is served to its end."""
        windows = _STRESS
        while True:
            try:
                output, *_ = await self._send(point, windows, Step.MEASURING)
                return output.ended - output.started
            except _Killed as killed:
                await self._recover(point, killed, can_be_shorter=windows != _SHORTEST)
                windows = _SHORTEST

    async def read(
        self, point: Point, planned: Sequence[Windows], timings: Sequence[Timing], unbroken_seconds: float
    ) -> tuple[list[Reading], Observed]:
        """No run is shorter than `unbroken_seconds`, or than a reading of the search needs to be."""
        pairs = list(zip(point.load, timings, strict=True))
        clients, shortest = self._workload.clients, _SHORTEST.milliseconds / 1000
        needed = (timing.window(each, Effort.SEARCH, shortest, clients[each.name].pattern) for each, timing in pairs)
        least = max(unbroken_seconds / MERGED_WINDOWS, WINDOW_STRETCH * max(needed))
        longest = min(self._footprints[traffic.name].longest_window(traffic, timing) for traffic, timing in pairs)
        whole = planned[0].seconds_each
        while True:
            most_runs = 1 if planned[0].requests else max(1, int(whole / least))
            runs = min(max(1, math.ceil(whole / max(longest, least))), most_runs)
            windows = [replace(each, milliseconds=math.ceil(each.milliseconds / runs)) for each in planned]
            try:
                return await self._read_in(runs, point, windows, timings)
            except _Killed as killed:
                await self._recover(point, killed, can_be_shorter=runs < most_runs)
                longest = min(windows[0].seconds_each, killed.seconds) / 3

    async def _read_in(
        self, count: int, point: Point, windows: Sequence[Windows], timings: Sequence[Timing]
    ) -> tuple[list[Reading], Observed]:
        give_up = clock() + 2 * count * windows[0].seconds + _SPARE_SECONDS
        rounds: list[list[Run]] = []
        seen: list[Observed] = []
        for number in range(count):
            # A sample of host memory may take a minute to come, and one for each third shows a trend.
            ends_a_third = (number + 1) * MERGED_WINDOWS // count > number * MERGED_WINDOWS // count
            is_last = number > 0 and clock() > give_up
            runs, observed = await self._observe(point, windows, timings, sample_memory=ends_a_third or is_last)
            if not all(run.report.readings for run in runs):
                rounds, seen, is_last = [], [], True
            rounds.append(runs)
            seen.append(observed)
            if is_last:
                break
        contention = {note.reason: note for each in seen for note in each.contention}
        gap = next((each.gap for each in seen if each.gap), None)
        readings = list(map(Reading, point.load, windows, zip(*rounds, strict=True)))
        return readings, Observed(gap=gap, contention=seen[0].contention if count == 1 else [*contention.values()])

    async def _observe(
        self, point: Point, windows: Sequence[Windows], timings: Sequence[Timing], *, sample_memory: bool
    ) -> tuple[list[Run], Observed]:
        self._runs += 1
        calls = await self._calls(point, windows, timings)
        # After the last window the requests in flight must end.
        latency = max(timing.latency for timing in timings)
        draining = self._session.deadlines.draining(latency, _rows(point))
        deadline = windows[0].seconds * (backlog.MOST_OVERLOAD if point.load[0].request_rate else 1) + draining
        need_host_memory = sample_memory and Metric.HOST_MEMORY in self._workload.goal_metrics
        server = await self._session.server()
        outputs, observed = await server.observe(calls, deadline=deadline, need_host_memory=need_host_memory)
        reports = await self._reports(point, calls, outputs, deadline, Step.MEASURING)
        for traffic, own, output, report in zip(point.load, windows, outputs, reports, strict=True):
            if report.readings:
                timing = Timing.of(report.readings, traffic)
                self._footprints[traffic.name].learn(output.peak_memory, traffic, timing, own)
        return [Run(*each, observed.samples) for each in zip(calls, outputs, reports, strict=True)], observed

    async def _send(self, point: Point, windows: Windows, step: Step) -> Sequence[LoadOutput]:
        count, deadline = len(point.load), self._session.deadlines.answers(_rows(point))
        calls = await self._calls(point, [windows] * count, [Timing()] * count)
        what = "Waiting for the first answers" if step is Step.WARMING else "Waiting for the answers to a burst"
        with doing(what, deadline=deadline):
            outputs = await (await self._session.server()).generate(calls, deadline=deadline)
        await self._reports(point, calls, outputs, deadline, step)
        return outputs

    async def _recover(self, point: Point, killed: _Killed, *, can_be_shorter: bool) -> None:
        """The server still has the requests of the dead client, so it is replaced."""
        self._session.retire()
        if not (can_be_shorter or self._allow_more(killed)):
            raise StepFailure(Reason.LOAD_GENERATOR_FAILED, killed.message(point), Step.MEASURING) from None
        await self._prepare(point)

    def _allow_more(self, killed: _Killed) -> bool:
        raised = [self._footprints[call.inputs.model].outgrew(call.needs) for call in killed.calls]
        return any(raised)

    async def _calls(self, point: Point, windows: Sequence[Windows], timings: Sequence[Timing]) -> list[LoadCall]:
        server, calls = await self._session.server(), []
        for traffic, own, timing in zip(point.load, windows, timings, strict=True):
            inputs = self._workload.clients[traffic.name].inputs
            seed = random.Random(f"{inputs.seed} {self._index} {self._runs} {traffic.name}").getrandbits(32)
            call = self._workload.generator(traffic.name, point.candidate).call(server, inputs, traffic, own, seed)
            calls.append(replace(call, needs=self._footprints[traffic.name].needs(traffic, timing, own)))
        return calls

    async def _reports(
        self, point: Point, calls: Sequence[LoadCall], outputs: Sequence[LoadOutput], deadline: float, step: Step
    ) -> list[Report]:
        if any(output.exit_code == KILLED for output in outputs):
            raise _Killed(calls, outputs)
        generators = [self._workload.generator(traffic.name, point.candidate) for traffic in point.load]
        try:
            return [generator.read(output) for generator, output in zip(generators, outputs, strict=True)]
        except GeneratorError as error:
            if error.reason is not Reason.TIMED_OUT:
                raise await self._session.diagnose(error.log, error.reason, step) from error
            what = "The first answer" if step is Step.WARMING else "The measurement"
            raise await self._session.timed_out(what, deadline, step) from error


def _rows(point: Point) -> float:
    """Those in flight when a load ends, and as many that were sent before."""
    return 2 * sum(traffic.level * traffic.rows for traffic in point.load)
