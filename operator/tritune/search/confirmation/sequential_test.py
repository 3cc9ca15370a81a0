"""Fresh measurements of the winner and the baseline, for as long as the answer is in doubt."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto

from tritune.search import space
from tritune.search.confirmation import limits
from tritune.search.confirmation.contenders import Contender, below_a_backlog, favourite, successors
from tritune.search.confirmation.limits import Standing
from tritune.search.confirmation.readings import ConfirmedReadings
from tritune.search.disturbance import WORST_SLOWDOWN
from tritune.search.evidence import Evidence
from tritune.search.noise import TAILS
from tritune.search.problem import Point, Problem
from tritune.search.ranking import beats, objective_shares, rank_key
from tritune.search.steps import Confirm

SMALLEST_GAIN = math.log(1.03)
"""Less is not worth a change of config, however sure it is."""
WORTH_HAVING = math.log(1.10)
"""The baseline is kept only if a gain of this much is ruled out."""
WORTH_HAVING_IN_A_TAIL = math.log(1.35)
"""Under Poisson arrivals, a tail latency moves by less than this from one minute to the next."""
MAX_PAIRS = 4
GAIN_ERRORS = 2.3
"""A gain must be this many standard errors times the root of MAX_PAIRS over the pairs (O'Brien and Fleming)."""
LEAST_GAIN_ERRORS = 3
"""And never fewer than this, since several rivals are each looked at many times."""
MAX_READINGS = 12
"""Of one point, while noise hides the answer. Those past MAX_PAIRS need room in the budget."""
MAX_CONTENDERS = 6
"""For each of the baseline and its rival."""


class Doubt(Enum):
    GAIN = auto()
    LIMITS = auto()


@dataclass(frozen=True)
class Decision:
    best: Point | None
    """The winner, the baseline, or the nearest miss."""
    baseline: Point | None
    rival: Point | None = None
    """The best config that was confirmed and was no better than the baseline."""
    doubt: Doubt | None = None
    """What the readings could not settle."""
    needs_soak: bool = False
    misses: tuple[Point, ...] = ()
    """Of other configs: the points that broke a constraint when they were measured again."""


def worth_having(problem: Problem) -> float:
    random = (target.arrivals == "Poisson" for target in problem.targets)
    share = sum(abs(share) for _, metric, share in objective_shares(problem) if metric in TAILS) * any(random)
    return WORTH_HAVING + share * (WORTH_HAVING_IN_A_TAIL - WORTH_HAVING)


class Confirmation:
    def __init__(self, evidence: Evidence, contenders: Sequence[Contender], remaining: int) -> None:
        """`contenders` must rest on the search's measurements alone, so that they hold still while confirms arrive."""
        self.problem, self.evidence, self.contenders = evidence.problem, evidence, contenders
        self.readings = ConfirmedReadings(evidence)
        self._has_budget = remaining > len(self.readings.in_order)

    def next_step(self) -> Confirm | Decision:
        step = self._choose()
        if isinstance(step, Decision) and (again := self._second_try(step)):
            return Confirm(again)
        if isinstance(step, Confirm) or step.best is None or step.doubt:
            return step
        if self._may_rest_on_a_bad_moment(step.best, step.baseline):
            return replace(step, doubt=Doubt.GAIN)
        if limits.standing(self.readings, step.best) is Standing.NEEDS_SOAK:
            soaks = sum(each.soak for each in self.readings.taken(step.best))
            return replace(step, needs_soak=True) if soaks < limits.MAX_SOAKS else replace(step, doubt=Doubt.LIMITS)
        return Confirm(step.best) if self._is_near_the_pass_mark(step.best) else step

    def _second_try(self, decision: Decision) -> Point | None:
        """A config that fell behind at every rate must do so again, now, before the verdict may rest on that."""
        history, own = self.evidence.history, self.problem.baseline
        working = {mean.point.candidate for mean in self.evidence.eligible} | self.evidence.failed_configs.keys()
        behind = [seen.point for seen in history if seen.fell_behind and seen.point.candidate not in working]
        behind = [point for point in behind if space.has_load(self.problem, point)]
        is_won = decision.best is not None and decision.best.candidate != own
        rival = next((point.candidate for point in behind if point.candidate != own), None)
        for candidate in (own, None if is_won else rival):
            points = [point for point in behind if point.candidate == candidate]
            tries = sum(seen.confirming and seen.point in points for seen in history)
            if points and tries < (MAX_PAIRS if self.evidence.may_be_noisy else 1):
                return min(points, key=lambda point: sum(traffic.level for traffic in point.load))
        return None

    def _may_rest_on_a_bad_moment(self, best: Point, baseline: Point | None) -> bool:
        """The search found each config's best load by readings that it did not repeat."""
        if not self.evidence.is_noisy or self.problem.check_only or not self.readings.rank(best).keeps_constraints:
            return False
        if self.problem.has_several_rates:  # one burst can have halved a config's rate
            return baseline is None or self.readings.gain(best, baseline)[0] < math.log(WORST_SLOWDOWN)
        # A config that is faster and broke a limit may keep it under a load that was read in a burst.
        others = (mean for mean in self.evidence.eligible if mean.point.candidate != self.problem.baseline)
        ranks = (rank_key(self.problem, mean.readings) for mean in others)
        enough = self.readings.rank(best).score + worth_having(self.problem)
        return best == baseline and any(not rank.keeps_constraints and rank.score > enough for rank in ranks)

    def _is_near_the_pass_mark(self, point: Point) -> bool:
        mark = self.problem.pass_mark
        if mark is None or len(self.readings.taken(point)) >= MAX_PAIRS or self.evidence.has_failed(point):
            return False
        rank = self.readings.rank(point)
        return rank.keeps_constraints and abs(rank.score - mark) < GAIN_ERRORS * self.readings.score_error(point)

    def _choose(self) -> Confirm | Decision:
        others = [c for c in self.contenders if c.point.candidate != self.problem.baseline]
        own, own_misses = self._standing([c for c in self.contenders if c.point.candidate == self.problem.baseline])
        rival, rival_misses = self._standing(others)
        leads = rival is not None and (own is None or beats(rival.rank, own.rank, SMALLEST_GAIN))
        due = [contender.point for contender in (rival if leads else None, own) if contender]
        for point in due:
            if limits.standing(self.readings, point) is Standing.NEEDS_READING:
                return self._read_after_a_pause(point, due) or Decision(point, None, doubt=Doubt.GAIN)
        if own:
            step = self._challenge(own.point, [*([rival.point] if rival else []), *self._second_opinions(others)])
            return replace(step, misses=tuple(rival_misses)) if isinstance(step, Decision) else step
        baseline = max(own_misses, key=self.readings.rank, default=None)
        if rival:
            won = Decision(rival.point, baseline)
            if baseline is None or not self._needs_interleaving(rival.point, baseline):
                return won
            return self._alternate(rival.point, baseline) or replace(won, doubt=Doubt.GAIN)
        return self._nearest_miss(own_misses + rival_misses, baseline)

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
                lower = [below_a_backlog(self.problem, contender)] if self.problem.has_several_rates else []
                left = (c for c in (*contenders, *lower) if c.point not in (point, *tried))
                contenders = [c for c in left if not self.evidence.has_failed(c.point)]
            elif limits.standing(self.readings, point) is Standing.BREAKS:
                worst = [limits.at_worst(self.readings, point)]
                contenders = successors(self.problem, contenders, contender, worst, len(misses))
                misses.append(point)
            else:
                return contender, misses
            tried.add(point)
        return None, misses

    def _second_opinions(self, others: Sequence[Contender]) -> list[Point]:
        """The search may have read its best hopes while the machine was busy: its first config, and its largest."""
        best = {c.point.candidate: c.point for c in sorted(others, key=lambda c: c.rank)}
        working = [seen.point.candidate for seen in self.evidence.history if seen.point.candidate in best]
        working = [candidate for candidate in working if not self.evidence.has_failed(best[candidate])]
        if not working:
            return []
        largest = max(working, key=lambda each: sum(s.batch_limit * space.instances(self.problem, s) for s in each))
        return [best[working[0]], best[largest]]

    def _challenge(self, baseline: Point, rivals: Sequence[Point]) -> Confirm | Decision:
        """The baseline is kept only if every rival is shown to be no better."""
        beaten = []
        for rival in dict.fromkeys(rivals):
            standing = limits.standing(self.readings, rival)
            if not self.readings.taken(rival):
                return Confirm(rival)
            if not self.readings.of(rival) or self._needs_interleaving(rival, baseline):
                return self._alternate(rival, baseline) or Decision(rival, baseline, doubt=Doubt.GAIN)
            if standing is Standing.BREAKS:
                continue
            step = self._compare(rival, baseline)
            if isinstance(step, Decision) and standing is Standing.NEEDS_READING:
                return self._read(rival) or replace(step, doubt=Doubt.LIMITS)
            if step:
                return step
            beaten.append(rival)
        return Decision(baseline, baseline, max(beaten, key=self.readings.rank, default=None))

    def _compare(self, rival: Point, baseline: Point) -> Confirm | Decision | None:
        """None if the rival is no better."""
        readings, won = self.readings, Decision(rival, baseline)
        if readings.soaks(baseline) and not readings.soaks(rival):
            # The soak holds stalls that the rival's short readings may have missed.
            readings = ConfirmedReadings(Evidence(self.problem, (e for e in self.evidence.history if not e.soak)))
            readings = readings if readings.of(baseline) and readings.of(rival) else self.readings
        if (lead := readings.rank(rival).completeness - readings.rank(baseline).completeness) != 0:
            return won if lead > 0 else None
        pairs = min(len(readings.of(point)) for point in (rival, baseline))
        gain, error = readings.gain(rival, baseline)
        errors = max(GAIN_ERRORS * math.sqrt(MAX_PAIRS / pairs), LEAST_GAIN_ERRORS)
        # Half of the smallest gain may come from nothing but the choice among the baseline's loads that tie.
        if gain > max(SMALLEST_GAIN, SMALLEST_GAIN / 2 + errors * error):
            # A point that was read only once may have been read in a bad moment.
            return Confirm(baseline) if len(readings.taken(baseline)) == self._count(baseline) == 1 else won
        if gain + limits.SURE_ERRORS * error < worth_having(self.problem) and (
            pairs >= MAX_PAIRS or gain + error / 2 < SMALLEST_GAIN
        ):
            return None
        if self.evidence.is_noisy:
            return self._alternate(rival, baseline) or replace(won, doubt=Doubt.GAIN)
        # In the order A B B A, which cancels a steady drift and halves the reloads.
        last = self.readings.in_order[-1].point
        behind = min((rival, baseline), key=lambda point: (len(self.readings.taken(point)), point != last))
        return self._read(behind) or replace(won, doubt=Doubt.GAIN)

    def _count(self, point: Point) -> int:
        return sum(seen.point == point for seen in self.evidence.history)

    def _nearest_miss(self, misses: Sequence[Point], baseline: Point | None) -> Confirm | Decision:
        nearest = max(misses, key=self.readings.rank, default=None)
        if nearest is None:
            return Decision(None, None)
        # The lightest load has the best chance, so a slow reading of it alone must not decide.
        lightest = min(self.contenders, key=lambda contender: sum(t.level for t in contender.point.load)).point
        if not self.readings.taken(lightest) and not self.evidence.has_failed(lightest):
            return Confirm(lightest)
        rank = self.readings.rank(nearest)
        is_unsure = rank.keeps_constraints or (self.evidence.is_noisy and 1 - rank.nearness < WORST_SLOWDOWN)
        return Decision(nearest, baseline, doubt=Doubt.LIMITS if is_unsure else None)

    def _needs_interleaving(self, rival: Point, baseline: Point) -> bool:
        return self.evidence.may_be_noisy and not self.readings.were_interleaved(rival, baseline)

    def _alternate(self, rival: Point, baseline: Point) -> Confirm | None:
        if self.readings.in_order[-1].point == rival:
            return Confirm(baseline)
        return self._read(rival)

    def _read_after_a_pause(self, point: Point, others: Sequence[Point]) -> Confirm | None:
        """Straight after a disturbed reading, the next would be too. Another point shows when that has passed."""
        last = [seen for seen in self.evidence.history[-1:] if seen.point == point]
        if last and last[0] in self.evidence.disturbed and self._read(point):
            return next(filter(None, (self._read(other) for other in others if other != point)), Confirm(point))
        return self._read(point)

    def _read(self, point: Point) -> Confirm | None:
        """None if it may not be read again."""
        count = len(self.readings.taken(point))
        return Confirm(point) if count < MAX_PAIRS or (count < MAX_READINGS and self._has_budget) else None
