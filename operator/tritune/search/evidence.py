"""A history, sorted into what is known: the mean figures of each point, and what the failures rule out."""

import math
import operator
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import permutations
from statistics import fmean

import numpy as np

from tritune.api.metrics import Metric, Readings
from tritune.search import space
from tritune.search.ceilings import up_to_the_ceilings
from tritune.search.estimate import (
    MAX_UTILIZATION,
    SLOWDOWN,
    Noise,
    has_room,
    nearly_fills,
    slowdown,
    speed,
    utilization,
)
from tritune.search.problem import Candidate, Load, Point, Problem
from tritune.search.ranking import log, memory_of, rank_key
from tritune.search.stalls import Stalls
from tritune.search.steps import Observation

UNEVEN = 0.12
"""If a measurement's windows scatter by more than this, the machine's speed changed during it."""
LASTING_BACKLOGS = 3
"""After so many backlogs at one rate it has failed, unless the config has served it more often."""
LEAST_LUCK = 0.4
"""The share of the chance in a tail that a typical schedule leaves."""


class Evidence:
    def __init__(self, problem: Problem, history: Iterable[Observation]) -> None:
        history = list(history)
        self.problem = up_to_the_ceilings(problem, history)
        self._given = problem, history
        self.history = [observation for observation in history if space.has_shape(problem, observation.point)]
        self.of_this_run = [each for each in history if not (each.failed or each.inherited)]
        """Its successful measurements, under any kind of load."""
        self.repeats: dict[Point, list[Observation]] = {}
        self.failed_configs: dict[Candidate, Observation] = {}
        self.failed_loads: dict[Candidate, list[Observation]] = {}
        for seen in self.history:
            if not seen.failed:
                self.repeats.setdefault(seen.point, []).append(seen)
            elif seen.failed == "config":
                self.failed_configs[seen.point.candidate] = seen
        self._excused_backlogs = [seen for seen in self.history if seen.fell_behind and self._is_outweighed(seen.point)]
        for seen in self.history:
            if seen.failed == "load" and seen not in self._excused_backlogs:
                self.failed_loads.setdefault(seen.point.candidate, []).append(seen)

    @cached_property
    def at_a_concurrency(self) -> "Evidence":
        """Under a rate, the evidence of the probes: measurements at a concurrency, which cannot flood a server."""
        problem, history = self._given
        if not problem.is_open_loop:
            return self
        closed = space.at_any_concurrency(problem)
        # A config that failed under a rate counts as failed here too, at a load that fills any batch.
        heaviest = tuple(t.traffic(t.levels.values[-1], t.client_batch_size.values[-1]) for t in closed.targets)
        failed = {id(seen): Point(candidate, heaviest) for candidate, seen in self.failed_configs.items()}
        return Evidence(
            closed, (replace(seen, point=failed[id(seen)]) if id(seen) in failed else seen for seen in history)
        )

    @property
    def loaded(self) -> Candidate:
        """The config that the server has now."""
        return self._given[1][-1].point.candidate

    @cached_property
    def noise(self) -> Noise:
        at_a_rate = (seen for seen in self.history if seen.point.load[0].request_rate and not seen.inherited)
        slowdowns = {id(seen): slowdown(seen, self.of_this_run) for seen in at_a_rate}
        return Noise(self.problem, self.repeats.values(), has_hint=self._has_hint, slowdowns=slowdowns)

    def luck(self, target: int) -> float:
        """How much a tail under random arrivals is left to chance, against a long reading with a plain schedule.

        A typical schedule takes most of it away, but not what comes from requests that take unequal times.
        """
        own = self.problem.targets[target]
        alone = [s.readings[target] for s in self.of_this_run if {t.concurrency for t in s.point.load} == {1}]
        if own.mean_rows or (own.arrivals or own.random_arrivals) != "Poisson":
            return 1
        spreads = (log(each.get(Metric.LATENCY_P95, 0)) - log(each.get(Metric.LATENCY_P50, 0)) for each in alone)
        return min(math.hypot(LEAST_LUCK, min(spreads, default=LEAST_LUCK)), 1)

    @property
    def slowed(self) -> list[Observation]:
        """This run's measurements that count for little, and its backlogs at rates that the config has served."""
        odd = (seen for repeats in self.repeats.values() for seen in repeats if self.noise.weight(seen) < 0.5)
        return [seen for seen in (*odd, *self._excused_backlogs) if not seen.inherited]

    @cached_property
    def stalls(self) -> Stalls:
        read = [seen for seen in self.history if seen.readings and not seen.inherited]
        probes = self.at_a_concurrency.eligible if self.problem.is_open_loop else ()
        return Stalls(self.problem, read, probes, is_noisy=self.noise.is_high)

    @cached_property
    def may_be_noisy(self) -> bool:
        return self._has_hint or self.noise.is_high or bool(self.slowed)

    @property
    def repeats_needed(self) -> int:
        """How often a point is measured before it is believed."""
        return 3 if self.noise.is_high else 2 if self.may_be_noisy else 1

    @cached_property
    def means(self) -> dict[Point, Observation]:
        return {point: averaged(repeats, self.noise) for point, repeats in self.repeats.items()}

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

    def baselines_utilization(self, load: Load) -> float:
        """What these rates would need of its capacity, by the fastest batches that it has run. 0 if that is unknown."""
        point, targets = Point(self.problem.baseline, load), range(len(load))
        own = (replace(seen, point=point) for seen in self.of_this_run if seen.point.candidate == point.candidate)
        return min((max(utilization(self.problem, seen, target) for target in targets) for seen in own), default=0)

    def would_fill_the_baseline(self, load: Load) -> bool:
        """By its batch times. An engine or an ensemble has none, so by what it served with requests waiting."""
        if used := self.baselines_utilization(load):
            return used > MAX_UTILIZATION
        own, pairs = self.problem.baseline, zip(self.problem.targets, load, strict=True)
        full = [space.filling_concurrency(self.problem, target, own, t.client_batch_size) for target, t in pairs]
        saturated = (s for s in self.of_this_run if all(map(operator.ge, (t.concurrency for t in s.point.load), full)))
        return nearly_fills(Point(own, load), saturated)

    def has_failed(self, point: Point) -> bool:
        """Whether its config failed, or failed under a load that is no higher."""
        return point.candidate in self.failed_configs or any(
            space.is_at_least(point.load, failure.point.load) for failure in self.failed_loads.get(point.candidate, ())
        )

    def was_served(self, point: Point) -> bool:
        return any(is_at_or_above(seen.point, point) for seen in self.of_this_run)

    def has_dropped(self, point: Point) -> bool:
        """Whether each of its readings at a concurrency is far under one at a lighter load."""
        if self.problem.is_open_loop or point not in self.repeats:
            return False
        lighter = (seen for seen in self.of_this_run if is_at_or_above(point, seen.point))
        return max(map(speed, lighter), default=-math.inf) - max(map(speed, self.repeats[point])) > SLOWDOWN

    def _is_outweighed(self, behind: Point) -> bool:
        """Whether the config has served that rate with room to spare, or twice."""
        above = (repeats for point, repeats in self.repeats.items() if is_at_or_above(point, behind))
        served = [seen for repeats in above for seen in repeats if not seen.inherited]
        is_sound = any(has_room(self.problem, seen) for seen in served) or sum(seen.confirming for seen in served) >= 2
        backlogs = [seen for seen in self.history if seen.fell_behind and seen.point == behind]
        is_final = self.problem.has_several_rates and any(seen.soak for seen in backlogs)  # as any soak that breaks is
        return is_sound and len(backlogs) < max(LASTING_BACKLOGS, len(served)) and not is_final

    @cached_property
    def _has_hint(self) -> bool:
        """Signs of other work that need no repeat: uneven windows, or a config that did far worse at no less load.

        These are only hints, since a model's own stall or cliff looks the same.
        """
        closed = [seen for seen in self.of_this_run if not seen.point.load[0].request_rate][-100:]
        speeds = [(seen.point, speed(seen)) for seen in closed]
        drops = (is_at_or_above(high, low) for (high, a), (low, b) in permutations(speeds, 2) if a < b - SLOWDOWN)
        is_uneven = any((seen.noise or 0) > UNEVEN for seen in closed)
        return is_uneven or any(drops) or any(self.was_served(seen.point) for seen in self.history if seen.fell_behind)


