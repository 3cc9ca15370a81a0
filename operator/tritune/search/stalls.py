"""Stalls: moments in which a model answers nothing. They break a p99 limit once they hold up 1 % of the requests."""

import math
from collections.abc import Sequence
from functools import cached_property

from tritune.api.metrics import Metric, Readings
from tritune.search.estimate import SLOWDOWN, nearly_fills
from tritune.search.problem import Point, Problem
from tritune.search.ranking import log, meets_constraints
from tritune.search.steps import Observation

STALL = math.log(2)
"""A tail that is this much longer in one window or one soak than at other times."""
OVER_THE_MEDIAN = math.log(3)
"""At a concurrency, a p99 that is this much longer than the median is a stall's."""
NEARLY_IN_THE_TAIL = 0.007
"""If stalls held up this share of a soak's requests, they may hold up 1 % of all."""
TELLING_RATE = 3.3
"""At a lower rate even the longest measurement holds under 300 requests, too few to count stalls."""
RATE_MARGIN = 1.3
"""Stalls that broke a limit at one rate are expected to break it down to this factor below."""
NEARLY_IDLE = 0.25
"""The requests in flight, on average. Even the worst slowdown then leaves the server time to catch up."""


class Stalls:
    def __init__(
        self, problem: Problem, read: Sequence[Observation], probes: Sequence[Observation], *, is_noisy: bool
    ) -> None:
        """`read` are this run's measurements under the job's kind of load, and `probes` those at a concurrency."""
        self._problem, self._read, self._probes, self._is_noisy = problem, read, probes, is_noisy

    @cached_property
    def at_rates(self) -> list[Observation]:
        """The measurements under random arrivals that broke a limit with a tail which no queue explains."""
        random = (seen for seen in self._read if seen.point.load[0].is_random and not self._problem.has_engine)
        broken = (seen for seen in random if not meets_constraints(self._problem, seen.readings))
        found = [seen for seen in broken if any(map(_is_past_a_queue, seen.readings))]
        return [seen for seen in found if not self.may_have_queued(seen) or _recurs(seen, found)]

    @property
    def are_the_models(self) -> bool:
        """One stall at a rate may be the machine's. The model's own come again."""
        return len(self.at_rates) > 1

    def length(self, target: int) -> float:
        """The milliseconds that a stall adds to a request at a concurrency. 0 unless two measurements show one."""
        closed = (seen.readings[target] for seen in self._read if seen.point.load[target].concurrency)
        tails = ((own.get(Metric.LATENCY_P50, math.inf), own.get(Metric.LATENCY_P99, 0)) for own in closed)
        lengths = [p99 - p50 for p50, p99 in tails if log(p99) - log(p50) > OVER_THE_MEDIAN]
        return min(lengths) if len(lengths) > 1 else 0

    def may_have_queued(self, seen: Observation) -> bool:
        """Whether other work, or a rate near the capacity, could have built a backlog. That looks like a stall."""
        load = seen.point.load
        if not load[0].request_rate:
            return False
        pairs = zip(load, seen.readings, strict=True)
        in_flight = sum((t.request_rate or 0) * own.get(Metric.LATENCY_P50, math.inf) / 1000 for t, own in pairs)
        return in_flight > NEARLY_IDLE and (self._is_noisy or nearly_fills(seen.point, self._probes))

    def are_hidden_at(self, point: Point) -> bool:
        """Whether the model stalls, and a measurement at this rate has too few requests to show how often."""
        return self.are_the_models and point.load[0].is_random and max(t.level for t in point.load) < TELLING_RATE

    def ruling_out(self, point: Point) -> Observation | None:
        """At a rate, the share that a model's stalls hold up grows with that rate, whatever the config.

        Near 1 %, every second measurement misses them, so the stalls of other configs count too.
        """
        if self.are_hidden_at(point):
            return self.at_rates[0]
        below = [each for each in self.at_rates if each.point.load[0].level <= RATE_MARGIN * point.load[0].level]
        return below[0] if len({each.point.candidate for each in below}) > 1 else None

    def in_the_tail(self, seen: Observation) -> tuple[Readings, ...]:
        """Its figures, with a stall as the p99 if that may hold up 1 % of the requests. A soak has too few to tell."""
        stalled = (self._latency_in_one(seen, target) for target in range(len(seen.readings)))
        return tuple(
            {**own, Metric.LATENCY_P99: p99} if p99 > own.get(Metric.LATENCY_P99, math.inf) else own
            for own, p99 in zip(seen.readings, stalled, strict=True)
        )

    def _latency_in_one(self, soak: Observation, target: int) -> float:
        """0 unless one window stalled, or its mean shows that the model's known stalls nearly set its p99."""
        if not soak.worst_p99:
            return 0
        own, worst, length = soak.readings[target], soak.worst_p99[target], self.length(target)
        if log(worst) > STALL + log(own.get(Metric.LATENCY_P99, math.inf)):
            return worst
        median, p95, mean = (own.get(m, 0) for m in (Metric.LATENCY_P50, Metric.LATENCY_P95, Metric.LATENCY_MEAN))
        # A queue under a rate, and bursts of other work, raise the mean too. Both show in the p95.
        is_even = soak.point.load[target].concurrency and log(p95) - log(median) < 2 * SLOWDOWN
        return median + length if is_even and 0 < NEARLY_IN_THE_TAIL * length < mean - median else 0


def _is_past_a_queue(figures: Readings) -> bool:
    """The waits in a queue fall off exponentially, which keeps its p99 within these factors."""
    p50, p95, p99 = (figures.get(m, math.inf) for m in (Metric.LATENCY_P50, Metric.LATENCY_P95, Metric.LATENCY_P99))
    return p99 > min(8 * p50, 2 * p95)


def _recurs(seen: Observation, stalled: Sequence[Observation]) -> bool:
    """A model's own stalls are all about as long, and backlogs are not."""
    ours, *lengths = (max(log(own[Metric.LATENCY_P99]) for own in each.readings) for each in (seen, *stalled))
    return sum(abs(length - ours) < SLOWDOWN for length in lengths) > max(len(stalled) / 2, 2)
