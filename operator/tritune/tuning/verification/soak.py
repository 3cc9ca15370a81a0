"""The Soak check: no new errors, stalls, slowing or growing memory over one long reading."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

from tritune.api.metrics import METRICS, Metric, Readings, Unit, show, to_readings
from tritune.api.reasons import Reason
from tritune.api.results import Figures, Note
from tritune.api.trial import Measurement
from tritune.loadgen.generator import MERGED_WINDOWS
from tritune.search import space
from tritune.search.problem import MAX_CONCURRENCY, Candidate, Point
from tritune.search.ranking import bounds
from tritune.tuning.context import Context
from tritune.tuning.measurement.windows import Effort
from tritune.tuning.records.observations import load_of
from tritune.tuning.verification.finding import Finding, RuledOut, passed, skipped

SLOWING = 0.02
"""The least share by which each window is slower than the last. Other work on the node makes only one step."""
GROWTH_MIB = 4
"""The least that memory grows from each window to the next. Allocators grow at first, and then stop."""
STALL = 3
STALL_MS = 100
"""A window stalled if its p99 is this many times the usual one, and this much longer."""


@dataclass(frozen=True)
class Trend:
    metric: Metric
    first: float
    last: float
    seconds: float
    """Between the two."""


def trends(soaks: Sequence[Measurement], faint: float = 1) -> Iterator[Trend]:
    """Those that hold through every window of these soaks, which followed one another on one server.

    A step counts if it is at least the share `faint` of the usual threshold.
    """
    for target, model in enumerate(soaks[0].models):
        windows = [to_readings(own) for soak in soaks for own in soak.models[target].windows or ()]
        step = (model.seconds or 0) / MERGED_WINDOWS
        # Under a request rate the throughput is given.
        slows = Metric.LATENCY_MEAN if model.request_rate else Metric.THROUGHPUT
        # Memory is the whole server's, so the first model's figures stand for all.
        for metric in (slows, Metric.HOST_MEMORY, Metric.GPU_MEMORY) if target == 0 else (slows,):
            values = [window[metric] for window in windows if metric in window]
            if len(values) >= MERGED_WINDOWS and all(_worsens(metric, *pair, faint) for pair in pairwise(values)):
                yield Trend(metric, values[0], values[-1], step * (len(windows) - 1))


def has_memory_samples(soak: Measurement) -> bool:
    windows = [to_readings(own) for own in soak.models[0].windows or ()]
    return any(all(metric in own for own in windows) for metric in (Metric.HOST_MEMORY, Metric.GPU_MEMORY))


class Tail(NamedTuple):
    """In milliseconds."""

    worst: float
    """The p99 of a soak's worst window."""
    usual: float
    median: float
    pace: float
    """That window's share of the usual throughput."""

    @property
    def is_a_stall(self) -> bool:
        """Other work on the node slows every request, and so the throughput too. A stall holds up a few."""
        return self.worst * max(self.pace, 1 / STALL) > STALL * self.usual + STALL_MS


def tails(soak: Measurement, short: Sequence[Measurement]) -> Iterator[Tail]:
    """One for each model. `short` are other readings of the same point."""
    for target, model in enumerate(soak.models):
        windows, others = _with_a_tail(model.windows or ()), _with_a_tail(each.models[target].metrics for each in short)
        if windows:
            worst = max(windows, key=lambda own: own[Metric.LATENCY_P99])
            most = max(own.get(Metric.THROUGHPUT, 0) for own in (*windows, *others))
            usual = min(own[Metric.LATENCY_P99] for own in (*windows, *others))
            median = to_readings(model.metrics or {}).get(Metric.LATENCY_P50, usual)
            pace = worst.get(Metric.THROUGHPUT, most) / most if most else 1
            yield Tail(worst[Metric.LATENCY_P99], usual, median, pace)


def _with_a_tail(figures: Iterable[Figures | None]) -> list[Readings]:
    readings = (to_readings(each or {}) for each in figures)
    return [own for own in readings if Metric.LATENCY_P99 in own]


