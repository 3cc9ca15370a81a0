"""Taking one measurement: load the config, warm it, and run the generator until the result can be kept."""

import random
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from tritune.api.metrics import METRICS, Metric, to_figures, to_readings
from tritune.api.reasons import Failure, Reason
from tritune.api.results import Note, Traffic
from tritune.api.trial import MemberFigures, ModelMeasurement
from tritune.loadgen.generator import MERGED_WINDOWS, GeneratorError, LoadCall, LoadOutput, Report, Windows
from tritune.search.problem import Candidate, Load, Point
from tritune.search.steps import Observation
from tritune.triton.figures import Activity
from tritune.triton.gpu_figures import TOO_FEW
from tritune.tuning.blame import Step, StepFailure
from tritune.tuning.budget import clock
from tritune.tuning.measurement import backlog, quality_checks, slowness
from tritune.tuning.measurement import windows as sizes
from tritune.tuning.measurement.server_session import ServerSession
from tritune.tuning.measurement.warm_up import WarmUp
from tritune.tuning.measurement.windows import Effort, Timing
from tritune.tuning.records.redaction import printable
from tritune.tuning.runtime import Observed
from tritune.tuning.workload import Workload

MOST_TRIES = 5
SLOWEST_SCRAPE = 5
"""Seconds from one scrape to the next, of the slowest Prometheus that will do."""
LASTING = 3
"""A busy node or a CPU limit is no passing thing once this many measurements have seen it."""
MOST_WARMING_REQUESTS = 512
# perf_analyzer waits for the answers in flight, so the shortest windows do.
_WARMING = Windows(milliseconds=50)
_STRESS = Windows(milliseconds=400)
_MAY_LEAK: set[Metric] = {Metric.HOST_MEMORY, Metric.GPU_MEMORY}


@dataclass(frozen=True)
class Measured:
    models: tuple[ModelMeasurement, ...]
    warnings: tuple[Note, ...]
    generator_seconds: float
    wall_seconds: float


@dataclass(frozen=True)
class _Reading:
    """One run of the generator, for one model."""

    traffic: Traffic
    windows: Windows
    call: LoadCall
    output: LoadOutput
    report: Report


