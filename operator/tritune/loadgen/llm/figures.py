"""From streams to figures. They are of the steady stretch only, between the lead-in and the drain."""

from collections.abc import Iterator, Mapping, Sequence
from statistics import fmean

import numpy as np

from tritune.api.metrics import FIRST_TOKEN, INTER_TOKEN, LATENCIES, Metric
from tritune.api.reasons import Reason
from tritune.api.results import Note
from tritune.loadgen.generator import MERGED_WINDOWS, Report, Window
from tritune.loadgen.llm.export import Stream
from tritune.loadgen.llm.schedule import Schedule
from tritune.loadgen.llm.task import Task

_PERCENTS = (50, 90, 95, 99)
SHORTER = 0.9
"""Answers under this share of the asked length get a warning."""


def report(task: Task, plan: Schedule, streams: Sequence[Stream]) -> Report:
    """`streams` are in the order of sending."""
    later = streams[plan.lead_in :]
    if not (task.requests and later):
        return Report({}, None, None, ())
    start, end = _steady_stretch(task, streams[: plan.lead_in], later)
    arrived = [each for each in later if each.sent >= start] or later
    running = [each for each in later if each.times[0] >= start and each.times[-1] <= end] or later
    length = fmean(each.tokens.sum() for each in later)
    times, tokens = (np.concatenate([getattr(each, name) for each in streams]) for name in ("times", "tokens"))
    inside = (times > start) & (times <= end)
    thirds = np.histogram(times[inside], MERGED_WINDOWS, (start, end), weights=tokens[inside])[0]
    speeds = thirds * MERGED_WINDOWS / (end - start)
    paces = [pace for each in running if (pace := _pace(each)) is not None]

    def latency(each: Stream) -> float:
        """One that ended while the engine drained counts as no faster than the usual pace."""
        usual = _first_token(each) + fmean(paces or [0]) * (each.tokens.sum() - each.tokens[0])
        return float(max(1000 * (each.times[-1] - each.sent), usual * (each.times[-1] > end)))

    readings = {
        Metric.TOKEN_THROUGHPUT: float(speeds.mean()),
        Metric.THROUGHPUT: float(speeds.mean()) / length,
        Metric.OUTPUT_TOKENS: length,
        **_spread(LATENCIES[:5], [latency(each) for each in arrived]),
        **_spread(FIRST_TOKEN, [_first_token(each) for each in arrived]),
        **_spread(INTER_TOKEN, paces),
    }
    if len(gaps := np.concatenate([np.diff(s.times)[(s.times[:-1] >= start) & (s.times[1:] <= end)] for s in streams])):
        readings[Metric.TOKEN_GAP_P99] = 1000 * float(np.percentile(gaps, 99))
    if read := [each.input_tokens for each in later if each.input_tokens]:
        readings[Metric.INPUT_TOKENS] = fmean(read)
    if task.limits:
        whole = [each for each in arrived if each.times[-1] <= end] or arrived
        readings[Metric.GOODPUT] = readings[Metric.THROUGHPUT] * fmean(_is_good(s, task.limits) for s in whole)
    # As if all answers were equally long, or the mix of lengths would pass for a trend.
    even = np.array([_first_token(each) + (_pace(each) or 0) * (length - 1) for each in arrived])
    parts = (part if len(part) else even for part in np.array_split(even, MERGED_WINDOWS))
    windows = tuple(
        Window(speed / length, float(np.percentile(part, task.percentile) if task.percentile else part.mean()))
        for speed, part in zip(speeds.tolist(), parts, strict=True)
    )
    if not speeds.any():
        return Report({}, None, None, windows)
    return Report(readings, min(len(arrived), len(running)), None, windows, tuple(_doubts(task, plan, length)))


def _steady_stretch(task: Task, lead_in: Sequence[Stream], later: Sequence[Stream]) -> tuple[float, float]:
    if task.traffic.request_rate:
        start, end = lead_in[-1].sent, later[-1].sent
    else:
        # The engine is full for as long as it still takes in a request.
        start, end = (max(each.times[0] for each in own) for own in (lead_in, later))
        # Those that were sent meanwhile still wait behind the first round's prompts.
        settled = max((each.times[0] for each in later if each.sent < start), default=start)
        if sum(each.sent >= settled for each in later) >= len(later) / 2:
            start = settled
    return (start, end) if end > start else (lead_in[0].sent, max(each.times[-1] for each in later))


def _first_token(stream: Stream) -> float:
    return 1000 * float(stream.times[0] - stream.sent)


def _pace(stream: Stream) -> float | None:
    """Its inter-token latency. A response may hold several tokens."""
    return (
        1000 * float((stream.times[-1] - stream.times[0]) / stream.tokens[1:].sum()) if len(stream.times) > 1 else None
    )


def _spread(metrics: Sequence[Metric], values: Sequence[float]) -> dict[Metric, float]:
    """The mean and the percentiles. Interpolating between ranks would understate the tail of a few requests."""
    if not values:
        return {}
    return dict(
        zip(metrics, (fmean(values), *np.percentile(values, _PERCENTS, method="weibull").tolist()), strict=True)
    )


def _is_good(stream: Stream, limits: Mapping[Metric, float]) -> bool:
    own = dict.fromkeys(FIRST_TOKEN, _first_token(stream)) | dict.fromkeys(INTER_TOKEN, _pace(stream) or 0)
    own |= dict.fromkeys(LATENCIES, 1000 * float(stream.times[-1] - stream.sent))
    if Metric.TOKEN_GAP_P99 in limits and len(stream.times) > 1:
        own[Metric.TOKEN_GAP_P99] = 1000 * float(np.percentile(np.diff(stream.times), 99))
    return all(own.get(metric, 0) <= limit for metric, limit in limits.items())


def _doubts(task: Task, plan: Schedule, length: float) -> Iterator[Note]:
    asked = fmean(tokens for _, tokens in plan.requests[plan.lead_in :])
    if length < SHORTER * asked:
        yield Note(
            reason=Reason.SHORT_ANSWERS,
            message=f"{task.traffic.name!r} answered with {length:.0f} tokens on average, where {asked:.0f} were asked "
            "for. The figures are those of the shorter answers. The engine may stop at its own length limit or at the "
            "end of its text, or put several tokens in a response without counting them.",
        )
