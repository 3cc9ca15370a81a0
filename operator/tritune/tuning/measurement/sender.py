"""Running the generator within its memory.

A load whose requests are sure to fit is one run of three windows. Any other is sent in runs of a fixed number of
requests, which fit however fast the server turns out to be.
"""

import math
import random
from collections.abc import Sequence
from dataclasses import dataclass, replace

from tritune.api.metrics import MEBIBYTE, Metric
from tritune.api.pods import Resources
from tritune.api.reasons import Failure, Reason
from tritune.api.results import Note, Traffic
from tritune.loadgen import counted
from tritune.loadgen.counted import ROUNDS
from tritune.loadgen.generator import KILLED, MERGED_WINDOWS, GeneratorError, LoadCall, LoadOutput, Report, Windows
from tritune.search.problem import MAX_CONCURRENCY, Point
from tritune.tuning.blame import Step, StepFailure
from tritune.tuning.measurement import backlog
from tritune.tuning.measurement.footprint import Footprint
from tritune.tuning.measurement.reading import Reading, Run
from tritune.tuning.measurement.server_session import ServerSession
from tritune.tuning.measurement.windows import Timing
from tritune.tuning.records.steps import doing
from tritune.tuning.runtime import AgentLost, Observed
from tritune.tuning.workload import Workload

# perf_analyzer waits for the answers in flight, so the shortest windows do for warming.
_SHORTEST = Windows(milliseconds=50)
_STRESS = Windows(milliseconds=400)
UNKNOWN_RATE = 5000
"""Requests a second that must fit, before any has been seen."""
ENOUGH = 0.75
"""Of the planned length. A further run for the rest would cost a second."""
ALIKE = 0.7
"""The least share of a run for which all colocated models must have been under load."""
FIRST_RUN_SECONDS = 3
"""Its pace is only a guess, and may be several times too high."""
MOST_RETRIES = 6
"""Runs of one measurement that may give nothing, as when they are killed."""
_FIX = "Raise the memory limit in spec.load.resources, or use smaller inputs."


class _Killed(Exception):
    """A run outgrew its memory, and its footprint now knows."""


@dataclass
class _Pace:
    """What the next run of one model's load is sized by."""

    traffic: Traffic
    timing: Timing
    unanswered: int | None = None
    """Under a rate, at the end of the last run."""

    @property
    def rate(self) -> float:
        """Requests a second, or 0 while that is not known."""
        return self.traffic.request_rate or (1 / self.timing.request_gap if self.timing.request_gap else 0)

    def seconds_for(self, requests: int) -> float:
        return requests / self.rate if self.rate else 0

    @property
    def in_flight(self) -> float:
        """Until a rate has been seen to be served, any number may pile up."""
        if self.traffic.concurrency or self.unanswered is None:
            return self.traffic.concurrency or math.inf
        return 2 * max(self.unanswered, self.rate * self.timing.latency)


