"""What the windows of a soak show: slowing, growing memory, or a stall. No I/O."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise

from tritune.api.metrics import Metric, to_readings
from tritune.api.trial import Measurement
from tritune.loadgen.generator import MERGED_WINDOWS

SLOWING = 0.02
"""The least share by which each window is slower than the last. A neighbour makes a step, and then a level."""
GROWTH_MIB = 4
"""The least that memory grows from each window to the next. Allocators grow at first, and then stop."""
STALL = 3
STALL_MS = 100
"""A window stalled if its p99 is this many times the usual one, and this much longer."""


@dataclass(frozen=True)
class Trend:
    target: int
    metric: Metric
    first: float
    last: float
    seconds: float
    """Between the two."""

    def after(self, seconds: float) -> float:
        """Where it leads, if memory and the time of a request go on growing at the same pace."""
        if self.metric is Metric.THROUGHPUT:
            return 1 / (1 / self.last + (1 / self.last - 1 / self.first) * seconds / self.seconds)
        return self.last + (self.last - self.first) * seconds / self.seconds


def trends(soaks: Sequence[Measurement]) -> Iterator[Trend]:
    """Those that hold through every window of these soaks, which followed one another on one server."""
    for target, model in enumerate(soaks[0].models):
        windows = [to_readings(own) for soak in soaks for own in soak.models[target].windows or ()]
        step = (model.seconds or 0) / MERGED_WINDOWS
        # Under a request rate the throughput is given.
        slows = Metric.LATENCY_MEAN if model.request_rate else Metric.THROUGHPUT
        for metric in (slows, Metric.HOST_MEMORY, Metric.GPU_MEMORY)[: None if target == 0 else 1]:
            values = [window[metric] for window in windows if metric in window]
            if len(values) >= MERGED_WINDOWS and all(_worsens(metric, *pair) for pair in pairwise(values)):
                yield Trend(target, metric, values[0], values[-1], step * (len(windows) - 1))


def has_memory_samples(soak: Measurement) -> bool:
    windows = [to_readings(own) for own in soak.models[0].windows or ()]
    return any(all(metric in own for own in windows) for metric in (Metric.HOST_MEMORY, Metric.GPU_MEMORY))


def stall(soak: Measurement, usual: Sequence[Measurement]) -> tuple[float, float] | None:
    """The worst window's p99 and the usual one, if they are far apart. `usual` are short readings of the same point."""
    for target, model in enumerate(soak.models):
        tails = [tail for own in model.windows or () if (tail := to_readings(own).get(Metric.LATENCY_P99))]
        short = (to_readings(entry.models[target].metrics or {}).get(Metric.LATENCY_P99) for entry in usual)
        if tails and max(tails) > STALL * (least := min((*tails, *filter(None, short)))) + STALL_MS:
            return max(tails), least
    return None


def _worsens(metric: Metric, before: float, after: float) -> bool:
    if metric is Metric.THROUGHPUT:
        return after < before * (1 - SLOWING)
    return after > before * (1 + 2 * SLOWING) if metric is Metric.LATENCY_MEAN else after > before + GROWTH_MIB
