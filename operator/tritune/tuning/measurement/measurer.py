"""Taking one measurement: load the config, warm it, and run perf_analyzer until the result can be kept."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, replace

from tritune.api.metrics import METRICS, Metric, to_figures, to_readings
from tritune.api.reasons import Failure, Reason
from tritune.api.results import Note, Traffic
from tritune.api.trial import MemberFigures, ModelMeasurement
from tritune.loadgen.perf_analyzer import flags
from tritune.loadgen.perf_analyzer import report as perf_report
from tritune.loadgen.perf_analyzer.flags import MERGED_WINDOWS, Windows
from tritune.loadgen.perf_analyzer.report import Report
from tritune.search.problem import Candidate, Point
from tritune.search.steps import Observation
from tritune.triton.figures import Activity
from tritune.triton.server_flags import unknown_flag
from tritune.tuning.measurement import backlog, quality_checks
from tritune.tuning.measurement.server_session import Bench, CandidateFailure, Scope
from tritune.tuning.measurement.windows import FEW_REQUESTS, Effort, Pace, expected_pace, warming_concurrency
from tritune.tuning.records.redaction import printable
from tritune.tuning.runtime import LoadCall, LoadOutput, Observed, Server
from tritune.tuning.workload import Caller, Subject

# Wider than perf_analyzer's 10, which needs long windows. The noise that is left is reported and confirmed away.
STABILITY_PERCENT = 25
MOST_WINDOWS = 6
MOST_TRIES = 5
MOST_WARMING_REQUESTS = 512
# perf_analyzer waits for the answers in flight, so the shortest windows do.
_WARMING = Windows(milliseconds=50)
_TAILS = {Metric.LATENCY_P90, Metric.LATENCY_P95, Metric.LATENCY_P99}


@dataclass(frozen=True)
class Taken:
    models: tuple[ModelMeasurement, ...]
    warnings: tuple[Note, ...]
    generator_seconds: float = 0
    wall_seconds: float = 0


class Measurer:
    """Raises CandidateFailure for what the search can go on from, and Failure for what it cannot."""

    def __init__(self, bench: Bench, subject: Subject) -> None:
        self._bench, self._subject = bench, subject

    async def warm(self, candidate: Candidate) -> None:
        """Sends every instance its first request, which may take many seconds."""
        problem = self._subject.problem
        load = [
            Traffic(
                name=target.name,
                concurrency=min(warming_concurrency(problem, candidate, index), MOST_WARMING_REQUESTS),
            )
            for index, target in enumerate(problem.targets)
        ]
        server = (await self._bench.hold()).server
        calls = [self._call(server, traffic, _WARMING) for traffic in load]
        for output in await server.generate(calls, deadline=self._bench.timeout):
            await self._result(output, "The first answer", self._bench.timeout, "Config")

    async def measure(self, point: Point, history: Sequence[Observation], effort: Effort) -> Taken:
        subject = self._subject
        if await self._bench.load(subject.texts(point.candidate), fresh=subject.needs_fresh_servers):
            await self.warm(point.candidate)
        paces = [expected_pace(subject.problem, history, point, index) for index in range(len(point.load))]
        began, generator_seconds = time.monotonic(), 0.0
        # Colocated loads must end together, so none may go on until it is stable. Nor may a backlog grow for long.
        strict, second_chance = len(point.load) == 1 and not point.load[0].request_rate, True
        for _ in range(MOST_TRIES):
            windows = self._windows(point, paces, effort, strict=strict)
            calls, outputs, reports, observed = await self._run(point, windows, paces)
            generator_seconds += max(output.ended - output.started for output in outputs)
            paces = [_seen_pace(*parts) for parts in zip(reports, outputs, point.load, windows, strict=True)]
            complete = [report for report in reports if report]
            if len(complete) < len(reports):
                strict = strict and not _had_time(outputs[0], windows[0], paces[0])
                continue
            wanted = self._windows(point, paces, effort, strict=strict)
            if any(new.milliseconds > 2 * old.milliseconds for new, old in zip(wanted, windows, strict=True)):
                continue
            for traffic, report, own in zip(point.load, complete, windows, strict=True):
                backlog.require_achieved(traffic, report, own)
            taken = self._taken(point, calls, outputs, complete, windows, observed)
            lacking = self._lacking(taken)
            if second_chance and (lacking or any(note.reason in quality_checks.PASSING for note in taken.warnings)):
                second_chance = False
            elif lacking:
                raise _unavailable(lacking, observed)
            else:
                wall_seconds = round(time.monotonic() - began, 2)
                return replace(taken, generator_seconds=round(generator_seconds, 2), wall_seconds=wall_seconds)
        message = f"{MOST_TRIES} tries gave no result, the last with windows of {windows[0].seconds_each:.1f} s."
        raise CandidateFailure(Failure(Reason.UNSTABLE, f"{message} Set a longer load.windowMilliseconds."), "Load")

    def _windows(self, point: Point, paces: Sequence[Pace], effort: Effort, *, strict: bool) -> list[Windows]:
        callers = [self._subject.callers[traffic.name] for traffic in point.load]
        milliseconds = max(_milliseconds(*parts, effort) for parts in zip(callers, paces, point.load, strict=True))
        if not strict:
            # perf_analyzer draws a schedule for this many unstretched windows, and starts it again when it runs out.
            most = MERGED_WINDOWS + bool(point.load[0].request_rate)
            return [Windows(milliseconds, most=most, percentile=c.settings.stability_percentile) for c in callers]
        (caller,), (pace,) = callers, paces
        windows = Windows(milliseconds, most=MOST_WINDOWS, percentile=caller.settings.stability_percentile)
        # Requests all start at once, so some of the first round wait a batch longer than any later one. While that
        # round is over 1 % of the requests it sets the p99; judged on the p99, its window is left out.
        rounds = MERGED_WINDOWS * windows.seconds_each / pace.latency if pace.latency else FEW_REQUESTS
        tail_matters = effort is not Effort.SEARCH or self._subject.goal_metrics & _TAILS
        if rounds < FEW_REQUESTS and tail_matters and point.load[0].concurrency > 1 and not caller.client.streaming:
            windows = replace(windows, percentile=windows.percentile or 99)
        return [replace(windows, stability_percent=_stability_percent(caller, pace, windows))]

    async def _run(
        self, point: Point, windows: Sequence[Windows], paces: Sequence[Pace]
    ) -> tuple[list[LoadCall], Sequence[LoadOutput], list[Report | None], Observed]:
        server = (await self._bench.hold()).server
        calls = [self._call(server, traffic, own) for traffic, own in zip(point.load, windows, strict=True)]
        # After the last window the requests in flight must end. Until a latency is known, that may take any time.
        latency = max(pace.latency for pace in paces)
        draining = 60 + 50 * latency if latency else self._bench.timeout
        sending = windows[0].most * windows[0].seconds_each
        deadline = sending * (backlog.MOST_OVERLOAD if point.load[0].request_rate else 1) + draining
        need_host_memory = Metric.HOST_MEMORY in self._subject.goal_metrics
        outputs, observed = await server.observe(calls, deadline=deadline, need_host_memory=need_host_memory)
        reports = [await self._result(output, "The measurement", deadline, "Load") for output in outputs]
        return calls, outputs, reports, observed

    def _call(self, server: Server, traffic: Traffic, windows: Windows) -> LoadCall:
        caller = self._subject.callers[traffic.name]
        address = server.http if caller.client.http else server.grpc
        return LoadCall(flags.arguments(caller.client, address, traffic, windows), caller.inputs)

    async def _result(self, output: LoadOutput, doing: str, deadline: float, scope: Scope) -> Report | None:
        """None if perf_analyzer only needs longer windows."""
        if perf_report.request_failed(output.log):
            raise await self._bench.failure(output.log, Reason.INFERENCE_FAILED, scope)
        if output.exit_code is None:
            raise await self._bench.timed_out(doing, deadline, scope)
        report = perf_report.read_report(output.report, output.log)
        if report or perf_report.only_lacked_time(output.log):
            return report
        if flag := unknown_flag(output.log):
            fix = "Remove it from load.args, or use a release that has it in spec.load.image."
            raise Failure(Reason.UNSUPPORTED_VERSION, f"This perf_analyzer has no flag {flag}. {fix}")
        error = output.log.strip() or f"perf_analyzer exited with code {output.exit_code} and no output."
        raise await self._bench.failure(error, Reason.LOAD_GENERATOR_FAILED, scope)

    def _taken(
        self,
        point: Point,
        calls: Sequence[LoadCall],
        outputs: Sequence[LoadOutput],
        reports: Sequence[Report],
        windows: Sequence[Windows],
        observed: Observed,
    ) -> Taken:
        models, warnings = [], [Note(reason=Reason.METRIC_UNAVAILABLE, message=observed.gap)] if observed.gap else []
        for traffic, call, output, report, own in zip(point.load, calls, outputs, reports, windows, strict=True):
            caller, pace = self._subject.callers[traffic.name], Pace.of(report.readings, traffic)
            activity = Activity(observed.samples, output.started, output.ended)
            members = [
                MemberFigures(name=name, metrics=to_figures(readings))
                for name in (*caller.members, traffic.name)
                if caller.members and (readings := activity.of_model(name))
            ]
            seconds = MERGED_WINDOWS * own.seconds_each
            models.append(
                ModelMeasurement(
                    **traffic.model_dump(),
                    metrics=to_figures({**activity.of_server(), **activity.of_model(traffic.name), **report.readings}),
                    members=tuple(members) or None,
                    requests=report.requests,
                    seconds=round(seconds, 2),
                    noise=quality_checks.noise(report, pace, seconds),
                    argv=printable(("perf_analyzer", *call.args)),
                )
            )
            limit = _stability_percent(caller, pace, own)
            limit = max(limit, own.stability_percent) if own.most > MERGED_WINDOWS else limit
            warnings += quality_checks.doubts(report, traffic, activity, caller.members, stability_percent=limit)
        return Taken(tuple(models), tuple(warnings))

    def _lacking(self, taken: Taken) -> set[Metric]:
        return {
            goal.metric
            for target, model in zip(self._subject.problem.targets, taken.models, strict=True)
            for goal in target.objectives + target.constraints
            if goal.metric not in to_readings(model.metrics or {})
        }


def _milliseconds(caller: Caller, pace: Pace, traffic: Traffic, effort: Effort) -> int:
    given, needed = caller.settings.window_milliseconds, round(1000 * pace.window(traffic, effort))
    # A window that was chosen for a concurrency says nothing of how long a queue takes to build.
    return max(given or 0, needed) if traffic.request_rate else given or needed


def _stability_percent(caller: Caller, pace: Pace, windows: Windows) -> int:
    """The user's limit, or one that windows can keep which differ by a burst and a half."""
    return caller.settings.stability_percent or max(STABILITY_PERCENT, round(150 * pace.burst / windows.seconds_each))


