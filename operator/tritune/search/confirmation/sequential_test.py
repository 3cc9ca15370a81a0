"""Fresh measurements of the winner and the baseline, for as long as the answer is in doubt."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from tritune.search.confirmation.contenders import Contender, favourite, successors
from tritune.search.evidence import Evidence, averaged
from tritune.search.noise import Noise
from tritune.search.problem import Point
from tritune.search.ranking import Rank, beats, bounds, rank_key
from tritune.search.steps import Confirm, Observation

SMALLEST_GAIN = math.log(1.03)
"""Less is not worth a change of config, however sure it is."""
MAX_PAIRS = 4
GAIN_ERRORS = 2.3
"""Standard errors by which the last pair must show a gain. Earlier pairs need more (O'Brien and Fleming's rule)."""
MAX_LIMIT_READINGS = 3
"""Confirms of one point that may be spent on whether it keeps the constraints."""
LIMIT_TOLERANCE = 0.05
"""A winner's confirmed figures keep every bound, and we are also sure that the truth is at most this far past one."""
MAX_CONTENDERS = 6
"""For each of the baseline and its rival."""


@dataclass(frozen=True)
class Decision:
    best: Point | None
    """The winner, the baseline, or the nearest miss."""
    baseline: Point | None
    rival: Point | None = None
    """A config that was confirmed and was no better than the baseline."""


class Confirmation:
    def __init__(self, evidence: Evidence, contenders: Sequence[Contender]) -> None:
        """`contenders` must rest on the search's measurements alone, so that they hold still while confirms arrive."""
        self.problem, self.evidence, self.contenders = evidence.problem, evidence, contenders
        self.noise = Noise(self.problem, evidence.repeats.values())

    def confirms(self, point: Point) -> list[Observation]:
        return [observation for observation in self.evidence.repeats.get(point, ()) if observation.confirming]

    def rank(self, point: Point) -> Rank:
        return rank_key(self.problem, averaged(self.confirms(point)).readings)

    def gain(self, point: Point, baseline: Point) -> tuple[float, float]:
        """The log of the confirmed gain, and its standard error."""
        error = math.hypot(*(self.noise.of_score(self.confirms(each)) for each in (point, baseline)))
        return self.rank(point).score - self.rank(baseline).score, error

    def next_step(self) -> Confirm | Decision:
        step = self._choose()
        if isinstance(step, Decision) and step.best and self._is_near_the_pass_mark(step.best):
            return Confirm(step.best)
        return step

    def _is_near_the_pass_mark(self, point: Point) -> bool:
        confirms, mark = self.confirms(point), self.problem.pass_mark
        if mark is None or len(confirms) >= MAX_PAIRS or self.evidence.has_failed(point):
            return False
        rank = self.rank(point)
        return rank.keeps_constraints and abs(rank.score - mark) < GAIN_ERRORS * self.noise.of_score(confirms)

    def _choose(self) -> Confirm | Decision:
        is_baseline = {c.point: c.point.candidate == self.problem.baseline for c in self.contenders}
        own, own_misses = self._standing([c for c in self.contenders if is_baseline[c.point]])
        rival, rival_misses = self._standing([c for c in self.contenders if not is_baseline[c.point]])
        if own and rival and not beats(rival.rank, own.rank, SMALLEST_GAIN):
            rival = None
        for contender in filter(None, (rival, own)):
            if self._keeps_constraints(contender.point) is None:
                return Confirm(contender.point)
        if own and rival:
            return self._compare(rival.point, own.point)
        if own:
            return Decision(own.point, own.point)
        baseline = max(own_misses, key=self.rank, default=None)
        if rival:
            return Decision(rival.point, baseline)
        return Decision(max(own_misses + rival_misses, key=self.rank, default=None), baseline)

    def _standing(self, contenders: list[Contender]) -> tuple[Contender | None, list[Point]]:
        """The first contender that no confirm has struck out, and the points that broke a constraint before it."""
        misses: list[Point] = []
        tried: set[Point] = set()
        while contenders and len(tried) < MAX_CONTENDERS:
            contender = favourite(self.problem, contenders)
            point = contender.point
            if misses and not contender.rank.keeps_constraints:
                break
            if point in tried or self.evidence.has_failed(point):
                contenders = [c for c in contenders if c.point != point and not self.evidence.has_failed(c.point)]
            elif self._keeps_constraints(point) is False:
                contenders = successors(self.problem, contenders, contender, self.confirms(point), len(misses))
                misses.append(point)
            else:
                return contender, misses
            tried.add(point)
        return None, misses

    def _keeps_constraints(self, point: Point) -> bool | None:
        """None while it is in doubt."""
        confirms, repeats = self.confirms(point), self.evidence.repeats.get(point, [])
        if not confirms:
            return None
        confirmed, overall = averaged(confirms).readings, averaged(repeats).readings
        broken = [bound for bound in bounds(self.problem) if bound.violation(confirmed)]
        # perf_analyzer would send the same arrivals again, so under Poisson's one long reading has to do.
        if len(confirms) >= (1 if point.load[0].arrivals == "Poisson" else MAX_LIMIT_READINGS):
            return not broken
        if broken:
            clear = any(-b.room(confirmed) > self.noise.of_mean(confirms, b.target, b.metric) for b in broken)
            return False if clear else None
        sure = all(
            bound.room(overall) + LIMIT_TOLERANCE > 2 * self.noise.of_mean(repeats, bound.target, bound.metric)
            for bound in bounds(self.problem)
        )
        return True if sure and len(repeats) > 1 else None

    def _compare(self, rival: Point, baseline: Point) -> Confirm | Decision:
        won, kept = Decision(rival, baseline), Decision(baseline, baseline, rival)
        if (lead := self.rank(rival).completeness - self.rank(baseline).completeness) != 0:
            return won if lead > 0 else kept
        counts = {point: len(self.confirms(point)) for point in (rival, baseline)}
        pairs = min(counts.values())
        gain, error = self.gain(rival, baseline)
        # Half of the smallest gain may come from nothing but the choice among the baseline's loads that tie.
        if gain > max(SMALLEST_GAIN, SMALLEST_GAIN / 2 + GAIN_ERRORS * math.sqrt(max(MAX_PAIRS / pairs, 1)) * error):
            return won
        if pairs >= MAX_PAIRS or gain + error / 2 < SMALLEST_GAIN:
            return kept
        # In the order A B B A, which cancels a steady drift and halves the config loads.
        last = self.evidence.history[-1].point
        return Confirm(min(counts, key=lambda point: (counts[point], point != last)))
