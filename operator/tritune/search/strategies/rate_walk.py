"""The walk to one config's best request rate, for Auto. Colocated targets move together."""

import math

from tritune.api.metrics import GROWS_WITH_LOAD, RATES
from tritune.search import space
from tritune.search.evidence import Evidence
from tritune.search.problem import Load, Point, Problem
from tritune.search.ranking import Rank, beats, bounds, objective_shares, rank_key
from tritune.search.strategies.sweep import CLEAR_BREACH, FINEST_SPLIT, PROGRESS

STEP_UP = 1.2
STEP_DOWN = 1.4
MOST_RATES = 10


def seeks_rate(problem: Problem) -> bool:
    return any(metric in RATES and share > 0 for _, metric, share in objective_shares(problem))


def snapped(problem: Problem, load: Load) -> Load:
    return tuple(t.at(space.nearest_level(target, t.level)) for target, t in zip(problem.targets, load, strict=True))


def moved(problem: Problem, load: Load, factor: float) -> Load:
    """Listed rates move to the next one, whatever the factor."""
    levels = []
    for target, traffic in zip(problem.targets, load, strict=True):
        level, listed = traffic.level, target.levels.values
        if not target.levels.listed:
            levels.append(level * factor)
        elif factor > 1:
            levels.append(min((rate for rate in listed if rate > level), default=level))
        else:
            levels.append(max((rate for rate in listed if rate < level), default=level))
    return snapped(problem, tuple(traffic.at(level) for traffic, level in zip(load, levels, strict=True)))


class RateWalk:
    """Takes the rank to have one peak over the rates, and closes in on it."""

    def __init__(self, evidence: Evidence, start: Point, *, can_keep_limits: bool = False) -> None:
        """`can_keep_limits` if the config has kept them under another kind of load."""
        self.problem, self.evidence, self.start = evidence.problem, evidence, start
        self.can_keep_limits = can_keep_limits
        tried = {
            seen.point.load
            for seen in evidence.history
            if seen.point.candidate == start.candidate
            and _sizes(seen.point.load) == _sizes(start.load)
            and space.has_load(self.problem, seen.point)
        }
        self.loads = sorted(tried, key=lambda load: (_height(load), [traffic.level for traffic in load]))

    def next_point(self) -> Point | None:
        if len(self.loads) >= MOST_RATES or self.start.candidate in self.evidence.failed_configs:
            return None
        points = (Point(self.start.candidate, load) for load in self._wanted() if load not in self.loads)
        return next((point for point in points if not self.evidence.has_failed(point)), None)

    def _wanted(self) -> list[Load]:
        if not self.loads:
            return [self.start.load, moved(self.problem, self.start.load, 1 / STEP_DOWN)]
        ranks = list(map(self._rank, self.loads))
        # Noise can make a higher rate the nearest miss, but only a lower one can mend it.
        place = 0 if all(map(self._is_too_high, self.loads)) else ranks.index(max(ranks))
        best, rank = self.loads[place], ranks[place]
        too_high = self._is_too_high(best)
        # Less load lowers latency and nothing else.
        only_rate = all(metric in RATES for _, metric, _ in objective_shares(self.problem))
        wanted = []
        if not too_high and (seeks_rate(self.problem) or not rank.keeps_constraints):
            above = self.loads[place + 1 : place + 2]
            wanted += self._between(best, above[0]) if above else [moved(self.problem, best, self._step(STEP_UP))]
        if too_high or not only_rate:
            if place:
                wanted += self._between(self.loads[place - 1], best)
            elif self._pays_to_go_lower(ranks):
                wanted.append(moved(self.problem, best, 1 / self._step(STEP_DOWN)))
        return wanted

    def _step(self, first: float) -> float:
        """Longer with each that was not enough."""
        return float(first ** min(len(self.loads), 4))

    def _pays_to_go_lower(self, ranks: list[Rank]) -> bool:
        """Low rates are slow to measure, so it ends where latency has stopped falling."""
        if len(ranks) == 1 or not math.isfinite(ranks[1].nearness):
            return True
        may_yet_keep = not ranks[0].keeps_constraints and (self.can_keep_limits or -ranks[0].nearness < CLEAR_BREACH)
        return may_yet_keep or beats(ranks[0], ranks[1], PROGRESS)

    def _between(self, low: Load, high: Load) -> list[Load]:
        middle = tuple(ours.at(math.sqrt(ours.level * theirs.level)) for ours, theirs in zip(low, high, strict=True))
        if all(target.levels.listed for target in self.problem.targets):
            return [snapped(self.problem, middle), moved(self.problem, low, STEP_UP)]
        return [snapped(self.problem, middle)] if _height(high) - _height(low) > math.log(FINEST_SPLIT) else []

    def _rank(self, load: Load) -> Rank:
        point = Point(self.start.candidate, load)
        return rank_key(self.problem, () if self.evidence.has_failed(point) else self.evidence.means[point].readings)

    def _is_too_high(self, load: Load) -> bool:
        point = Point(self.start.candidate, load)
        return self.evidence.has_failed(point) or any(
            bound.is_upper and bound.metric in GROWS_WITH_LOAD and bound.violation(self.evidence.means[point].readings)
            for bound in bounds(self.problem)
        )


def _sizes(load: Load) -> list[int]:
    return [traffic.client_batch_size for traffic in load]


def _height(load: Load) -> float:
    return sum(math.log(traffic.level) for traffic in load) / len(load)
