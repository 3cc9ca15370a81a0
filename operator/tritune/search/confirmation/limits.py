"""Whether a point keeps the constraints. A limit counts as kept only with the evidence for it."""

import math
from enum import Enum, auto

from tritune.api.metrics import Readings
from tritune.search.confirmation.readings import ConfirmedReadings, with_stalls
from tritune.search.estimate import TAILS
from tritune.search.evidence import averaged
from tritune.search.problem import Point
from tritune.search.ranking import Bound, bounds, log
from tritune.search.steps import Observation

MAX_LIMIT_READINGS = 3
"""Undisturbed short readings of one point that may be spent on it."""
LIMIT_TOLERANCE = 0.05
"""A winner's confirmed figures keep every bound, and we are also sure that the truth is at most this far past one."""
SURE_ERRORS = 2
MAX_SOAKS = 4
STALL = math.log(1.2)
"""A soak whose tail is this much longer than that of the short readings has seen something that they have not."""


class Standing(Enum):
    KEEPS = auto()
    BREAKS = auto()
    """Or is so near a bound that the readings cannot show that it keeps it."""
    NEEDS_READING = auto()
    NEEDS_SOAK = auto()
    """It keeps them as far as short readings tell. A soak is long, so only the result gets one."""


def standing(readings: ConfirmedReadings, point: Point) -> Standing:
    calm = readings.of(point)
    short = [each for each in calm if not each.soak]
    if not calm:
        return Standing.NEEDS_READING
    if any(each.soak for each in readings.taken(point)):
        return _after_a_soak(readings, point, short or calm)
    figures, limits = readings.figures(point), bounds(readings.problem)
    soak_is_due = readings.problem.soaks and not _was_soaked_at_more_load(readings, point)
    if readings.is_within_bounds(figures):
        if soak_is_due and (not point.load[0].is_random or _is_sure(readings, point, with_one_more=True)):
            return Standing.NEEDS_SOAK
        if not limits or (_is_sure(readings, point) and len(readings.evidence.repeats[point]) > 1):
            return Standing.KEEPS
    elif any(-bound.room(figures) > readings.error(point, bound.target, bound.metric) for bound in limits):
        return Standing.BREAKS
    return Standing.NEEDS_READING if len(short) < MAX_LIMIT_READINGS else Standing.BREAKS


def at_worst(readings: ConfirmedReadings, point: Point) -> Observation:
    """Its figures, moved towards their bounds by what is unsure of them beyond the tolerance."""
    figures = [dict(own) for own in figures_with_stalls(readings, point)]
    for bound in bounds(readings.problem):
        if bound.metric in figures[bound.target]:
            doubt = max(SURE_ERRORS * readings.error(point, bound.target, bound.metric) - LIMIT_TOLERANCE, 0)
            figures[bound.target][bound.metric] *= math.exp(doubt if bound.is_upper else -doubt)
    return Observation(point, tuple(figures))


def _after_a_soak(readings: ConfirmedReadings, point: Point, short: list[Observation]) -> Standing:
    taken, calm = [each for each in readings.taken(point) if each.soak], readings.soaks(point)
    if not calm:
        # Limits that hold on a disturbed machine hold on a quiet one.
        return Standing.KEEPS if any(readings.is_within_bounds(e.readings) for e in taken) else Standing.NEEDS_SOAK
    if readings.is_within_bounds(figures := figures_with_stalls(readings, point)):
        if _is_sure(readings, point):
            return Standing.KEEPS
        return Standing.NEEDS_SOAK if len(taken) < MAX_SOAKS - 1 else Standing.BREAKS
    if all(readings.is_within_bounds(each.readings) for each in calm):
        # Only a window broke a limit. The next soak is longer, and shows whether stalls hit 1 % of all requests.
        return Standing.KEEPS if len(calm) > 1 else Standing.NEEDS_SOAK
    # One odd soak does not outweigh the short readings. A stall of the model's own comes again.
    breaking = sum(not readings.is_within_bounds(with_stalls(each)) for each in calm)
    is_odd = _has_a_longer_tail(figures, averaged(short).readings) and breaking < 2 + readings.evidence.is_noisy
    return Standing.NEEDS_SOAK if is_odd else Standing.BREAKS


def figures_with_stalls(readings: ConfirmedReadings, point: Point) -> tuple[Readings, ...]:
    stalled = (stalls for each in readings.soaks(point) if (stalls := with_stalls(each)) != each.readings)
    return next(stalled, readings.figures(point))


def _is_sure(readings: ConfirmedReadings, point: Point, *, with_one_more: bool = False) -> bool:
    figures, count = readings.figures(point), len(readings.of(point))

    def error(bound: Bound) -> float:
        return readings.error(point, bound.target, bound.metric) * math.sqrt(count / (count + with_one_more))

    return all(bound.room(figures) + LIMIT_TOLERANCE > SURE_ERRORS * error(bound) for bound in bounds(readings.problem))


def _was_soaked_at_more_load(readings: ConfirmedReadings, point: Point) -> bool:
    """And showed nothing there that short readings miss."""
    for other in {each.point for each in readings.in_order if each.soak and each.point.candidate == point.candidate}:
        short, soaks = [each for each in readings.of(other) if not each.soak], readings.soaks(other)
        is_above = all(theirs.level >= own.level for theirs, own in zip(other.load, point.load, strict=True))
        if (
            is_above
            and short
            and soaks
            and not _has_a_longer_tail(figures_with_stalls(readings, other), averaged(short).readings)
        ):
            return True
    return False


def _has_a_longer_tail(long: tuple[Readings, ...], short: tuple[Readings, ...]) -> bool:
    return any(
        log(own[metric]) > log(before[metric]) + STALL
        for own, before in zip(long, short, strict=True)
        for metric in TAILS
        if metric in own and metric in before
    )
