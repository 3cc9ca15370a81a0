"""Which figures are better, as a total order."""

import math
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import NamedTuple

from tritune.api.goals import Constraint
from tritune.api.metrics import GROWS_WITH_LOAD, Metric, Readings
from tritune.search.problem import Problem

SMALLEST_FIGURE = 1e-3
"""Status rounds to this, so anything less counts as this much."""
MUCH_LESS_LOAD = 0.75
"""A share of the load, and so of the latency, for which a little throughput is given up."""
SMALLEST_GAIN = math.log(1.03)
"""Less is not worth a change of config, however sure it is."""
PRICE_OF_SAFETY = math.log(1.05)
"""What an LLM's config may lose and still be the better one, if it alone keeps its pace under overload."""


class Rank(NamedTuple):
    """Greater is better."""

    keeps_constraints: bool
    nearness: float
    """Minus the sum of the relative violations."""
    completeness: int
    """Minus the number of objectives that could not be measured."""
    score: float
    """The weighted mean of the objectives' signed logarithms: a difference of scores is the log of a gain."""


class Bound(NamedTuple):
    """One side of a constraint."""

    target: int
    metric: Metric
    limit: float
    is_upper: bool

    def violation(self, readings: Sequence[Readings]) -> float:
        """As a share of the limit; 0 if it is kept."""
        value = readings[self.target].get(self.metric, math.nan)
        if not math.isfinite(value):
            return math.inf
        return max(value - self.limit if self.is_upper else self.limit - value, 0) / max(self.limit, SMALLEST_FIGURE)

    def room(self, readings: Sequence[Readings]) -> float:
        """The log of the factor by which it is kept; negative if it is broken."""
        if self.metric not in readings[self.target]:
            return -math.inf
        room = log(self.limit) - log(readings[self.target][self.metric])
        return room if self.is_upper else -room


def log(figure: float) -> float:
    return math.log(max(figure, SMALLEST_FIGURE))


def bounds(problem: Problem) -> list[Bound]:
    return [
        bound
        for index, target in enumerate(problem.targets)
        for constraint in target.constraints
        for bound in _sides(index, constraint)
    ]


def limits_the_load(problem: Problem) -> bool:
    """Whether the goal itself keeps a result from being stated at any load past saturation."""
    return problem.is_open_loop or any(metric in GROWS_WITH_LOAD for metric in problem.metrics)


@lru_cache(maxsize=1024)
def _sides(target: int, constraint: Constraint) -> tuple[Bound, ...]:
    sides = (constraint.lowest, False), (constraint.highest, True)
    return tuple(Bound(target, constraint.metric, limit, is_upper) for limit, is_upper in sides if limit is not None)


def objective_shares(problem: Problem) -> Iterator[tuple[int, Metric, float]]:
    """Target, metric and signed weight of each objective. The weights' sizes add up to 1."""
    all_targets = sum(target.weight for target in problem.targets)
    for index, target in enumerate(problem.targets):
        all_objectives = sum(objective.weight for objective in target.objectives)
        for objective in target.objectives:
            share = target.weight / all_targets * objective.weight / all_objectives
            yield index, objective.metric, share if objective.maximizes else -share


def rank_key(problem: Problem, readings: tuple[Readings, ...]) -> Rank:
    if not readings:
        return Rank(False, -math.inf, -sum(len(target.objectives) for target in problem.targets) - 1, 0)
    violation = sum(bound.violation(readings) for bound in bounds(problem))
    missing, score = 0, 0.0
    for target, metric, share in objective_shares(problem):
        if math.isfinite(value := readings[target].get(metric, math.nan)):
            score += share * log(value)
        else:
            missing += 1
    return Rank(violation == 0, -violation, -missing, score)


def meets_constraints(problem: Problem, readings: tuple[Readings, ...]) -> bool:
    return rank_key(problem, readings).keeps_constraints


def beats(rank: Rank, other: Rank, by: float) -> bool:
    """Whether it is better by more than the share `by`, in the first respect in which the two differ."""
    if rank.keeps_constraints != other.keeps_constraints:
        return rank.keeps_constraints
    if not rank.keeps_constraints:
        return rank.nearness > other.nearness + by * min(1 - rank.nearness, 1 - other.nearness)
    return (rank.completeness, rank.score) > (other.completeness, other.score + by)


def memory_of(readings: Sequence[Readings]) -> Metric:
    return Metric.GPU_MEMORY if any(figures.get(Metric.GPU_MEMORY) for figures in readings) else Metric.HOST_MEMORY