def _worsens(metric: Metric, before: float, after: float, faint: float) -> bool:
    if metric is Metric.THROUGHPUT:
        return after < before * (1 - SLOWING * faint)
    if metric is Metric.LATENCY_MEAN:
        return after > before * (1 + 2 * SLOWING * faint)
    return after > before + GROWTH_MIB * faint


def soak_seconds(context: Context) -> float:
    needs_memory = Metric.HOST_MEMORY in context.workload.goal_metrics
    for_memory = MERGED_WINDOWS * context.session.memory_sample_seconds if needs_memory else 0
    return max(context.job.spec.verification.soak_seconds, for_memory)


async def soak(context: Context, point: Point, lengths: int = 1) -> None:
    await context.measure(point, "Verify", Effort.to_soak(point), check="Soak", soak=lengths * soak_seconds(context))


async def check_soak(context: Context, winner: Point) -> Finding:
    """The stage has taken the soaks that the limits needed. This judges them, and follows up a trend."""
    if failure := excused_failure(context, winner):
        return _as_own(context, winner, f"Under a long load it fails: {failure.message}", Reason(failure.reason))
    if not (soaks := _soaks(context, winner.candidate)):
        return skipped("spec.verify.soakSeconds is 0.")
    if found := await _clear_trends(context, winner.candidate) or await _leaks_in_full_batches(context, winner):
        return await _degrades(context, winner, found)
    soaks = [each for each in soaks if load_of(each) == winner.load] or soaks
    point = Point(winner.candidate, load_of(soaks[-1]))
    # Other work on the node can stall one soak. A model that pauses does so again.
    if (stalls := _stalls(context, point))[-1] and not any(stalls[:-1]):
        await _soak_again(context, point)
    stalls, last = _stalls(context, point), _soaks(context, point.candidate)[-1].models[0]
    broken = f" ({last.runs} runs, with pauses between them)" if last.runs else ""
    lead = f"In {last.seconds:.0f} s{broken} at {last.in_words}"
    if stall := stalls[-1]:
        worst, usual = (show(Metric.LATENCY_P99, value) for value in (stall.worst, stall.usual))
        # On top of a slower config's latency the same pause is a smaller factor.
        least = (stall.worst - stall.usual) / 2

        def pauses(own: Point) -> bool:
            return any(tail.worst - tail.median >= least for each in _tails(context, own) for tail in each)

        message = f"{lead} it stalled again: the p99 of one window was {worst}, against {usual} at other times."
        if await _own_does_too(context, winner, pauses, is_a_stall=True):
            return _as_own(context, winner, message, Reason.DEGRADES)
        return Finding("Failed", f"{message} Your own config did not.", Reason.DEGRADES, rejects=True)
    memory = " or growing memory." if has_memory_samples(soaks[-1]) else ". Memory was not sampled often enough."
    once = " An earlier soak stalled, and that did not repeat." if any(stalls) else ""
    return passed(f"{lead}, {last.requests} requests showed no error, stall, slowing{memory}{once}")


async def rejecting_trend(context: Context, winner: Point) -> Finding | None:
    """A leak rules the config out at every load, so it is judged before more soaks are spent on the limits."""
    found = list(trends(last)) if len(last := _soaks(context, winner.candidate)[-2:]) == 2 else []
    finding = await _degrades(context, winner, found) if found else None
    return finding if finding and finding.rejects else None


async def _soak_again(context: Context, point: Point) -> None:
    await soak(context, point)
    if context.is_ruled_out(point.candidate):
        raise RuledOut


def excused_failure(context: Context, point: Point) -> Note | None:
    """A soak's failure that did not rule the config out, since the user's own config has it too."""
    failures = (entry.failure for entry in context.trials.of(point.candidate) if entry.check == "Soak")
    return next((note for note in failures if note and note.reason != Reason.RATE_NOT_ACHIEVED), None)


def _soaks(context: Context, candidate: Candidate) -> list[Measurement]:
    return [entry for entry in context.trials.of(candidate) if entry.check == "Soak" and not entry.failure]


