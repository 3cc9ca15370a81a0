"""Starting from an earlier run's readings, for as long as fresh ones bear them out.

A few old points are measured again. If all have changed by one factor, the other old readings are scaled by it and
the search goes on from them. If not, the model or the machine has changed in shape, and all are dropped.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from statistics import fmean

from tritune.api.metrics import METRICS, Metric, Readings, Unit
from tritune.search import estimate, space
from tritune.search.contenders import Contender, favourite
from tritune.search.evidence import Evidence
from tritune.search.problem import Point, Problem
from tritune.search.ranking import log
from tritune.search.steps import Observation
from tritune.search.strategies.auto import Auto
from tritune.search.strategies.engine import EngineSearch
from tritune.search.strategies.slow_batches import SlowBatches

AGREEMENT = 2.3
"""Standard errors by which a point's change may differ from that of the rest."""
_POWERS = {Unit.RATE: 1, Unit.TIME: -1}
"""Of the speed, by which a figure changes."""


class WarmStart:
    """Auto or an engine's search, with priors. They never reach the confirmation, so none is published."""

    def __init__(
        self, evidence: Evidence, priors: Sequence[Observation], strategy: Callable[[Evidence], Auto | EngineSearch]
    ) -> None:
        self.problem, self._own = evidence.problem, evidence
        slow = SlowBatches(evidence)
        self._priors = [each for each in _usable(self.problem, priors) if not slow.ruling_out(each.point.candidate)]
        kept = carried_over(self.problem, self._priors, evidence.history)
        self._is_warm = bool(kept) and not evidence.may_be_noisy
        self.evidence = Evidence(self.problem, [*kept, *evidence.history]) if self._is_warm else evidence
        self._strategy, self._strategy_for = strategy(self.evidence), strategy
        self.failures, self.ending = self._strategy.failures, self._strategy.ending

    def next_point(self) -> Point | None:
        if not self._is_warm:
            return self._strategy.next_point()
        return self._unread(self._anchors()) or self._strategy.next_point() or self._unread(self._favourites())

    def contenders(self) -> list[Contender]:
        return self._contenders

    @cached_property
    def _contenders(self) -> list[Contender]:
        return self._strategy.contenders()

    def _unread(self, points: Iterator[Point]) -> Point | None:
        return next((p for p in points if p not in self._own.repeats and not self._own.has_failed(p)), None)

    def _anchors(self) -> Iterator[Point]:
        """The baseline, the largest losers and the winner: where the fixed time, a cliff or the cores would show.

        An engine's losers would each cost a reload, and its winner shows as much under its highest load.
        """
        problem, known = self.problem, self._strategy_for(Evidence(self.problem, self._priors)).contenders()
        own = [each for each in known if each.point.candidate == problem.baseline]
        if own:
            yield favourite(problem, own).point
        if len(own) == len(known):
            return
        winner = favourite(problem, [each for each in known if each not in own]).point
        ranked = [each.point for each in sorted(known, key=lambda each: each.rank, reverse=True)]
        rivals = [point for point in ranked if (point.candidate == winner.candidate) == problem.has_engine]
        for size in (_load,) if problem.has_engine else (_batches, _instances):
            largest = max(rivals, key=lambda point: size(problem, point), default=None)
            if largest and size(problem, largest) > size(problem, winner):
                yield largest
        yield winner

    def _favourites(self) -> Iterator[Point]:
        """So that a prior's error does not choose the config."""
        if self._contenders and not self.problem.has_engine:
            point = favourite(self.problem, self._contenders).point
            if all(read.candidate != point.candidate for read in self._own.repeats):
                yield point


def carried_over(problem: Problem, priors: Sequence[Observation], history: Sequence[Observation]) -> list[Observation]:
    """The priors that `history` has not measured again, at its speed. None if it has ever contradicted them."""
    old = {each.point: each for each in priors}
    pairs: list[tuple[Observation, Observation]] = []
    for seen in (seen for seen in history if seen.point in old and not seen.confirming):
        if seen.failed or not _agree(problem, pairs := [*pairs, (old[seen.point], seen)]):
            return []
    read = {seen.point for _, seen in pairs}
    return [_scaled(each, pairs) for each in priors if each.point not in read]


def _usable(problem: Problem, priors: Sequence[Observation]) -> list[Observation]:
    """An old failure is left out, since new files or hardware may have mended it."""
    needed = {Metric.THROUGHPUT, *problem.metrics}
    whole = (each for each in priors if not each.failed and all(needed <= own.keys() for own in each.readings))
    found = Evidence(problem, whole).eligible
    return found if len({each.point.candidate for each in found}) > 1 else []


def _load(problem: Problem, point: Point) -> float:
    return sum(traffic.concurrency * traffic.rows for traffic in point.load)


def _batches(problem: Problem, point: Point) -> float:
    """The items that an instance gets at once."""
    items = _load(problem, point)
    pairs = zip(problem.configs, point.candidate, strict=True)
    return sum(min(space.largest_batch(c, s), items / space.instances(problem, s)) for c, s in pairs)


def _instances(problem: Problem, point: Point) -> float:
    requests = sum(traffic.concurrency for traffic in point.load)
    return sum(min(space.instances(problem, settings), requests) for settings in point.candidate)


def _change(pairs: Sequence[tuple[Observation, Observation]], target: int, metric: Metric) -> float:
    """In logs. Rates and times follow the throughput, which is the least noisy."""
    power = _POWERS.get(METRICS[metric].unit)
    changes = list(_changes(pairs, target, Metric.THROUGHPUT if power else metric))
    return (power or 1) * fmean(changes) if changes else 0


def _changes(pairs: Sequence[tuple[Observation, Observation]], target: int, metric: Metric) -> Iterator[float]:
    for before, now in ((old.readings[target], new.readings[target]) for old, new in pairs):
        if metric in before and metric in now:
            yield log(now[metric]) - log(before[metric])


def _agree(problem: Problem, pairs: Sequence[tuple[Observation, Observation]]) -> bool:
    return all(
        abs(change - _change(pairs, target, metric)) <= AGREEMENT * math.sqrt(2) * _noise(metric)
        for target in range(len(problem.targets))
        for metric in (Metric.THROUGHPUT, *problem.metrics)
        for change in _changes(pairs, target, metric)
    )


def _noise(metric: Metric) -> float:
    """A time is held against the throughput's change, so it has that noise too."""
    return estimate.floor(metric) + (estimate.SPEED_NOISE if METRICS[metric].unit is Unit.TIME else 0)


def _scaled(prior: Observation, pairs: Sequence[tuple[Observation, Observation]]) -> Observation:
    def scaled(target: int, readings: Readings) -> Readings:
        return {metric: value * math.exp(_change(pairs, target, metric)) for metric, value in readings.items()}

    return Observation(prior.point, tuple(scaled(*each) for each in enumerate(prior.readings)), inherited=True)