class Measurer:
    """Raises StepFailure for what the config may have caused, and Failure for the rest."""

    def __init__(self, session: ServerSession, workload: Workload) -> None:
        self._session, self._workload = session, workload
        self._warm_up = WarmUp(session, workload)
        self._index, self._runs = 0, 0
        self._gpu_seconds = sizes.seconds_for_gpu_means(workload)
        self._contended: Counter[str] = Counter()

    def begin(self, index: int) -> None:
        """What follows is the measurement of this index, whose arrivals are its own, and the same after a restart."""
        self._index, self._runs = index, 0

    async def warm(self, candidate: Candidate) -> None:
        """Sends every instance its first request, which may take many seconds, and then each batch size if need be."""
        problem, deadline = self._workload.problem, self._session.timeout
        needs = (sizes.warming_concurrency(problem, candidate, index) for index in range(len(problem.targets)))
        load = tuple(
            Traffic(name=target.name, concurrency=min(need, MOST_WARMING_REQUESTS))
            for target, need in zip(problem.targets, needs, strict=True)
        )
        calls = await self._calls(load, [_WARMING] * len(load))
        outputs = await (await self._session.server()).generate(calls, deadline=deadline)
        await self._reports(load, outputs, deadline, Step.WARMING)
        if not await self._warm_up.batch_sizes(candidate, max(output.ended - output.started for output in outputs)):
            self._session.retire()
            await self.prepare(candidate)

    async def prepare(self, candidate: Candidate) -> None:
        """Has the server serve it, warm."""
        if await self._session.serve(self._workload.texts(candidate), fresh=self._workload.needs_fresh_servers):
            await self.warm(candidate)

    async def measure(
        self, point: Point, history: Sequence[Observation], effort: Effort, soak: float = 0, *, purpose: str = ""
    ) -> Measured:
        """A `soak` lasts at least that many seconds, and keeps the figures of each window.

        A `purpose` tells the user why a measurement is made that the search did not ask for.
        """
        workload = self._workload
        await self.prepare(point.candidate)
        timings = [sizes.expected_timing(workload.problem, history, point, index) for index in range(len(point.load))]
        began, generator_seconds, second_chance = clock(), 0.0, True
        what, unusual = slowness.what(point), purpose
        for _ in range(MOST_TRIES):
            least = max(soak, self._gpu_seconds)
            windows = sizes.plan(workload, point.load, timings, effort, least)
            why = unusual or slowness.why(workload, point, timings, effort, windows[0], soak)
            seconds = windows[0].seconds + max(timing.latency for timing in timings)
            async with self._session.progress.slow(
                what, why, seconds=seconds, at_once=bool(unusual), late=slowness.LATE
            ):
                readings, observed = await self._run(point.load, windows, timings)
            generator_seconds += max(each.output.ended - each.output.started for each in readings)
            timings = [Timing.seen(each.report, each.output, each.traffic, each.windows) for each in readings]
            wanted = sizes.plan(workload, point.load, timings, effort, least)[0]
            if not all(each.report.readings for each in readings) or wanted.milliseconds > 2 * windows[0].milliseconds:
                why = slowness.why(workload, point, timings, effort, wanted, soak)
                unusual = f"it is made again with longer windows, since {why}"
                continue
            for each in readings:
                backlog.require_achieved(each.traffic, each.report, each.windows)
            models, warnings = self._figures(readings, observed, by_window=soak > 0)
            lacking = self._lacking(models)
            gaps = _gaps(readings, observed)
            doubts = [note.reason for note in warnings if note.reason in quality_checks.PASSING]
            if second_chance and (lacking or doubts):
                second_chance = False
                fault = f"lacked {min(lacking)}" if lacking else f"had the warning {doubts[0]}"
                unusual = f"it is made again, since the first reading {fault}"
                if any(gaps.get(metric) == TOO_FEW for metric in lacking):
                    self._gpu_seconds = SLOWEST_SCRAPE * sizes.seconds_for_gpu_means(workload)
            elif lacking:
                raise _unavailable(min(lacking), observed.gap or gaps.get(min(lacking)))
            else:
                warnings += (*quality_checks.of_absent_figures(gaps), *observed.contention)
                await self._tell_of_lasting(observed.contention)
                return Measured(models, warnings, round(generator_seconds, 2), round(clock() - began, 2))
        message = f"{MOST_TRIES} tries gave no result, the last with windows of {windows[0].seconds_each:.1f} s."
        raise StepFailure(Reason.UNSTABLE, f"{message} Set a longer load.windowMilliseconds.", Step.MEASURING)

    async def _tell_of_lasting(self, contention: Sequence[Note]) -> None:
        """It misleads the search too, and the user may still stop it, so it does not wait for the verdict."""
        self._contended.update({note.reason for note in contention})
        await self._session.progress.warn(note for note in contention if self._contended[note.reason] >= LASTING)

    async def stress(self, point: Point) -> Measured:
        """Gives no figures. The generator waits for the answers in flight, so a long queue is served to its end."""
        await self.prepare(point.candidate)
        began, calls = clock(), await self._calls(point.load, [_STRESS] * len(point.load))
        deadline = self._session.timeout
        outputs = await (await self._session.server()).generate(calls, deadline=deadline)
        await self._reports(point.load, outputs, deadline, Step.MEASURING)
        models = tuple(ModelMeasurement(**traffic.model_dump()) for traffic in point.load)
        return Measured(models, (), round(outputs[0].ended - outputs[0].started, 2), round(clock() - began, 2))

    async def _run(
        self, load: Load, windows: Sequence[Windows], timings: Sequence[Timing]
    ) -> tuple[list[_Reading], Observed]:
        self._runs += 1
        calls = await self._calls(load, windows)
        # After the last window the requests in flight must end. Until a latency is known, that may take any time.
        latency = max(timing.latency for timing in timings)
        draining = 60 + 50 * latency if latency else self._session.timeout
        sending = MERGED_WINDOWS * windows[0].seconds_each
        deadline = sending * (backlog.MOST_OVERLOAD if load[0].request_rate else 1) + draining
        need_host_memory = Metric.HOST_MEMORY in self._workload.goal_metrics
        server = await self._session.server()
        outputs, observed = await server.observe(calls, deadline=deadline, need_host_memory=need_host_memory)
        reports = await self._reports(load, outputs, deadline, Step.MEASURING)
        return list(map(_Reading, load, windows, calls, outputs, reports)), observed

    async def _calls(self, load: Load, windows: Sequence[Windows]) -> list[LoadCall]:
        server, clients = await self._session.server(), [self._workload.clients[traffic.name] for traffic in load]
        return [
            client.generator.call(server, client.inputs, traffic, own, self._seed(client.inputs.seed, traffic.name))
            for client, traffic, own in zip(clients, load, windows, strict=True)
        ]

    def _seed(self, of_the_job: int, target: str) -> int:
        return random.Random(f"{of_the_job} {self._index} {self._runs} {target}").getrandbits(32)

    async def _reports(self, load: Load, outputs: Sequence[LoadOutput], deadline: float, step: Step) -> list[Report]:
        generators = [self._workload.clients[traffic.name].generator for traffic in load]
        try:
            return [generator.read(output) for generator, output in zip(generators, outputs, strict=True)]
        except GeneratorError as error:
            if error.reason is not Reason.TIMED_OUT:
                raise await self._session.diagnose(error.log, error.reason, step) from error
            doing = "The first answer" if step is Step.WARMING else "The measurement"
            raise await self._session.timed_out(doing, deadline, step) from error

    def _figures(
        self, readings: Sequence[_Reading], observed: Observed, *, by_window: bool
    ) -> tuple[tuple[ModelMeasurement, ...], tuple[Note, ...]]:
        models, warnings = [], [Note(reason=Reason.METRIC_UNAVAILABLE, message=observed.gap)] if observed.gap else []
        for each in readings:
            traffic, report, client = each.traffic, each.report, self._workload.clients[each.traffic.name]
            timing, seconds = Timing.of(report.readings, traffic), MERGED_WINDOWS * each.windows.seconds_each
            report = sizes.without_the_start(report, each.windows, timing)
            activity = Activity(observed.samples, each.output.started, each.output.ended)
            members = [
                MemberFigures(name=name, metrics=to_figures(figures))
                for name in (*client.members, traffic.name)
                if client.members and (figures := activity.of_model(name))
            ]
            models.append(
                ModelMeasurement(
                    **traffic.model_dump(),
                    metrics=to_figures({**activity.of_server(), **activity.of_model(traffic.name), **report.readings}),
                    members=tuple(members) or None,
                    requests=report.requests,
                    seconds=round(seconds, 2),
                    noise=quality_checks.noise(report, timing, seconds),
                    windows=_by_window(each, observed) if by_window else None,
                    argv=printable(("perf_analyzer", *each.call.args)),
                )
            )
            limit = sizes.stability_percent(client, timing, each.windows)
            warnings += quality_checks.of_a_reading(report, traffic, activity, client.members, stability_percent=limit)
        return tuple(models), tuple(warnings)

    def _lacking(self, models: Sequence[ModelMeasurement]) -> set[Metric]:
        return {
            goal.metric
            for target, model in zip(self._workload.problem.targets, models, strict=True)
            for goal in target.objectives + target.constraints
            if goal.metric not in to_readings(model.metrics or {})
        }