async def _clear_trends(context: Context, candidate: Candidate) -> list[Trend]:
    """One soak may show a trend by chance. A second, straight after it, must carry it on."""
    soaks = _soaks(context, candidate)
    for earlier, later in pairwise(soaks):
        if found := list(trends([earlier, later])):
            return found
    before, last = soaks[-2:][0], soaks[-1]
    is_followed_up = len(soaks) >= 3 and (last.index, load_of(last)) == (before.index + 1, load_of(before))
    if is_followed_up or not list(trends(soaks[-1:])):
        return []
    await _soak_again(context, Point(candidate, load_of(soaks[-1])))
    return await _clear_trends(context, candidate) if len(_soaks(context, candidate)) > len(soaks) else []


async def _leaks_in_full_batches(context: Context, winner: Point) -> list[Trend]:
    """Where memory is limited: the winner's own traffic may never form the large batches that production will."""
    problem, candidate = context.workload.problem, winner.candidate
    is_limited = any(METRICS[bound.metric].unit is Unit.MEMORY for bound in bounds(problem))
    if not is_limited or problem.has_engine or candidate == problem.baseline:
        return []
    pairs = zip(problem.targets, winner.load, strict=True)
    needs = [(t, space.filling_concurrency(problem, target, candidate, t.client_batch_size)) for target, t in pairs]
    full = tuple(t.closed(int(need)) if t.concurrency < need <= MAX_CONCURRENCY else t for t, need in needs)
    soaked = (load for load in map(load_of, _soaks(context, candidate)) if load[0].arrivals == full[0].arrivals)
    if not any(space.is_at_least(load, full) for load in soaked):
        await _soak_again(context, Point(candidate, full))
    return await _clear_trends(context, candidate)


async def _degrades(context: Context, winner: Point, found: list[Trend]) -> Finding:
    message = " ".join(
        f"In {trend.seconds:.0f} s, {trend.metric} went steadily from {show(trend.metric, trend.first)} to "
        f"{show(trend.metric, trend.last)}."
        for trend in found
    )
    # At its lower speed the baseline shows the same fault more faintly, so any sign of it counts.
    faint = 1 / max(context.verdict.gain or 1, 1)

    def shows_them(own: Point) -> bool:
        soaks = _soaks(context, own.candidate)
        return {t.metric for each in soaks for t in trends([each], faint)} >= {t.metric for t in found}

    if await _own_does_too(context, winner, shows_them):
        return _as_own(context, winner, message, Reason.DEGRADES)
    return Finding("Failed", f"{message} Your own config has no such trend.", Reason.DEGRADES, rejects=True)


def _tails(context: Context, point: Point) -> list[list[Tail]]:
    """Of each of its soaks."""
    short = [entry for entry in context.trials.at(point) if not entry.check]
    return [list(tails(each, short)) for each in _soaks(context, point.candidate) if load_of(each) == point.load]


def _stalls(context: Context, point: Point) -> list[Tail | None]:
    return [next((tail for tail in own if tail.is_a_stall), None) for own in _tails(context, point)]


async def _own_does_too(
    context: Context, winner: Point, shows: Callable[[Point], bool], *, is_a_stall: bool = False
) -> bool:
    """True as well if the user's own config is the winner, or works under no load."""
    if (own := context.verdict.baseline) is None or own.point.candidate == winner.candidate:
        return True
    points = [own.point]
    if is_a_stall:  # with fewer requests in flight than the winner had, it may hold up too few of them to show
        points.append(own.point if winner.load[0].request_rate else context.baseline_under(winner.load))
    for point in points[len(_soaks(context, own.point.candidate)) :]:
        if not any(map(shows, points)):
            await soak(context, point)
    return any(map(shows, points))


def _as_own(context: Context, winner: Point, message: str, reason: Reason) -> Finding:
    """The check is for what is new. What the user's own config has too is a warning."""
    if winner.candidate == context.workload.problem.baseline:
        return Finding("Failed", f"{message} Watch it in production.", reason)
    return Finding("Passed", f"It is no worse than your own config, which does so too. {message}", reason)
