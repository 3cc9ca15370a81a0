"""What the confirming readings say of a point, and whether two points were read under the same conditions."""

import math
from collections.abc import Sequence
from itertools import pairwise

from tritune.api.metrics import METRICS, Metric, Readings, Unit
from tritune.search.disturbance import fullness
from tritune.search.estimate import TAILS, Noise, floor
from tritune.search.evidence import Evidence, averaged
from tritune.search.problem import Point, Problem
from tritune.search.ranking import Rank, bounds, objective_shares, rank_key
from tritune.search.steps import Observation

SOAK_READINGS = 4
"""A soak's tail is as sure as the mean of this many short readings under a concurrency."""
WINDOW_STALL = 2
UNSHAKEN_READINGS = 5
"""On a noisy machine, of a baseline whose readings all agree."""
CALM_PAIRS = 4
"""Of neighbouring readings, for a point that was never seen both slowed and not."""
POISSON_TAIL_NOISE = 0.15
"""Of one long reading. Which bursts a schedule happens to hold matters more than the machine."""
AMPLE_SPARE, LEAST_SPARE = 0.12, 0.03
"""With less of its batches to spare, a server's queue builds and drains so slowly that a reading shows little of it."""


def is_set_by_rare_events(metric: Metric) -> bool:
    """A short reading may miss the stall that sets a tail, or the peak of the memory."""
    return metric in TAILS or METRICS[metric].unit is Unit.MEMORY


def with_stalls(soak: Observation) -> tuple[Readings, ...]:
    """Its figures, with the p99 of its worst window if that stalled.

    A stall that hits 1 % of a window's requests may hit 1 % of all: a soak holds too few stalls to tell.
    """
    worst = soak.worst_p99 or (0,) * len(soak.readings)
    return tuple(
        {**own, Metric.LATENCY_P99: p99} if p99 > WINDOW_STALL * own.get(Metric.LATENCY_P99, math.inf) else own
        for own, p99 in zip(soak.readings, worst, strict=True)
    )


def _poisson_noise(problem: Problem, seen: Observation, target: int, metric: Metric) -> float:
    """A request waits for the batch under way and then for its own. Only the rest of a tail is left to chance."""
    if (spare := max(1 - fullness(problem, seen, target), LEAST_SPARE)) < AMPLE_SPARE:
        return POISSON_TAIL_NOISE * AMPLE_SPARE / spare
    figures = seen.readings[target]
    by_chance = 1 - 2 * figures.get(Metric.COMPUTE_TIME, 0) / (figures.get(metric) or math.inf)
    return POISSON_TAIL_NOISE * min(3 * by_chance, 1)


class ConfirmedReadings:
    def __init__(self, evidence: Evidence) -> None:
        self.problem, self.evidence = evidence.problem, evidence
        self.noise = Noise(self.problem, evidence.repeats.values())
        self.in_order = [each for each in evidence.history if each.confirming and not each.failed]

    def taken(self, point: Point) -> list[Observation]:
        """Disturbed ones too."""
        return [each for each in self.in_order if each.point == point]

    def of(self, point: Point) -> list[Observation]:
        return [each for each in self.evidence.repeats.get(point, ()) if each.confirming]

    def soaks(self, point: Point) -> list[Observation]:
        """Those that its tail is published from. Of soaks that disagree on a limit, the others met an odd moment."""
        soaks = [each for each in self.of(point) if each.soak]
        within = [each for each in soaks if self.is_within_bounds(with_stalls(each))]
        if self._is_left_to_chance(point) and not self.evidence.is_noisy:
            return soaks
        return within if within and (self.evidence.is_noisy or 2 * len(within) > len(soaks)) else soaks

    def is_within_bounds(self, readings: Sequence[Readings]) -> bool:
        return not any(bound.violation(readings) for bound in bounds(self.problem))

    def figures(self, point: Point) -> tuple[Readings, ...]:
        """The mean of its readings. Tails and memory come from a soak, if there is one."""
        everything = averaged(self.of(point) or self.taken(point)).readings
        if not (soaks := self._tail_readings(point)):
            return everything
        return tuple(
            {**own, **{metric: value for metric, value in long.items() if is_set_by_rare_events(metric)}}
            for own, long in zip(everything, averaged(soaks).readings, strict=True)
        )

    def error(self, point: Point, target: int, metric: Metric) -> float:
        """The standard error of the log of one of its figures."""
        readings, soaks = self.of(point) or self.taken(point), self._tail_readings(point)
        if metric not in TAILS:
            return self.noise.of_mean(readings, target, metric)
        if self._is_left_to_chance(point):
            readings = soaks or readings
            scatter = Noise(self.problem, [readings]).scatter(target, metric)
            is_random = point.load[0].is_random
            least = _poisson_noise(self.problem, averaged(readings), target, metric) if is_random else 0
            return max(scatter, least) / math.sqrt(len(readings))
        if soaks:
            steadiness = max(floor(metric) / math.sqrt(SOAK_READINGS), *(each.noise or 0 for each in soaks))
            return steadiness / math.sqrt(len(soaks))
        return self.noise.of_mean(readings, target, metric)

    def rank(self, point: Point) -> Rank:
        return rank_key(self.problem, self.figures(point))

    def score_error(self, point: Point) -> float:
        """The errors of several objectives are added in full, since one slow moment moves them all."""
        shares = objective_shares(self.problem)
        return sum(abs(share) * self.error(point, target, metric) for target, metric, share in shares)

    def gain(self, point: Point, baseline: Point) -> tuple[float, float]:
        """The log of the confirmed gain, and its standard error."""
        error = math.hypot(self.score_error(point), self.score_error(baseline))
        return self.rank(point).score - self.rank(baseline).score, error

    def were_interleaved(self, one: Point, baseline: Point) -> bool:
        """Whether the readings that count of both points must have met the same machine.

        A disturbance outlasts a reading, so it cannot have slowed one alone between two that it spared. Where it
        comes too often for that, it shows in both points as slow readings beside fast ones that agree.
        """
        slowed = {each.point for each in self.evidence.disturbed}
        # A slowed reading takes longer, so a burst can fit it. A baseline that was always slowed would be no baseline.
        if self.evidence.is_noisy and baseline not in slowed and len(self.of(baseline)) < UNSHAKEN_READINGS:
            return False
        calm = [each.point if each in self.of(each.point) else None for each in self.in_order]
        triples = zip(calm, calm[1:], calm[2:], strict=False)
        if any(triple in ((one, baseline, one), (baseline, one, baseline)) for triple in triples):
            return True
        pairs = sum({*pair} == {one, baseline} for pair in pairwise(calm))
        return pairs >= (2 if {one, baseline} <= slowed else CALM_PAIRS)

    def _is_left_to_chance(self, point: Point) -> bool:
        """Its tail is set by which requests happen to meet: random arrivals, or an LLM's long prompts."""
        return point.load[0].is_random or self.problem.has_engine

    def _tail_readings(self, point: Point) -> list[Observation]:
        """Where it is left to chance, every confirming reading is long."""
        soaks = self.soaks(point)
        if soaks and self._is_left_to_chance(point):
            return [each for each in self.of(point) if not each.soak or each in soaks]
        return soaks