def is_at_or_above(point: Point, other: Point) -> bool:
    return point.candidate == other.candidate and space.is_at_least(point.load, other.load)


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


def averaged(repeats: Sequence[Observation], noise: Noise | None = None) -> Observation:
    """One observation for the successful repeats of a point, with their weights if the noise is known."""
    if len(repeats) == 1:
        return repeats[0]
    weights = [noise.weight(repeat) if noise else 1 for repeat in repeats]

    def mean(readings: Iterable[Readings]) -> Readings:
        values: defaultdict[Metric, list[tuple[float, float]]] = defaultdict(list)
        for reading, weight in zip(readings, weights, strict=True):
            for metric, value in reading.items():
                values[metric].append((value, weight))
        return {metric: _weighted_mean(pairs) for metric, pairs in values.items()}

    names = dict.fromkeys(name for repeat in repeats for name in repeat.members)
    errors = [weight * each.noise for each, weight in zip(repeats, weights, strict=True) if each.noise is not None]
    return replace(
        repeats[-1],
        readings=tuple(map(mean, zip(*(repeat.readings for repeat in repeats), strict=True))),
        members={name: mean(repeat.members.get(name, {}) for repeat in repeats) for name in names},
        noise=math.hypot(*errors) / sum(weights) if errors else None,
    )


def _weighted_mean(pairs: Sequence[tuple[float, float]]) -> float:
    """Equal values give exactly that value, which may lie on a bound."""
    values, weights = zip(*pairs, strict=True)
    return float(values[0] + fmean([value - values[0] for value in values], weights))
