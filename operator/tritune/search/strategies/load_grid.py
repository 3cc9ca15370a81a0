"""The loads that Auto evaluates for a candidate, and how high it may go."""

import math
from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from dataclasses import dataclass

from tritune.api.metrics import Metric, Readings
from tritune.api.results import Traffic
from tritune.search import space
from tritune.search.problem import Candidate, Load, Problem, Target
from tritune.search.steps import Observation

Pair = tuple[int, int]
"""Concurrency and client batch size."""

OF_FILLING = (0, 1 / 12, 1 / 6, 1 / 4, 1 / 3.2, 1 / 2.5, 1 / 2, 1 / 1.6, 1 / 1.3, 1)
"""Loads to evaluate, as shares of the load that fills every batch."""
OF_BEST = (0.7, 0.84, 0.92, 1.08, 1.18, 1.4, 1)
"""And as multiples of the best load so far, to close in on a latency limit."""
MOVING_ALONE = 2
GROWTH = 8
"""A load may be this many times the highest that was of use so far."""
SHORT_QUEUE_SECONDS = 0.25
"""Or any load that would queue no longer than this even if it gained nothing, since that is quick to measure."""


@dataclass(frozen=True)
class LoadCeiling:
    """How far one target's load may rise. A measurement takes many latencies, so a long queue is dear."""

    items: float
    """The most inferences in flight."""
    growing: bool
    """Whether the highest loads so far were of use, so that higher ones may soon be allowed."""

    @classmethod
    def of(cls, observations: Sequence[Observation], target: int) -> "LoadCeiling":
        seen = [(each.point.load[target], each.readings[target]) for each in observations]
        fastest = max(readings[Metric.THROUGHPUT] for _, readings in seen)
        useful = min(
            _items(traffic) * min(2 * (1 - queued_share(traffic, readings)), 1)
            for traffic, readings in seen
            if readings[Metric.THROUGHPUT] >= 0.85 * fastest
        )
        items = max(GROWTH * max(useful, min(_items(traffic) for traffic, _ in seen)), SHORT_QUEUE_SECONDS * fastest)
        return cls(items, all(_items(traffic) <= items / 2.5 for traffic, _ in seen))

    def ahead(self) -> "LoadCeiling":
        """What it may be after one more measurement."""
        return LoadCeiling(self.items * GROWTH, True) if self.growing else self

    def clip(self, target: Target, sizes: Sequence[int], concurrency: float, size: int) -> Pair:
        """The nearest load of the space that is under the ceiling. `sizes` are the legal client batch sizes."""
        axis = target.concurrency
        size = _highest(sizes, min(size, _step_within(sizes, self.items / axis.values[0])))
        highest = _step_within(axis.values, self.items / size) if axis.listed else self.items / size
        return space.nearest_concurrency(target, min(concurrency, highest)), size


def _highest(values: Sequence[int], limit: float) -> int:
    return values[max(bisect_right(values, limit) - 1, 0)]


def _step_within(values: Sequence[int], limit: float) -> int:
    """The highest value up to the limit. If a sparse list has none near it, the first above."""
    return max(_highest(values, limit), values[min(bisect_left(values, limit / 2), len(values) - 1)])


def _items(traffic: Traffic) -> int:
    return traffic.concurrency * traffic.client_batch_size


def queued_share(traffic: Traffic, readings: Readings) -> float:
    """The share of the requests in flight that wait in the queue, by Little's law; 0 if that is not known."""
    waiting = readings.get(Metric.QUEUE_TIME, 0) / 1000 * readings.get(Metric.THROUGHPUT, 0)
    return min(waiting / (traffic.concurrency * traffic.rows), 1)


def loads_for(
    problem: Problem, candidate: Candidate, best: Load, ceilings: Sequence[LoadCeiling], turn: int
) -> list[tuple[Pair, ...]]:
    """Every candidate of a problem gets as many, some perhaps the same."""
    rows = [
        _for_target(problem, target, candidate, traffic, ceiling)
        for target, traffic, ceiling in zip(problem.targets, best, ceilings, strict=True)
    ]
    together = list(zip(*rows, strict=False))
    if len(rows) == 1:
        return together
    # Colocated targets also take turns to move alone, while the others stay at their best load.
    still = together[len(OF_FILLING) + len(OF_BEST) - 1]
    moving = [(MOVING_ALONE * turn + number) % len(rows) for number in range(MOVING_ALONE)]
    return together + [(*still[:index], pair, *still[index + 1 :]) for index in moving for pair in rows[index]]


def _for_target(
    problem: Problem, target: Target, candidate: Candidate, best: Traffic, ceiling: LoadCeiling
) -> list[Pair]:
    def filling(size: int) -> float:
        concurrency = space.filling_concurrency(problem, target, candidate, size)
        return concurrency if concurrency < math.inf else GROWTH * best.concurrency

    sizes = space.client_batch_sizes(target, candidate)
    size = _highest(sizes, best.client_batch_size)
    full = filling(size)
    wanted = [(share * full, size) for share in OF_FILLING] + [(times * best.concurrency, size) for times in OF_BEST]
    if len(target.client_batch_size.values) > 1:
        place = sizes.index(size)
        for other in (0, max(place - 1, 0), place + 1, place + 3, len(sizes)):
            size = sizes[min(other, len(sizes) - 1)]
            wanted += [(filling(size) / 2, size), (filling(size), size), (_items(best) / size, size)]
    return [ceiling.clip(target, sizes, concurrency, size) for concurrency, size in wanted]