def _by_window(reading: _Reading, observed: Observed) -> tuple[dict[str, float], ...]:
    """Memory is absent from a window in which it was not sampled."""
    figures, seconds = [], (reading.output.ended - reading.output.started) / MERGED_WINDOWS
    for place, window in enumerate(reading.report.windows):
        start = reading.output.started + place * seconds
        gauges = Activity(sample for sample in observed.samples if start < sample.time <= start + seconds).of_server()
        own = {metric: value for metric, value in gauges.items() if metric in _MAY_LEAK}
        own[Metric.LATENCY_P99 if reading.windows.percentile else Metric.LATENCY_MEAN] = window.latency_ms
        figures.append(to_figures({Metric.THROUGHPUT: window.throughput, **own}))
    return tuple(figures)


def _gaps(readings: Sequence[_Reading], observed: Observed) -> dict[Metric, str]:
    activities = (Activity(observed.samples, each.output.started, each.output.ended) for each in readings)
    return {metric: why for activity in activities for metric, why in activity.gaps().items()}


def _unavailable(metric: Metric, gap: str | None) -> Failure:
    causes = {
        "perf_analyzer": "perf_analyzer did not report it",
        "triton": "Triton did not publish it. GPU figures need a GPU, and can be missing under MIG or beside DCGM",
        "host": "Prometheus has no container_memory_working_set_bytes from the kubelet for the server's pod",
    }
    cause = (gap or causes[METRICS[metric].source]).rstrip(".")
    fix = "Mend that, or take it out of the objectives and constraints."
    return Failure(Reason.METRIC_UNAVAILABLE, f"The goal needs {metric}, which could not be had: {cause}. {fix}")
