"""What the stalls that soaks have shown say of points that were not soaked.

A stall holds up the requests in flight. By Little's law, their share of all requests is the mean latency over the time
from one stall to the next. So a p99 is clear of the stalls only where the latency is under a hundredth of that time.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from statistics import median

from tritune.api.metrics import Metric
from tritune.search.confirmation.readings import WINDOW_STALL, ConfirmedReadings
from tritune.search.problem import Candidate, Point
from tritune.search.ranking import bounds
from tritune.search.steps import Observation

MARGIN = 1.15
"""The time between stalls is known only roughly, so a point is given up unsoaked only this far past the edge."""
LEAST_LOSS, MOST_LOSS = 0.02, 0.1
"""Less throughput than the first is lost in the noise. A burst of other work costs more than the second."""
AMID_NOISE = 3


@dataclass(frozen=True)
class _Stall:
    point: Point
    length_ms: float
    loss: float
    """The share of the soak's time that stalls took."""


class Stalls:
    """Knows of them only for one model under a concurrency."""

    def __init__(self, readings: ConfirmedReadings) -> None:
        self._evidence, problem = readings.evidence, readings.problem
        limits = [bound.limit for bound in bounds(problem) if bound.metric is Metric.LATENCY_P99 and bound.is_upper]
        is_simple = len(problem.targets) == 1 and not problem.is_open_loop
        self._seen = list(self._in_soaks(readings, min(limits))) if limits and is_simple else []
        self._timed = [] if self._evidence.is_noisy else [stall for stall in self._seen if stall.loss > LEAST_LOSS]

    @property
    def are_known(self) -> bool:
        """Well enough to say how often they come."""
        return len(self._timed) >= 2

    def broke(self, point: Point) -> bool:
        """Whether its own soak showed what other soaks have too, which then needs no repeat."""
        is_sure = self.are_known or sum(stall.loss < MOST_LOSS for stall in self._seen) >= AMID_NOISE
        return is_sure and any(stall.point == point for stall in self._seen)

    def passed_by_luck(self, point: Point, other: Point) -> bool:
        """Whether `other` broke its limit on them, at a latency that was no longer."""
        if point == other or not (self.broke(other) and self._affect(point.candidate)):
            return False
        own, theirs = (min(map(_mean_latency, self._evidence.repeats[each])) for each in (point, other))
        return own * MARGIN > theirs

    def needed_drop(self, point: Point) -> float | None:
        """If it would break its limit on them: the share of its latency at which it would not."""
        repeats = self._evidence.repeats.get(point)
        if not (repeats and self.are_known and self._affect(point.candidate)):
            return None
        share = median(stall.length_ms / stall.loss for stall in self._timed) / 100 / min(map(_mean_latency, repeats))
        return share if share * MARGIN < 1 else None

    def _in_soaks(self, readings: ConfirmedReadings, limit: float) -> Iterator[_Stall]:
        for soak in (each for each in readings.in_order if each.soak and _p99(each) > limit):
            short = [each for each in self._evidence.repeats[soak.point] if not each.soak]
            usual = min(short, key=_mean_latency, default=soak)
            loss = 1 - _mean_latency(usual) / _mean_latency(soak)
            if _p99(soak) > WINDOW_STALL * _p99(usual):
                yield _Stall(soak.point, _p99(soak) - _p99(usual), loss)

    def _affect(self, candidate: Candidate) -> bool:
        """A stall that two configs have shown is the model's."""
        least = 0.7 * min(stall.length_ms for stall in self._seen)
        measured = (each for each in self._evidence.history if not (each.failed or each.inherited))
        stalling = {each.point.candidate for each in measured if _p99(each) - _mean_latency(each) > least}
        return candidate in stalling or len(stalling) >= 2


def _p99(seen: Observation) -> float:
    return seen.readings[0].get(Metric.LATENCY_P99, 0)


def _mean_latency(seen: Observation) -> float:
    (traffic,), throughput = seen.point.load, seen.readings[0].get(Metric.THROUGHPUT)
    return 1000 * traffic.concurrency * traffic.rows / throughput if throughput else math.inf
