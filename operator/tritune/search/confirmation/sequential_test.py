"""Fresh measurements of the winner and the baseline, for as long as the answer is in doubt."""

import math
from collections.abc import Sequence
from dataclasses import replace

from tritune.search.confirmation import limits
from tritune.search.confirmation.decision import Decision, Doubt, worth_having
from tritune.search.confirmation.doubts import doubt_of, second_try
from tritune.search.confirmation.limits import Standing
from tritune.search.confirmation.lineup import Lineup
from tritune.search.confirmation.readings import ConfirmedReadings, with_stalls
from tritune.search.confirmation.stalls import Stalls
from tritune.search.contenders import Contender
from tritune.search.disturbance import WORST_SLOWDOWN
from tritune.search.evidence import Evidence
from tritune.search.problem import Point
from tritune.search.ranking import PRICE_OF_SAFETY, SMALLEST_GAIN, beats
from tritune.search.steps import Confirm

MAX_PAIRS = 4
GAIN_ERRORS = 2.3
"""A gain must be this many standard errors times the root of MAX_PAIRS over the pairs (O'Brien and Fleming)."""
LEAST_GAIN_ERRORS = 3
"""And never fewer than this, since several rivals are each looked at many times."""
MAX_READINGS = 12
"""Of one point, while noise hides the answer. Those past MAX_PAIRS need room in the budget."""
CLEAR_LEAD = 0.2
"""One pair of readings is expected to confirm this much."""
TO_COUNT_STALLS = 3
"""How many times as long a soak lasts that must tell whether stalls hit 1 % of the requests."""


class Confirmation:
    def __init__(self, evidence: Evidence, contenders: Sequence[Contender], remaining: int) -> None:
        """`contenders` must rest on the search's measurements alone, so that they hold still while confirms arrive."""
        self.problem, self.evidence, self.contenders = evidence.problem, evidence, contenders
        self.readings = ConfirmedReadings(evidence)
        self._stalls = Stalls(self.readings)
        self._lineup = Lineup(self.readings, self._stalls)
        self._has_budget = remaining > len(self.readings.in_order)

    def next_step(self) -> Confirm | Decision:
        step = self._choose()
        if isinstance(step, Decision) and (again := second_try(self.evidence, step)):
            return Confirm(again)
        if isinstance(step, Confirm) or step.best is None or step.doubt:
            return step
        if doubt := doubt_of(self.readings, self._stalls, step.best, step):
            return replace(step, doubt=doubt)
        soaks = [each for each in self.readings.taken(step.best) if each.soak]
        # One soak holds too few stalls to show that they hit under 1 % of the requests.
        is_long = len(soaks) == 1 and (self._stalls.are_known or with_stalls(soaks[0]) != soaks[0].readings)
        standing = limits.standing(self.readings, step.best)
        if standing is Standing.NEEDS_SOAK or (is_long and standing is Standing.KEEPS and self._stalls.are_known):
            if len(soaks) >= limits.MAX_SOAKS:
                return replace(step, doubt=Doubt.LIMITS)
            return replace(step, soak_lengths=TO_COUNT_STALLS if is_long else 1)
        return Confirm(step.best) if self._is_near_the_pass_mark(step.best) else step

    def _is_near_the_pass_mark(self, point: Point) -> bool:
        mark = self.problem.pass_mark
        if mark is None or len(self.readings.taken(point)) >= MAX_PAIRS or self.evidence.has_failed(point):
            return False
        rank = self.readings.rank(point)
        return rank.keeps_constraints and abs(rank.score - mark) < GAIN_ERRORS * self.readings.score_error(point)

    def _choose(self) -> Confirm | Decision:
        others = [c for c in self.contenders if c.point.candidate != self.problem.baseline]
        own, own_misses = self._lineup.first([c for c in self.contenders if c.point.candidate == self.problem.baseline])
        rival, rival_misses = self._lineup.first(others)
        leads = rival is not None and (own is None or beats(rival.rank, own.rank, SMALLEST_GAIN))
        due = [contender.point for contender in (rival if leads else None, own) if contender]
        if self.problem.has_engine and own and rival:
            due = self._with_few_reloads(rival, own)
            if self._is_worth_more_readings(rival, own) and (again := self._read(own.point)):
                return again
        for point in due:
            if limits.standing(self.readings, point) is Standing.NEEDS_READING:
                return self._read_after_a_pause(point, due) or Decision(point, None, doubt=Doubt.GAIN)
        if own:
            step = self._challenge(
                own.point, [*([rival.point] if rival else []), *self._lineup.second_opinions(others)]
            )
            return replace(step, misses=tuple(rival_misses)) if isinstance(step, Decision) else step
        baseline = max(own_misses, key=self.readings.rank, default=None)
        if rival:
            won = Decision(rival.point, baseline)
            if baseline is None or not self._needs_interleaving(rival.point, baseline):
                return won
            return self._alternate(rival.point, baseline) or replace(won, doubt=Doubt.GAIN)
        return self._nearest_miss(own_misses + rival_misses, baseline)

    def _with_few_reloads(self, rival: Contender, own: Contender) -> list[Point]:
        """The one that is loaded first, or else the baseline, so that the winner is loaded for its checks."""
        is_loaded = self.evidence.history[-1].point.candidate == rival.point.candidate
        return [rival.point, own.point] if is_loaded else [own.point, rival.point]

    def _is_worth_more_readings(self, rival: Contender, own: Contender) -> bool:
        """A close call needs several pairs, so the baseline gets its readings while it is loaded."""
        is_close = abs(rival.rank.score - own.rank.score) < CLEAR_LEAD and not self._is_safer(rival.point)
        is_loaded = self.evidence.history[-1].point.candidate == own.point.candidate
        return is_loaded and len(self.readings.taken(own.point)) < (MAX_PAIRS if is_close else 2)

    def _is_safer(self, rival: Point) -> bool:
        overloading = {each.point.candidate for each in self.contenders if each.overloads}
        return self.problem.baseline in overloading and rival.candidate not in overloading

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
        if self._is_safer(rival):
            if gain > -PRICE_OF_SAFETY:
                return replace(won, is_safer=True)
            if gain + error < -PRICE_OF_SAFETY:
                return None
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
        may_be_noisy = self.evidence.may_be_noisy and not self._stalls.are_known
        return may_be_noisy and not self.readings.were_interleaved(rival, baseline)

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