def _seen_pace(report: Report | None, output: LoadOutput, traffic: Traffic, windows: Windows) -> Pace:
    if report:
        return Pace.of(report.readings, traffic)
    seen = perf_report.read_windows(output.log)
    # With no answer in any window, perf_analyzer ran until the first ones came.
    latency = max((window.latency_ms / 1000 for window in seen), default=output.ended - output.started)
    return Pace(burst=max(latency, windows.seconds_each / 3), latency=latency)


def _had_time(output: LoadOutput, windows: Windows, pace: Pace) -> bool:
    """Whether the windows differed although each was long enough, so that more of them would not help."""
    return len(perf_report.read_windows(output.log)) == windows.most and pace.latency < windows.seconds_each


def _unavailable(lacking: set[Metric], observed: Observed) -> Failure:
    metric = min(lacking)
    causes = {
        "perf_analyzer": "perf_analyzer did not report it",
        "triton": "Triton did not publish it. GPU figures need a GPU, and can be missing under MIG or beside DCGM",
        "host": "Prometheus has no container_memory_working_set_bytes from the kubelet for the server's pod",
    }
    cause = (observed.gap or causes[METRICS[metric].source]).rstrip(".")
    fix = "Mend that, or take it out of the objectives and constraints."
    return Failure(Reason.METRIC_UNAVAILABLE, f"The goal needs {metric}, which could not be had: {cause}. {fix}")
