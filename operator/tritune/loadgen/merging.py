"""One report from those of runs that followed one another."""

from bisect import bisect_left
from collections.abc import Sequence
from itertools import pairwise
from statistics import fmean

from tritune.api.metrics import Metric
from tritune.loadgen.generator import MERGED_WINDOWS, Report, Window

_PERCENTILES = {Metric.LATENCY_P50: 50, Metric.LATENCY_P90: 90, Metric.LATENCY_P95: 95, Metric.LATENCY_P99: 99}


def merged(reports: Sequence[Report], seconds: Sequence[float], percentile: int | None) -> Report:
    """As if one run had made them all. `percentile` is the latency that their windows give, None for the mean."""
    if len(reports) == 1:
        return reports[0]
    weights = _weights(reports)
    shared = [metric for metric in reports[0].readings if all(metric in report.readings for report in reports)]
    readings = {metric: fmean([report.readings[metric] for report in reports], weights) for metric in shared}
    readings |= {metric: latency_at(percent, reports) for metric, percent in _PERCENTILES.items() if metric in shared}
    readings[Metric.THROUGHPUT] = fmean([report.readings[Metric.THROUGHPUT] for report in reports], seconds)
    return Report(
        readings,
        _total([report.requests for report in reports]),
        _total([report.served_requests for report in reports]),
        tuple(_third(reports, place, percentile) for place in range(MERGED_WINDOWS) if _have_windows(reports)),
    )


def latency_at(percent: int, reports: Sequence[Report]) -> float:
    """An estimate from each run's own percentiles. The mean of those would hide a stall, and the highest inflate it."""
    weights = _weights(reports)
    curves = [_curve(report) for report in reports]
    highest, steps = max(curve[-1][0] for curve in curves), 2**40

    def is_reached(step: int) -> bool:
        return fmean([_percent_above(highest * step / steps, curve) for curve in curves], weights) <= 100 - percent

    return round(highest * bisect_left(range(steps), True, key=is_reached) / steps, 3)


def _weights(reports: Sequence[Report]) -> list[float]:
    return [report.requests or 1 for report in reports]


def _curve(report: Report) -> list[tuple[float, float]]:
    """Latencies, each with the percent of requests that took longer."""
    known = ((metric, percent) for metric, percent in _PERCENTILES.items() if metric in report.readings)
    return [(0, 100), *((report.readings[metric], 100 - percent) for metric, percent in known)]


def _percent_above(latency: float, curve: Sequence[tuple[float, float]]) -> float:
    for (low, more), (high, fewer) in pairwise(curve):
        if latency < high:
            return more + (fewer - more) * (latency - low) / (high - low)
    # Past the last percentile, the tail goes on thinning out as it did up to there.
    (low, more), (high, fewer) = curve[-2:]
    return float(fewer * (fewer / more) ** ((latency - high) / (high - low))) if high > low else 0


def _third(reports: Sequence[Report], place: int, percentile: int | None) -> Window:
    count = len(reports)
    own = range(place * count, (place + 1) * count)
    mean = _mean([reports[index // MERGED_WINDOWS].windows[index % MERGED_WINDOWS] for index in own])
    if percentile is None:
        return mean
    return Window(mean.throughput, latency_at(percentile, [reports[index // MERGED_WINDOWS] for index in own]))


def _mean(windows: Sequence[Window]) -> Window:
    rates = [window.throughput for window in windows]
    return Window(fmean(rates), fmean([window.latency_ms for window in windows], rates if any(rates) else None))


def _have_windows(reports: Sequence[Report]) -> bool:
    return all(len(report.windows) == MERGED_WINDOWS for report in reports)


def _total(counts: Sequence[int | None]) -> int | None:
    return None if None in counts else sum(filter(None, counts))
