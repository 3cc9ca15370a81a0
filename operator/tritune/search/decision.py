"""The sequential test: the winner and the baseline are measured in pairs for as long as the answer is in doubt."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto
from functools import cache, partial

from tritune.api.metrics import Metric
from tritune.search import space
from tritune.search.confirmed import Confirmed, Standing
from tritune.search.contenders import Contender, line_up
from tritune.search.estimate import OUTSIDE, SLOWDOWN, TAILS, WORST_SLOWDOWN, Posterior
from tritune.search.evidence import Evidence
from tritune.search.problem import Point, Problem
from tritune.search.ranking import PRICE_OF_SAFETY, SMALLEST_GAIN, beats, log, objective_shares
from tritune.search.second_looks import SecondLooks
from tritune.search.steps import Confirm, Observation

WORTH_HAVING = math.log(1.10)
"""The baseline is kept only if a gain of this much is ruled out."""
WORTH_HAVING_IN_A_TAIL = math.log(1.35)
"""Under Poisson arrivals, a tail latency moves by less than this from one minute to the next."""
SMALLEST_GAIN_IN_A_RATE = math.log(1.06)
"""The tails at two rates that are nearer than this cannot be told apart."""
FALSE_GAIN = 0.001
"""The chance of no real gain that a winner may have. It is far below OUTSIDE, since the test looks after each pair."""
USUAL_PAIRS, MAX_PAIRS = 4, 12
"""Pairs past the first number need room in the budget."""
CALM_AMONG = 6
"""Of so many measurements in a row, one is assumed to have met no other work."""
MAX_CONFIRMS, MAX_CONFIRMS_AT_RATES = 60, 18
"""For all points together. After that, only the limits are still settled. A measurement at a rate is long."""
FAR_SHORT = math.log(2)
"""If the result is this much worse than the search's first choice, the search resumes."""
CLEAR_LEAD = 0.2
"""One pair of measurements is expected to confirm this much."""
UNKNOWN_ROOM = math.log(1.5)
"""How much more than its confirmed rate a baseline may sustain on a quiet machine, if its batch time is unknown."""


class Doubt(Enum):
    GAIN = auto()
    LIMITS = auto()


@dataclass(frozen=True)
class Decision:
    best: Confirmed | None
    """The winner, the baseline, the nearest miss, or the point in doubt."""
    baseline: Confirmed | None
    rival: Confirmed | None = None
    """The best config that was confirmed and was no better than the baseline."""
    doubt: Doubt | None = None
    """What the measurements could not settle."""
    soak_lengths: int = 0
    is_safer: bool = False
    """Whether the winner keeps the inter-token limits under overload, and the baseline does not."""
    misses: tuple[Confirmed, ...] = ()
    """The points of other configs that broke a constraint when they were measured again."""

    @property
    def is_a_fallback(self) -> bool:
        """Whether it falls far short of what the search had found when it stopped."""
        if self.doubt or not (self.misses and self.best):
            return self.doubt is not None
        return self.best is self.baseline or gain(self.misses[0], self.best).quantile(0.5) > FAR_SHORT


def worth_having(problem: Problem) -> float:
    if all(target.arrivals in (None, "Constant") for target in problem.targets):
        return WORTH_HAVING
    in_tails = sum(abs(share) for _, metric, share in objective_shares(problem) if metric in TAILS)
    return WORTH_HAVING + in_tails * (WORTH_HAVING_IN_A_TAIL - WORTH_HAVING)


def gain(rival: Confirmed, baseline: Confirmed) -> Posterior:
    return rival.score() - baseline.score()


def least_gain(evidence: Evidence, rival: Confirmed, baseline: Confirmed) -> float:
    """The log of the rival's rate over the most that the baseline could serve, whatever the limits."""
    lead, used = gain(rival, baseline).quantile(0.5), evidence.baselines_utilization(rival.point.load)
    if not used:
        return lead - (WORST_SLOWDOWN if evidence.may_be_noisy else UNKNOWN_ROOM)
    return max(math.log(used) - (SLOWDOWN if evidence.may_be_noisy else 0), lead - 2 * WORST_SLOWDOWN)


