"""What speaks against a decision although its own readings agree."""

import math

from tritune.search import space
from tritune.search.confirmation.decision import Decision, Doubt, worth_having
from tritune.search.confirmation.lineup import MAX_CONTENDERS
from tritune.search.confirmation.readings import ConfirmedReadings
from tritune.search.confirmation.stalls import Stalls
from tritune.search.disturbance import WORST_SLOWDOWN
from tritune.search.evidence import Evidence
from tritune.search.problem import Point
from tritune.search.ranking import rank_key

TRIES_AMID_NOISE = 4


def second_try(evidence: Evidence, decision: Decision) -> Point | None:
    """A config that fell behind at every rate must do so again, now, before the verdict may rest on that."""
    history, own = evidence.history, evidence.problem.baseline
    settled = {mean.point.candidate for mean in evidence.eligible} | evidence.failed_configs.keys()
    behind = [seen.point for seen in history if seen.fell_behind and seen.point.candidate not in settled]
    behind = [point for point in behind if space.has_load(evidence.problem, point)]
    is_won = decision.best is not None and decision.best.candidate != own
    rival = next((point.candidate for point in behind if point.candidate != own), None)
    for candidate in (own, None if is_won else rival):
        points = [point for point in behind if point.candidate == candidate]
        tries = sum(seen.confirming and seen.point in points for seen in history)
        if points and tries < (TRIES_AMID_NOISE if evidence.may_be_noisy else 1):
            return min(points, key=lambda point: sum(traffic.level for traffic in point.load))
    return None


def doubt_of(readings: ConfirmedReadings, stalls: Stalls, best: Point, decision: Decision) -> Doubt | None:
    baseline, misses = decision.baseline, decision.misses
    if readings.problem.check_only or not readings.rank(best).keeps_constraints:
        return None
    if best == baseline and len(misses) >= MAX_CONTENDERS and not any(map(stalls.broke, misses)):
        return Doubt.GAIN  # the line of rivals was cut off, and not used up
    if baseline and stalls.passed_by_luck(best, baseline):
        return Doubt.LIMITS
    return Doubt.GAIN if readings.evidence.is_noisy and _may_rest_on_a_burst(readings, best, baseline) else None


def _may_rest_on_a_burst(readings: ConfirmedReadings, best: Point, baseline: Point | None) -> bool:
    """The search found each config's best load by readings that it did not repeat."""
    problem = readings.problem
    if problem.has_several_rates:  # one burst can have halved a config's rate
        return baseline is None or readings.gain(best, baseline)[0] < math.log(WORST_SLOWDOWN)
    # A config that is faster and broke a limit may keep it under a load that was read in a burst.
    others = (mean for mean in readings.evidence.eligible if mean.point.candidate != problem.baseline)
    ranks = (rank_key(problem, mean.readings) for mean in others)
    enough = readings.rank(best).score + worth_having(problem)
    return best == baseline and any(not rank.keeps_constraints and rank.score > enough for rank in ranks)
