"""Telling the readings that other work on the machine has slowed.

Other work only ever slows a server. So of several readings of one point, the fast ones are the true ones.
"""

import math
from collections.abc import Sequence
from itertools import permutations
from statistics import fmean

from tritune.api.metrics import Metric
from tritune.search.space import is_at_least
from tritune.search.steps import Observation

SLOWDOWN = math.log(1.25)
"""A reading this much slower than another of the same point was disturbed."""
BRIEF_SLOWDOWN, BRIEF_TAIL = math.log(1.04), math.log(1.5)
"""So was one that is a little slower and has a much longer tail, for a part of its time."""
LONE_READINGS = 6
"""If this many have not repeated the fastest, it is the odd one."""
UNEVEN = 0.12
"""A reading's own noise, above which its windows did not see one and the same machine."""


def speed(observation: Observation) -> float:
    """In logs. Under a request rate the throughput is given, so the time of a batch tells."""
    if observation.point.load[0].request_rate:
        times = (own.get(Metric.COMPUTE_TIME) or own.get(Metric.LATENCY_MEAN) for own in observation.readings)
        return -fmean(math.log(time or 1) for time in times)
    return fmean(math.log(own.get(Metric.THROUGHPUT) or 1e-9) for own in observation.readings)


def undisturbed(repeats: Sequence[Observation], *, soaks: bool) -> list[Observation]:
    """An earlier run may have had a faster node, so only this run's readings set the standard.

    A brief slowdown may be a stall of the model's own. It is left out only if a soak will measure the tail.
    """
    own = [each for each in repeats if not each.inherited] or repeats
    if len(repeats) == 1:
        return list(repeats)
    fastest, *rest = sorted(map(speed, own), reverse=True)
    if len(own) >= LONE_READINGS and rest[0] < fastest - SLOWDOWN:
        fastest = rest[0]
    kept = [each for each in repeats if abs(speed(each) - fastest) <= SLOWDOWN]
    if not soaks or repeats[0].point.load[0].request_rate:
        return kept
    # The search's readings are shorter, so they miss stalls that a confirming one cannot.
    peers = [each for each in kept if each in own and each.confirming] or [each for each in kept if each in own]
    calmest = min(peers, key=_tail)

    def was_hit(each: Observation) -> bool:
        return speed(each) < speed(calmest) - BRIEF_SLOWDOWN and _tail(each) > _tail(calmest) + BRIEF_TAIL

    return [each for each in kept if each.soak or not was_hit(each)]


def hint_at_other_work(readings: Sequence[Observation]) -> bool:
    """Signs that need no repeat: uneven windows, or a config that served far less under more load.

    A model's own stall or cliff looks the same, so they only call for a more careful comparison.
    """
    closed = [each for each in readings if not each.point.load[0].request_rate]
    return any((each.noise or 0) > UNEVEN for each in closed) or any(
        high.point.candidate == low.point.candidate
        and is_at_least(high.point.load, low.point.load)
        and speed(high) < speed(low) - SLOWDOWN
        for high, low in permutations(closed[-100:], 2)
    )


def _tail(observation: Observation) -> float:
    return fmean(math.log(own.get(Metric.LATENCY_P99) or 1) for own in observation.readings)
