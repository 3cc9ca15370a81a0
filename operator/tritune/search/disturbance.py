"""Telling the readings that other work on the machine has slowed.

Other work only ever slows a server. So of several readings of one point, the fast ones are the true ones.
"""

import math
from collections.abc import Sequence
from itertools import permutations
from statistics import fmean

from tritune.api.metrics import Metric
from tritune.search import space
from tritune.search.problem import Point, Problem
from tritune.search.steps import Observation

WORST_SLOWDOWN = 3.5
"""What other work is taken to do to a server at most."""
SLOWDOWN = math.log(1.25)
"""A reading this much slower than another of the same point was disturbed."""
BRIEF_SLOWDOWN, BRIEF_TAIL = math.log(1.04), math.log(1.5)
"""So was one that is a little slower and has a much longer tail, for a part of its time."""
RATE_TAIL = math.log(2.5)
"""Takes the place of BRIEF_TAIL under a request rate, where tails differ more by chance."""
ROOMY = 0.8
"""At no more than this fullness, a server does not fall behind by chance."""
LONE_READINGS = 10
"""If this many have not repeated the fastest, it is the odd one."""
LASTING_BACKLOGS = 4
"""This many more backlogs than readings at a rate are no passing thing."""
UNEVEN = 0.12
"""A reading's own noise, above which its windows did not see one and the same machine."""


def speed(observation: Observation) -> float:
    """In logs. Under a request rate the throughput is given, so the time of a batch tells."""
    if observation.point.load[0].request_rate:
        if Metric.TOKEN_THROUGHPUT in observation.readings[0]:  # every time of an engine hangs on the arrivals
            return 0
        times = (own.get(Metric.COMPUTE_TIME) or own.get(Metric.LATENCY_MEAN) for own in observation.readings)
        return -fmean(math.log(time or 1) for time in times)
    return fmean(math.log(own.get(Metric.THROUGHPUT) or 1e-9) for own in observation.readings)


def fullness(problem: Problem, seen: Observation, target: int) -> float:
    """Under a rate: the share of the instances' batches that is in use, by Little's law. 0 if that cannot be told."""
    traffic = seen.point.load[target]
    running = traffic.level * traffic.rows * seen.readings[target].get(Metric.COMPUTE_TIME, 0) / 1000
    for config, settings in zip(problem.configs, seen.point.candidate, strict=True):
        if problem.targets[target].path == (settings.name,) and settings.instance_kind != "MODEL" and not config.engine:
            batch = max(space.largest_batch(config, settings), traffic.rows)
            return running / batch / space.instances(problem, settings)
    return 0


def has_room(problem: Problem, seen: Observation) -> bool:
    return not problem.has_engine and all(
        fullness(problem, seen, target) <= ROOMY for target in range(len(problem.targets))
    )


def odd_ones(problem: Problem, history: Sequence[Observation]) -> list[Observation]:
    """The slow readings of each point, and the backlogs at a rate that the config has served with room, or twice."""
    repeats: dict[Point, list[Observation]] = {}
    for each in history:
        if not each.failed:
            repeats.setdefault(each.point, []).append(each)
    calm = {id(each) for own in repeats.values() for each in _undisturbed(problem, own)}
    odd = [each for each in history if not each.failed and id(each) not in calm]
    backlogs = [each for each in history if each.fell_behind]
    for each in backlogs:
        above = (own for point, own in repeats.items() if _is_at_or_above(point, each.point))
        served = [seen for own in above for seen in own if not seen.inherited]
        is_sound = any(has_room(problem, seen) for seen in served) or sum(seen.confirming for seen in served) >= 2
        if is_sound and sum(other.point == each.point for other in backlogs) < len(served) + LASTING_BACKLOGS:
            odd.append(each)
    # Near its highest rate a config may tip into large, slow batches by itself. A rival then takes a lower rate.
    slowed = {each.point.candidate for each in odd if not each.inherited}
    if problem.has_several_rates and len(slowed) == 1 and problem.baseline not in slowed:
        return [each for each in odd if each.inherited]
    return odd


def is_a_stall(odd: Observation, calm: Sequence[Observation]) -> bool:
    """A slower machine lengthens the tail about as it lowers the speed. A stall does far more, or misses the p99."""
    if odd.failed or odd.point.load[0].request_rate or not calm:
        return False
    return not SLOWDOWN / 2 < _tail(odd) - min(map(_tail, calm)) <= math.log(WORST_SLOWDOWN)


def _is_at_or_above(point: Point, other: Point) -> bool:
    return point.candidate == other.candidate and space.is_at_least(point.load, other.load)


def _undisturbed(problem: Problem, repeats: Sequence[Observation]) -> list[Observation]:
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
    # On a quiet machine, what short readings miss and a confirming one shows is the model's own stall.
    peers = [each for each in kept if each in own]
    if len(kept) == len(repeats):
        peers = [each for each in peers if each.confirming] or peers
    calmest, is_a_rate = min(peers, key=_tail), bool(repeats[0].point.load[0].request_rate)
    if not (has_room(problem, calmest) if is_a_rate else problem.soaks):
        return kept

    stalls = [each for each in kept if each.confirming and _tail(each) > _tail(calmest) + math.log(WORST_SLOWDOWN)]

    def was_hit(each: Observation) -> bool:
        if len(stalls) > 1 and each in stalls and not is_a_rate:
            return False
        longer = _tail(each) - _tail(calmest) > (RATE_TAIL if is_a_rate else BRIEF_TAIL)
        return longer and speed(each) < speed(calmest) - BRIEF_SLOWDOWN

    return [each for each in kept if each.soak or not was_hit(each)]


def suspects(readings: Sequence[Observation]) -> list[Point]:
    """The points at which a config served far less than it did at a lower concurrency."""
    closed = [each for each in readings if not each.point.load[0].request_rate][-100:]
    return [
        high.point
        for high, low in permutations(closed, 2)
        if _is_at_or_above(high.point, low.point) and speed(high) < speed(low) - SLOWDOWN
    ]


def hint_at_other_work(readings: Sequence[Observation]) -> bool:
    """Signs that need no repeat: uneven windows, or a config that served far less under more load.

    A model's own stall or cliff looks the same, so they only call for a more careful comparison.
    """
    is_uneven = any((each.noise or 0) > UNEVEN for each in readings if not each.point.load[0].request_rate)
    return is_uneven or bool(suspects(readings))


def _tail(observation: Observation) -> float:
    return fmean(math.log(own.get(Metric.LATENCY_P99) or 1) for own in observation.readings)