def _spread_of_the_tail(repeats: Sequence[Observation]) -> float:
    """Even a short slowdown shows in full in the p99."""
    tails = [log(seen.readings[0].get(Metric.LATENCY_P99, 0)) for seen in repeats if not seen.inherited]
    return max(tails, default=0) - min(tails, default=0)


class SequentialTest:
    def __init__(self, evidence: Evidence, contenders: Sequence[Contender], remaining: int) -> None:
        """`contenders` must stay the same while confirming measurements arrive."""
        self.problem, self.evidence, self.contenders = evidence.problem, evidence, contenders
        self._of = cache(partial(Confirmed, evidence))
        self._tries = Counter(seen.point for seen in evidence.history if not seen.inherited)
        self._second_looks = SecondLooks(evidence, contenders, self._of, worth_having(self.problem))
        self._confirms = [seen.point for seen in evidence.history if seen.confirming and not seen.soak]
        most = MAX_CONFIRMS_AT_RATES if self.problem.has_several_rates else MAX_CONFIRMS
        self.is_exhausted = len(self._confirms) >= most
        self._has_budget = not self.is_exhausted and remaining > len(self._confirms)

    def next_step(self) -> Confirm | Decision:
        step = self._choose()
        if isinstance(step, Confirm):
            return step
        best, baseline = step.best, step.baseline
        is_open = bool(step.doubt) and self._has_budget
        if not self.is_exhausted and (again := self._second_looks.due(best, baseline, is_open=is_open)):
            return Confirm(again)
        if best is None or step.doubt:
            return step
        if (due := self._needs_a_repeat(best, baseline)) and (repeat := self._repeat(due)):
            return repeat
        if best is baseline and best.standing is not Standing.BREAKS and self._second_looks.may_hide_a_gain(best):
            return replace(step, doubt=Doubt.GAIN)
        if doubted := self._second_looks.may_have_lost_to_noise(best, baseline, step.rival):
            return replace(step, best=doubted if doubted.taken else best, doubt=Doubt.LIMITS)
        return replace(step, soak_lengths=best.soak_lengths) if best.standing is Standing.NEEDS_SOAK else step

    def _choose(self) -> Confirm | Decision:
        ours = [each for each in self.contenders if each.point.candidate == self.problem.baseline]
        others = [each for each in self.contenders if each.point.candidate != self.problem.baseline]
        own, own_misses = line_up(self.evidence, ours, self._of)
        if own and self.problem.seeks_a_rate and not self.problem.has_engine:
            # Predictions are compared, or a baseline whose rate had to be lowered would let in all its equals.
            expected = max(each.rank for each in ours)
            others = [each for each in others if beats(each.rank, expected, SMALLEST_GAIN_IN_A_RATE)]
        rival, misses = line_up(self.evidence, others, self._of, to_beat=own)
        if first := self._first_measurement(rival, own):
            return first
        if own:
            to_beat = self._at_its_best(self._of(own.point))
            rivals = [rival.point] if rival else []
            rivals += [point for point, rank in self._second_looks.faster_than(to_beat) if rank.keeps_constraints]
            step = self._challenge(to_beat, [self._of(point) for point in dict.fromkeys(rivals)])
            return replace(step, misses=tuple(misses)) if isinstance(step, Decision) else step
        baseline = max(own_misses, key=lambda each: each.rank, default=None)
        if rival is None:
            measured = [each for each in own_misses + misses if not each.foreseen_stall] or own_misses + misses
            return Decision(max(measured, key=lambda each: each.rank, default=None), baseline)
        won = Decision(self._of(rival.point), baseline)
        if baseline is None or (baseline.surely_breaks and not (baseline.soaks or baseline.foreseen_stall)):
            return won
        # The baseline may keep the limits after all, or the rival may have missed its stall by luck.
        return self._compare(self._of(rival.point), baseline) or replace(won, doubt=Doubt.LIMITS)

    def _first_measurement(self, rival: Contender | None, own: Contender | None) -> Confirm | None:
        """Each side is first measured until it is known to keep the limits."""
        due = [rival if rival and (own is None or beats(rival.rank, own.rank, SMALLEST_GAIN)) else None, own]
        if self.problem.has_engine and own and rival:
            # A reload takes minutes. So the baseline gets all its measurements at once, and the winner comes last.
            loaded = self.evidence.loaded
            is_close = abs(rival.rank.score - own.rank.score) < CLEAR_LEAD and not self._is_safer(rival.point)
            if loaded == own.point.candidate and len(self._of(own.point).taken) < (USUAL_PAIRS if is_close else 2):
                return Confirm(own.point)
            due = [rival, own] if loaded == rival.point.candidate else [own, rival]
        elif self.problem.soaks and self.problem.is_open_loop:
            due.reverse()  # the leader's soak then follows with no reload
        points = (each.point for each in due if each)
        return next((Confirm(point) for point in points if self._of(point).standing is Standing.NEEDS_READING), None)

    def _at_its_best(self, own: Confirmed) -> Confirmed:
        """Confirming may have found a better load for the baseline than the search did."""
        best, best_score = own, own.score().quantile(0.5) + SMALLEST_GAIN
        for point in dict.fromkeys(self._confirms):
            if point.candidate == own.point.candidate and not self.evidence.has_failed(point):
                other = self._of(point)
                keeps = other.standing in (Standing.KEEPS, Standing.NEEDS_SOAK)
                if keeps and (score := other.score().quantile(0.5)) > best_score:
                    best, best_score = other, score
        return best

    def _challenge(self, baseline: Confirmed, rivals: Sequence[Confirmed]) -> Confirm | Decision:
        """The baseline is kept only if every rival is shown to be no better."""
        beaten, in_doubt = [], None
        for rival in (each for each in rivals if each.standing is not Standing.BREAKS):
            if not rival.taken and self.is_exhausted:
                return in_doubt or Decision(baseline, baseline, doubt=Doubt.LIMITS)
            step = self._compare(rival, baseline) if rival.taken else Confirm(rival.point)
            if isinstance(step, Decision) and rival.standing is Standing.NEEDS_READING:
                return Confirm(rival.point)
            if isinstance(step, Decision) and step.doubt and self._has_budget:
                in_doubt = in_doubt or step
            elif step:
                return step
            beaten.append(rival)
        return in_doubt or Decision(baseline, baseline, max(beaten, key=lambda each: each.rank, default=None))

    def _compare(self, rival: Confirmed, baseline: Confirmed) -> Confirm | Decision | None:
        """None if the rival is no better."""
        won = Decision(rival, baseline)
        if lead := rival.rank.completeness - baseline.rank.completeness:
            return won if lead > 0 else None
        ratio, pairs = gain(rival, baseline), min(len(rival.taken), len(baseline.taken))
        if self._is_safer(rival.point):
            if ratio.quantile(0.5) > -PRICE_OF_SAFETY:
                return replace(won, is_safer=True)
            if ratio.quantile(0.85) < -PRICE_OF_SAFETY:
                return None
        if self.problem.seeks_a_rate:
            return self._at_the_same_rate(won, rival, baseline)
        # Half of the smallest gain may come from nothing but the choice among the baseline's loads that tie.
        if ratio.quantile(OUTSIDE) > SMALLEST_GAIN and ratio.chance_under(SMALLEST_GAIN / 2) < FALSE_GAIN:
            return won
        is_small = ratio.quantile(1 - OUTSIDE) < worth_having(self.problem)
        if is_small and (pairs >= USUAL_PAIRS or ratio.quantile(0.7) < SMALLEST_GAIN):
            return None
        return self._repeat(self._in_turn((rival, baseline))) or replace(won, doubt=Doubt.GAIN)

    def _at_the_same_rate(self, won: Decision, rival: Confirmed, baseline: Confirmed) -> Confirm | Decision | None:
        """The search chose both rates, so their ratio is a gain only if the baseline is worse at the rival's."""
        evidence, point = self.evidence, Point(baseline.point.candidate, rival.point.load)
        if rival.rank.score - baseline.rank.score < SMALLEST_GAIN_IN_A_RATE:
            return None
        if not space.has_load(self.problem, point) or least_gain(evidence, rival, baseline) > 0:
            return won
        same, tries = self._of(point), self._tries[point]
        if same.taken:
            is_worse = (same.is_calm or not rival.is_calm) and same.has_less_room_than(rival)
        else:
            # Other work causes backlogs too, at rates that the baseline has room for.
            is_its_own = evidence.would_fill_the_baseline(point.load) or not evidence.noise.is_high
            is_worse = evidence.has_failed(point) and is_its_own
        if is_worse and tries >= evidence.repeats_needed:
            return won
        if tries < evidence.repeats_needed + 2:
            return Confirm(point)
        return replace(won, doubt=Doubt.GAIN) if evidence.may_be_noisy else None

    def _needs_a_repeat(self, best: Confirmed, baseline: Confirmed | None) -> Confirmed | None:
        """The decision stands, but other work may have slowed all the measurements of one side alike."""
        if self._is_near_the_pass_mark(best) and len(best.taken) < USUAL_PAIRS:
            return best
        # A reload between two soaks would hide a leak. A rate that held on a slowed machine holds on a quiet one.
        if best.soaks or self.problem.seeks_a_rate:
            return None
        if baseline and best is not baseline and self._may_always_have_been_slowed(baseline, best):
            return baseline
        due = [each for each in (baseline, best) if each and len(each.taken) < self.evidence.repeats_needed]
        return self._in_turn(due) if due else None

    def _may_always_have_been_slowed(self, baseline: Confirmed, best: Confirmed) -> bool:
        """Whether a slowdown that other points met could be the whole gain, and the baseline has shown one speed."""
        if self.problem.is_open_loop or self.problem.has_engine or len(baseline.taken) >= CALM_AMONG:
            return False
        spreads = {point: _spread_of_the_tail(repeats) for point, repeats in self.evidence.repeats.items()}
        worst = min(max(spreads.values()), WORST_SLOWDOWN)
        own = max(spread for point, spread in spreads.items() if point.candidate == baseline.point.candidate)
        return worst > max(gain(best, baseline).quantile(OUTSIDE), 2 * own, 2 * SLOWDOWN)

    def _in_turn(self, points: Sequence[Confirmed]) -> Confirmed:
        """A B B A cancels a steady drift and halves the reloads. A B A B is safer against bursts of other work."""
        last = self._confirms[-1]
        if self.evidence.may_be_noisy:
            return min(points, key=lambda each: (each.point == last, len(each.taken)))
        return min(points, key=lambda each: (len(each.taken), each.point != last))

    def _repeat(self, point: Confirmed) -> Confirm | None:
        """None if it may not be measured again."""
        may = len(point.taken) < (MAX_PAIRS if self._has_budget else USUAL_PAIRS)
        return Confirm(point.point) if may and not self.evidence.has_failed(point.point) else None

    def _is_near_the_pass_mark(self, best: Confirmed) -> bool:
        mark = self.problem.pass_mark
        if mark is None or not best.rank.keeps_constraints:
            return False
        return OUTSIDE / 2 < best.score().chance_under(mark) < 1 - OUTSIDE / 2

    def _is_safer(self, rival: Point) -> bool:
        overloading = {each.point.candidate for each in self.contenders if each.overloads}
        return self.problem.baseline in overloading and rival.candidate not in overloading
