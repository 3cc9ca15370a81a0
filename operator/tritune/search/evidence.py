"""A history, sorted into what is known: the mean figures of each point, and what the failures rule out."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np

from tritune.api.metrics import Metric, Readings
from tritune.search import space
from tritune.search.ceilings import up_to_the_ceilings
from tritune.search.disturbance import hint_at_other_work, is_a_stall, odd_ones
from tritune.search.estimate import Noise
from tritune.search.problem import Candidate, Point, Problem
from tritune.search.ranking import memory_of, rank_key
from tritune.search.steps import Observation


class Evidence:
    def __init__(self, problem: Problem, history: Iterable[Observation]) -> None:
        history = list(history)
        self.problem = up_to_the_ceilings(problem, history)
        self.history = [observation for observation in history if space.has_shape(problem, observation.point)]
        self._of_this_run = [each for each in history if not (each.failed or each.inherited)]
        self.repeats: dict[Point, list[Observation]] = {}
        self.failed_configs: dict[Candidate, Observation] = {}
        self.failed_loads: dict[Candidate, list[Observation]] = {}
        odd = odd_ones(problem, self.history)
        self.disturbed = [each for each in odd if not each.inherited]
        """This run's readings and backlogs that other work on the machine caused. They count for nothing."""
        left_out = set(map(id, odd))
        for observation in self.history:
            candidate = observation.point.candidate
            if id(observation) in left_out:
                continue
            if not observation.failed:
                self.repeats.setdefault(observation.point, []).append(observation)
            elif observation.failed == "config":
                self.failed_configs[candidate] = observation
            else:
                self.failed_loads.setdefault(candidate, []).append(observation)

    @cached_property
    def is_noisy(self) -> bool:
        return not all(is_a_stall(each, self.repeats.get(each.point, ())) for each in self.disturbed)

    @cached_property
    def may_be_noisy(self) -> bool:
        return bool(self.disturbed) or hint_at_other_work(self._of_this_run)

    @cached_property
    def noise(self) -> Noise:
        return Noise(self.problem, self.repeats.values())

    @cached_property
    def means(self) -> dict[Point, Observation]:
        return {point: averaged(repeats) for point, repeats in self.repeats.items()}

    @cached_property
    def eligible(self) -> list[Observation]:
        """The means of the points that may win: inside today's space, and not failed since."""
        candidates = {point.candidate for point in self.means}
        inside = space.inside(self.problem, candidates)
        return [
            mean
            for point, mean in self.means.items()
            if point.candidate in inside and space.has_load(self.problem, point) and not self.has_failed(point)
        ]

    def has_failed(self, point: Point) -> bool:
        """Whether its config failed, or failed under a load that is no higher."""
        return point.candidate in self.failed_configs or any(
            space.is_at_least(point.load, failure.point.load) for failure in self.failed_loads.get(point.candidate, ())
        )


def top(problem: Problem, history: Sequence[Observation], count: int) -> list[Observation]:
    """The best few candidates inside the space, each at its best load, with repeats averaged."""
    best: dict[Candidate, Observation] = {}
    for mean in sorted(Evidence(problem, history).eligible, key=lambda m: rank_key(problem, m.readings), reverse=True):
        best.setdefault(mean.point.candidate, mean)
    return list(best.values())[:count]


def curve(problem: Problem, history: Sequence[Observation], count: int) -> list[Observation]:
    """Points that no other beats on throughput, p99 latency and memory at once, by rising throughput."""
    means = Evidence(problem, history).eligible
    if not means:
        return []
    memory = memory_of([mean.readings[0] for mean in means])
    costs = np.array(
        [
            (
                -sum(readings.get(Metric.THROUGHPUT, 0) for readings in mean.readings),
                max(readings.get(Metric.LATENCY_P99, math.inf) for readings in mean.readings),
                mean.readings[0].get(memory, math.inf),
            )
            for mean in means
        ]
    )
    # In this order a point can be beaten only by one before it.
    front: list[int] = []
    for index in np.lexsort(costs.T[::-1]):
        if not (costs[front] <= costs[index]).all(axis=1).any():
            front.append(int(index))
    kept = np.linspace(0, len(front) - 1, min(count, len(front))).round().astype(int)
    return [means[front[position]] for position in kept[::-1]]


def averaged(repeats: Sequence[Observation]) -> Observation:
    """One observation for the successful repeats of a point."""
    if len(repeats) == 1:
        return repeats[0]
    names = dict.fromkeys(name for repeat in repeats for name in repeat.members)
    noises = [repeat.noise for repeat in repeats if repeat.noise is not None]
    return replace(
        repeats[-1],
        readings=tuple(map(_mean, zip(*(repeat.readings for repeat in repeats), strict=True))),
        members={name: _mean(repeat.members.get(name, {}) for repeat in repeats) for name in names},
        noise=math.hypot(*noises) / len(noises) if noises else None,
    )


def _mean(readings: Iterable[Readings]) -> Readings:
    values: defaultdict[Metric, list[float]] = defaultdict(list)
    for reading in readings:
        for metric, value in reading.items():
            values[metric].append(value)
    return {metric: math.fsum(figures) / len(figures) for metric, figures in values.items()}
