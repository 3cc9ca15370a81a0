"""A search opens again when confirming shows that it was misled. Each time, a new round begins."""

from collections.abc import Sequence
from dataclasses import replace

from tritune.search.disturbance import SLOWDOWN, speed
from tritune.search.problem import Point
from tritune.search.steps import Observation

MOST_SURPRISES = 3
NEARBY = 3
"""A disturbance is taken to have lasted this many measurements either side of one that it slowed."""


def current_round(history: Sequence[Observation], *, may_measure: bool) -> list[Observation]:
    """The history, in which only the confirming readings of the last round still count as such.

    A round ends when its winner is rejected, or when a point proves far faster than the search had read it. The
    single readings around the slow one are then left out, so that the search measures them again.
    """
    start, surprises, suspects = 0, 0, set[int]()
    places: dict[Point, list[int]] = {}
    for place, seen in enumerate(history):
        if seen.failed == "config" and seen.confirming:
            start = place + 1
        if (seen.failed and not seen.fell_behind) or seen.inherited:
            continue
        before = places.setdefault(seen.point, [])
        searched = [other for other in before if not history[other].confirming]
        is_news = seen.confirming and searched and all(_is_far_faster(seen, history[at]) for at in before)
        if is_news and surprises < MOST_SURPRISES:
            start, surprises = place + 1, surprises + 1
            suspects.update(other + step for other in searched for step in range(-NEARBY, NEARBY + 1))
        before.append(place)
    dropped = suspects & {own[0] for own in places.values() if len(own) == 1 and not history[own[0]].confirming}
    return [
        replace(seen, confirming=False, soak=False) if place < start and seen.confirming else seen
        for place, seen in enumerate(history)
        if not (may_measure and place in dropped)
    ]


def _is_far_faster(seen: Observation, other: Observation) -> bool:
    return not seen.failed and (other.fell_behind or speed(other) < speed(seen) - SLOWDOWN)