class Sender:
    """Raises StepFailure for what the config or the load may have caused, and Failure for the rest."""

    def __init__(self, session: ServerSession, workload: Workload, resources: Resources | None) -> None:
        self._session, self._workload = session, workload
        self._footprints = {name: Footprint.within(resources, len(workload.clients)) for name in workload.clients}
        self._index, self._runs = 0, 0

    def begin(self, index: int) -> None:
        self._index, self._runs = index, 0

    def most_concurrency(self, traffic: Traffic) -> int | None:
        """The highest that a search should ask for, with requests of this size. None if any will fit."""
        most = self._footprints[traffic.name].most_concurrency(traffic, ROUNDS)
        return max(most, 1) if most < MAX_CONCURRENCY else None

    def require_room(self, point: Point) -> None:
        """With a round less than a search plans for, since what a request is known to cost may have risen since."""
        for traffic in point.load:
            footprint = self._footprints[traffic.name]
            if footprint.is_known and max(traffic.concurrency, 1) > (
                most := footprint.most_concurrency(traffic, ROUNDS - 1)
            ):
                raise self._beyond_its_memory(traffic, f"a concurrency of {most} at most")

    def _beyond_its_memory(self, traffic: Traffic, holds: str) -> StepFailure:
        """It is the load's failure, and a doubt about whatever wins without that load."""
        memory = f"perf_analyzer's {self._footprints[traffic.name].limit // MEBIBYTE} MiB hold {holds}"
        note = Note(
            reason=Reason.CLIENT_LIMITED,
            message=f"{traffic.name!r} was not measured at {traffic.in_words}: {memory}. {_FIX}",
        )
        return StepFailure(Reason.CLIENT_LIMITED, note.message, Step.MEASURING, (note,))

    async def warm(self, point: Point) -> float:
        """Returns how long the answers took."""
        seconds = await self._burst(point, _SHORTEST, Step.WARMING)
        self._session.deadlines.answered(seconds)
        return seconds

    async def stress(self, point: Point) -> float:
        """Returns how long it took. The generator waits for the answers in flight, so a queue is served to its end."""
        return await self._burst(point, _STRESS, Step.MEASURING)

    def fitted(self, point: Point, rounds: int = 1) -> Point:
        """With no higher a concurrency than fits, for so many rounds of requests."""
        most = (max(self._footprints[each.name].most_concurrency(each, rounds), 1) for each in point.load)
        pairs = zip(point.load, most, strict=True)
        return Point(
            point.candidate, tuple(each.closed(own) if each.concurrency > own else each for each, own in pairs)
        )

    async def read(
        self, point: Point, planned: Sequence[Windows], timings: Sequence[Timing], least: float
    ) -> tuple[list[Reading], Observed]:
        """It lasts `least` seconds for certain."""
        whole, third = planned[0].seconds, planned[0].seconds / MERGED_WINDOWS
        paces = list(map(_Pace, point.load, timings))
        rounds: list[list[Run]] = []
        seen: list[Observed] = []
        done, retries = 0.0, 0
        while done < max(ENOUGH * whole, least) or not rounds:
            self.require_room(point)
            # Until a run has shown what a request costs, the highest load that is sure to fit is sent to find out.
            sent = self.fitted(point, ROUNDS - 1)
            own = paces if sent == point else list(map(_Pace, sent.load, timings))
            windows = self._next_windows(
                own, planned, max(whole - done, min(third, 1)), is_first=sent == point and not rounds
            )
            # A sample of host memory may take a minute to come, and one for each third shows a trend.
            ends_a_third = not rounds or (done + windows[0].seconds) // third > done // third
            try:
                runs, observed = await self._observe(sent, windows, own, sample_memory=ends_a_third)
            except (_Killed, AgentLost) as error:
                if retries >= MOST_RETRIES and isinstance(error, AgentLost):
                    raise
                runs = []
                await self._burst(_one_each(point), _SHORTEST, Step.MEASURING)  # it queues behind what was left
            if sent != point:
                for traffic in point.load:
                    self._footprints[traffic.name].settle()
            elif runs and not runs[0].call.tally:
                rounds, seen = [runs], [observed]
                break
            elif runs and _overlap(runs) >= ALIKE:
                rounds.append(runs)
                seen.append(observed)
                done += runs[0].seconds
            elif (retries := retries + 1) > MOST_RETRIES:
                raise self._beyond_its_memory(point.load[0], "too few requests to keep it up")
        return list(map(Reading, point.load, zip(*rounds, strict=True))), _over_all(seen)

    def _next_windows(
        self, paces: Sequence[_Pace], planned: Sequence[Windows], seconds: float, *, is_first: bool
    ) -> list[Windows]:
        most = [self._footprints[pace.traffic.name].most_requests(pace.traffic, pace.in_flight) for pace in paces]
        if planned[0].requests:  # an LLM's are always counted
            return [replace(own, requests=max(min(own.requests, most[0] - own.lead_in), 1)) for own in planned]
        # A window's requests are let go at its end, so a server may be three times as fast as expected.
        if is_first and all(
            (pace.rate or UNKNOWN_RATE) * seconds <= own for pace, own in zip(paces, most, strict=True)
        ):
            return list(planned)
        fewest = [min(ROUNDS * max(pace.traffic.concurrency, 1), own) for pace, own in zip(paces, most, strict=True)]
        # All last equally long, or one would have the server to itself.
        longest = min(pace.seconds_for(own) for pace, own in zip(paces, most, strict=True))
        shortest = max(pace.seconds_for(own) for pace, own in zip(paces, fewest, strict=True))
        seconds = max(min(seconds, longest, FIRST_RUN_SECONDS if is_first else math.inf), shortest)
        windows = []
        for pace, plan, least, own in zip(paces, planned, fewest, most, strict=True):
            # What the last run left waiting is sent again at once, so that a queue builds as under one long load.
            if (carried := pace.unanswered or 0) > own / 2:
                raise self._too_long_a_queue(pace, carried)
            count = min(max(math.ceil(pace.rate * seconds), least), own - carried)
            windows.append(replace(plan.lasting(pace.seconds_for(count)), requests=count, lead_in=carried))
        return windows

    def _too_long_a_queue(self, pace: _Pace, waiting: int) -> StepFailure:
        # Even a server that keeps up has a batch running and one waiting.
        if waiting > ROUNDS * 2 * pace.rate * pace.timing.burst:
            return backlog.not_achieved(pace.traffic, f"{waiting} requests piled up.")
        return self._beyond_its_memory(pace.traffic, f"no queue of {waiting} requests")

    async def _observe(
        self, point: Point, windows: Sequence[Windows], paces: Sequence[_Pace], *, sample_memory: bool
    ) -> tuple[list[Run], Observed]:
        """No runs, if a counted one shows no stretch of full load."""
        self._runs += 1
        calls = await self._calls(point, windows)
        # After the last window the requests in flight must end.
        latency, is_counted = max(pace.timing.latency for pace in paces), bool(calls[0].tally)
        draining = self._session.deadlines.draining(latency, _rows(point) * (ROUNDS if is_counted else 1))
        stretch = backlog.MOST_OVERLOAD if point.load[0].request_rate or is_counted else 1
        deadline = max(own.seconds for own in windows) * stretch + draining
        need_host_memory = sample_memory and Metric.HOST_MEMORY in self._workload.goal_metrics
        server = await self._session.server()
        outputs, observed = await server.observe(calls, deadline=deadline, need_host_memory=need_host_memory)
        reports = await self._reports(point, calls, outputs, windows, paces, deadline, Step.MEASURING)
        runs = []
        for pace, own, call, output, report in zip(paces, windows, calls, outputs, reports, strict=True):
            traffic, footprint = pace.traffic, self._footprints[pace.traffic.name]
            run = Run(call, output, report, observed.samples, own, output.started, output.ended)
            if call.tally:
                if not (
                    report.readings and (steady := counted.of_a_run(report, output.answered, traffic, own, call.gaps))
                ):
                    return [], observed
                run = replace(run, report=steady.report, began=steady.began, ended=steady.ended)
                pace.unanswered = steady.unanswered
            if run.report.readings and not call.module:
                pace.timing = Timing.of(run.report.readings, traffic)
                held = own.lead_in + own.requests or (report.requests or 0) / MERGED_WINDOWS + 1
                in_flight = traffic.concurrency or 2 * pace.timing.latency / pace.timing.request_gap
                footprint.learn(output.peak_memory, traffic, held, in_flight, is_exact=bool(own.requests))
            runs.append(run)
        return runs, observed

    async def _burst(self, point: Point, windows: Windows, step: Step) -> float:
        """Gives no figures, so it is simply made smaller until it fits."""
        for _ in range(MOST_RETRIES):
            point = self.fitted(point)
            paces, deadline = (
                [_Pace(each, Timing()) for each in point.load],
                self._session.deadlines.answers(_rows(point)),
            )
            own = [self._burst_windows(each, windows) for each in point.load]
            calls = [replace(call, tally=None) for call in await self._calls(point, own)]
            what = "Waiting for the first answers" if step is Step.WARMING else "Waiting for the answers to a burst"
            with doing(what, deadline=deadline):
                outputs = await (await self._session.server()).generate(calls, deadline=deadline)
            try:
                await self._reports(point, calls, outputs, own, paces, deadline, step)
                return max(output.ended - output.started for output in outputs)
            except _Killed:
                if all(
                    each.concurrency == 1 and sent.requests == 1 for each, sent in zip(point.load, own, strict=True)
                ):
                    break
        sizes = (f"{each.name!r} ({self._footprints[each.name].limit // MEBIBYTE} MiB)" for each in point.load)
        raise Failure(
            Reason.LOAD_GENERATOR_FAILED, f"perf_analyzer ran out of memory for {' and '.join(sizes)}. {_FIX}"
        )

    def _burst_windows(self, traffic: Traffic, windows: Windows) -> Windows:
        most = self._footprints[traffic.name].most_requests(traffic, traffic.concurrency)
        if UNKNOWN_RATE * windows.seconds_each <= most or self._workload.clients[traffic.name].inputs.llm:
            return windows
        return replace(windows, requests=max(min(most, ROUNDS * traffic.concurrency), traffic.concurrency))

    async def _calls(self, point: Point, windows: Sequence[Windows]) -> list[LoadCall]:
        server, calls = await self._session.server(), []
        for traffic, own in zip(point.load, windows, strict=True):
            inputs = self._workload.clients[traffic.name].inputs
            seed = random.Random(f"{inputs.seed} {self._index} {self._runs} {traffic.name}").getrandbits(32)
            call = self._workload.generator(traffic.name, point.candidate).call(server, inputs, traffic, own, seed)
            calls.append(replace(call, memory_limit=self._footprints[traffic.name].limit))
        return calls

    async def _reports(
        self,
        point: Point,
        calls: Sequence[LoadCall],
        outputs: Sequence[LoadOutput],
        windows: Sequence[Windows],
        paces: Sequence[_Pace],
        deadline: float,
        step: Step,
    ) -> list[Report]:
        for pace, own, call, output in zip(paces, windows, calls, outputs, strict=True):
            footprint = self._footprints[pace.traffic.name]
            footprint.note_inputs(call, output)
            if output.exit_code == KILLED:
                planned = own.lead_in + own.requests or (pace.rate or UNKNOWN_RATE) * own.seconds
                sent = min(planned, (pace.rate or math.inf) * (output.ended - output.started + _SHORTEST.seconds))
                footprint.outgrew(pace.traffic, max(sent, 1), pace.in_flight)
        if any(output.exit_code == KILLED for output in outputs):
            raise _Killed
        generators = [self._workload.generator(traffic.name, point.candidate) for traffic in point.load]
        try:
            return [generator.read(output) for generator, output in zip(generators, outputs, strict=True)]
        except GeneratorError as error:
            if error.reason is not Reason.TIMED_OUT:
                raise await self._session.diagnose(error.log, error.reason, step) from error
            what = "The first answer" if step is Step.WARMING else "The measurement"
            raise await self._session.timed_out(what, deadline, step) from error


def _one_each(point: Point) -> Point:
    return Point(point.candidate, tuple(traffic.closed(1) for traffic in point.load))


def _over_all(seen: Sequence[Observed]) -> Observed:
    """Without the samples, which stay with their runs."""
    contention = {note.reason: note for each in seen for note in each.contention}
    gap = next((each.gap for each in seen if each.gap), None)
    return Observed(gap=gap, contention=seen[0].contention if len(seen) == 1 else [*contention.values()])


def _overlap(runs: Sequence[Run]) -> float:
    together = min(run.ended for run in runs) - max(run.began for run in runs)
    return together / max(run.seconds for run in runs)


def _rows(point: Point) -> float:
    """Those in flight when a load ends, and as many that were sent before."""
    return 2 * sum(traffic.level * traffic.rows for traffic in point.load)
