"""Which point is put up for confirmation, and which takes its place when it breaks a constraint."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import get_args

from tritune.api.metrics import FIRST_TOKEN, GROWS_WITH_LOAD, Metric, Readings
from tritune.search import space
from tritune.search.confirmed import Confirmed, Standing
from tritune.search.evidence import Evidence
from tritune.search.problem import OptionType, Point, Problem, Target
from tritune.search.ranking import (
    MUCH_LESS_LOAD,
    PRICE_OF_SAFETY,
    SMALLEST_GAIN,
    Rank,
    beats,
    bounds,
    limits_the_load,
    rank_key,
)
from tritune.search.steps import Observation

BACK_OFF = 0.03
"""The share of load that is given up beyond what a broken limit calls for. It grows with each earlier miss."""
HALF_THE_LOAD = 0.035
"""Where no limit bounds the load, this much score is given up to halve it. That halves a saturated latency."""
WIDE_MISS = math.log(2)
LONGEST_DROP = math.log(1.6)
"""The most that the load is lowered in one step. A stall's length says nothing of how far to go."""
STEEPER_UNDER_A_RATE = 2.5
"""Latency grows with about this power of the rate, where 70 % of a server's capacity is used."""
STEEPER_FOR_A_FIRST_TOKEN = 6
"""The same power for the time to a first token, which leaps once requests wait for a place in the engine."""
BELOW_A_BACKLOG = 0.87
"""The most that is tried of a rate which the server did not keep up with."""
OFF_A_CLIFF = math.log(1.17)
"""The most that a rate is lowered after its first miss. Near the capacity, a little less cures a wide miss."""
SLOWEST_RATE = 0.1
"""A lower rate takes too long to confirm, so it is used only for a model that cannot serve this one."""
NEAR_MISSES, MAX_MISSES = 5, 8
"""After the first number of misses, the next point needs more room than the last, by a margin that doubles."""


@dataclass(frozen=True)
class Contender:
    point: Point
    rank: Rank
    """What the search expects of it."""
    tie: float
    """Scores this much lower are as good, for all that the search can tell."""
    memory: float = 0
    overloads: bool = False
    """Whether it is an LLM's config that breaks an inter-token limit under overload."""
    room: float = 0
    """The log of the factor by which it is expected to keep its tightest bound."""

    @property
    def safe_rank(self) -> Rank:
        return self.rank._replace(score=self.rank.score - PRICE_OF_SAFETY * self.overloads)

    @classmethod
    def of(cls, problem: Problem, estimate: Observation, tie: float) -> "Contender":
        figures = estimate.readings[0]
        memory = figures.get(Metric.GPU_MEMORY) or figures.get(Metric.HOST_MEMORY, 0)
        room = min((bound.room(estimate.readings) for bound in bounds(problem)), default=0)
        return cls(estimate.point, rank_key(problem, estimate.readings), tie, memory, room=room)


def favourite(problem: Problem, contenders: Sequence[Contender]) -> Contender:
    """The cheapest config that ties with the best, at its lowest load that does."""
    best = max(contenders, key=lambda contender: contender.safe_rank)
    least = best.safe_rank.score - best.tie
    ties = [c for c in contenders if c.rank[:3] == best.rank[:3] and c.safe_rank.score >= least]

    def cost(contender: Contender) -> tuple[int, int, int, int, float]:
        candidate = contender.point.candidate
        instances = sum(space.instances(problem, settings) for settings in candidate)
        delay = sum(settings.max_queue_delay_microseconds for settings in candidate)
        options = len(space.options_set(problem, candidate, *get_args(OptionType)))
        return options, instances, delay, sum(map(space.batch_size_of, problem.configs, candidate)), contender.memory

    cheapest = min(ties, key=lambda contender: (cost(contender), -contender.rank.score)).point.candidate
    lowest = min((contender for contender in ties if contender.point.candidate == cheapest), key=_load)
    if limits_the_load(problem):
        return lowest
    own = (c for c in contenders if c.point.candidate == cheapest and c.rank[:3] == lowest.rank[:3])
    lower = (c for c in own if c is lowest or _load(c) <= MUCH_LESS_LOAD * _load(lowest))
    return max(lower, key=lambda c: c.rank.score - HALF_THE_LOAD * math.log2(_load(c)))


def _load(contender: Contender) -> float:
    return sum(traffic.level * traffic.client_batch_size for traffic in contender.point.load)


def line_up(
    evidence: Evidence,
    contenders: list[Contender],
    confirmed: Callable[[Point], Confirmed],
    to_beat: Contender | None = None,
) -> tuple[Contender | None, list[Confirmed]]:
    """The best contender that has not broken a constraint when confirmed, and those that did so before it.

    The more that miss, the more room the next must have, so the last one tried is the safest that still gains.
    """
    problem, misses, tried, room = evidence.problem, list[Confirmed](), set[Point](), -math.inf
    contenders = _at_confirmed_rates(evidence, contenders, tried)
    given = {contender.point for contender in contenders}
    while contenders and len(tried) < MAX_MISSES:
        keeping = [c for c in contenders if c.rank.keeps_constraints]
        gaining = [c for c in keeping if to_beat is None or beats(c.rank, to_beat.rank, SMALLEST_GAIN)]
        least = min(room, max((c.room for c in gaining), default=-math.inf))
        contender = favourite(problem, [c for c in contenders if c.room >= least])
        if misses and not keeping:
            break
        tried.add(point := contender.point)
        if evidence.has_failed(point):
            if problem.has_several_rates:
                contenders = [*contenders, _below_the_failures(evidence, contender)]
        elif (miss := confirmed(point)).standing is Standing.BREAKS:
            worst = miss.at_worst()
            contenders = _successors(problem, contenders, contender, worst, len(misses))
            if not (evidence.may_be_noisy or problem.is_open_loop) and _less_load_did_not_help(problem, miss, misses):
                contenders = [
                    c for c in contenders if c.point.candidate != point.candidate or c.point in evidence.means
                ]
            misses.append(miss)
            if _is_wide(problem, worst):
                room = max(room, contender.room + LONGEST_DROP)
            elif len(misses) >= NEAR_MISSES:
                room = max(room, contender.room + BACK_OFF * 2 ** (1 + len(misses) - NEAR_MISSES))
        else:
            return contender, misses
        has_failed, contenders = evidence.has_failed(point), _with_the_same_error(evidence, contenders, point)
        contenders = [c for c in contenders if c.point in given or not evidence.stalls.are_hidden_at(c.point)]
        contenders = [c for c in contenders if not (c.point in tried or (has_failed and evidence.has_failed(c.point)))]
        contenders = _at_confirmed_rates(evidence, contenders, tried)
    return None, misses


def _at_confirmed_rates(evidence: Evidence, contenders: list[Contender], tried: set[Point]) -> list[Contender]:
    """A chosen rate shifts a little with each new measurement. That must not cost it its confirmations."""
    if not evidence.problem.has_several_rates:
        return contenders
    confirmed = [seen.point for seen in evidence.history if seen.confirming and seen.point not in tried]

    def nearest(point: Point) -> Point:
        comparable = (each for each in confirmed if _is_above(each, point) or _is_above(point, each))
        near = (each for each in comparable if space.distance(each, point) < BACK_OFF)
        return min(near, key=partial(space.distance, point), default=point)

    return [replace(contender, point=nearest(contender.point)) for contender in contenders]


def _below_the_failures(evidence: Evidence, failed: Contender) -> Contender:
    lower = _lowered(evidence.problem, failed, BELOW_A_BACKLOG)
    is_open = lower.point.candidate not in evidence.failed_configs and lower.point != failed.point
    return _below_the_failures(evidence, lower) if is_open and evidence.has_failed(lower.point) else lower


def _with_the_same_error(evidence: Evidence, contenders: list[Contender], fallen: Point) -> list[Contender]:
    """Lowers the rates that rest on less than the one that just missed. They are probably as much too high."""
    own = [c.point for c in contenders if c.point != fallen and _is_above(fallen, c.point)]
    if not (own and evidence.problem.has_several_rates):
        return contenders
    was_soaked = any(seen.soak and seen.point == fallen for seen in evidence.history)
    read = {seen.point.candidate for seen in evidence.history if not (seen.confirming or was_soaked)}
    read.add(fallen.candidate)
    share = max(point.load[0].level for point in own) / fallen.load[0].level
    return [c if c.point.candidate in read else _lowered(evidence.problem, c, share) for c in contenders]


def _less_load_did_not_help(problem: Problem, miss: Confirmed, earlier: Sequence[Confirmed]) -> bool:
    """Whether the time of its batches sets the latency, so that no untried load is worth a try."""
    above = [each for each in earlier if _is_above(each.point, miss.point)]
    rooms = [min(bound.room(each.figures) for bound in bounds(problem)) for each in (miss, *above)]
    return len(above) > 1 and not miss.soaks and not miss.foreseen_stall and rooms[0] < max(rooms[1:])


def _is_wide(problem: Problem, readings: Sequence[Readings]) -> bool:
    """After a miss as wide as a stall's, the loads just below have no better chance."""
    return not problem.is_open_loop and any(bound.room(readings) < -WIDE_MISS for bound in bounds(problem))


def _successors(
    problem: Problem, contenders: Sequence[Contender], fallen: Contender, readings: Sequence[Readings], falls: int
) -> list[Contender]:
    """The contenders that are left after a miss, with the same config at a lower load if that may help."""
    broken = [bound for bound in bounds(problem) if bound.violation(readings)]
    left = [contender for contender in contenders if contender.point != fallen.point]
    if not all(bound.is_upper and bound.metric in GROWS_WITH_LOAD for bound in broken):
        return left
    load = list(fallen.point.load)
    for bound in broken:
        target, traffic = problem.targets[bound.target], fallen.point.load[bound.target]
        # Latency grows at most in proportion to concurrency.
        steepness = (
            (STEEPER_FOR_A_FIRST_TOKEN if bound.metric in FIRST_TOKEN else STEEPER_UNDER_A_RATE) if target.rates else 1
        )
        longest = min(OFF_A_CLIFF * (1 + falls), LONGEST_DROP) if target.rates else LONGEST_DROP
        drop = max(bound.room(readings) / steepness, -longest)
        back_off = BACK_OFF * (2**falls if target.rates else 1 + falls)
        wanted = traffic.level * math.exp(drop - back_off)
        slowest = SLOWEST_RATE if traffic.level >= SLOWEST_RATE else BELOW_A_BACKLOG * traffic.level
        least = slowest * (not target.levels.listed) if target.rates else math.ceil(traffic.level / 2)
        level = level_at_most(target, max(wanted, least))
        load[bound.target] = traffic.at(min(level, load[bound.target].level))
    point = Point(fallen.point.candidate, tuple(load))
    if all(target.share and target.rates for target in problem.targets):  # their rates keep their proportions
        share = min(now.level / before.level for now, before in zip(load, fallen.point.load, strict=True))
        point = _lowered(problem, fallen, share).point
    lowest_lost = point if _is_wide(problem, readings) else fallen.point
    left = [each for each in left if each.point == point or not _is_above(each.point, lowest_lost)]
    if point == fallen.point or any(contender.point == point for contender in left):
        return left
    return [*left, _moved(fallen, point, left)]


def _lowered(problem: Problem, fallen: Contender, share: float) -> Contender:
    """The same config at that share of the load, or at its lowest."""
    pairs = zip(problem.targets, fallen.point.load, strict=True)
    load = tuple(traffic.at(level_at_most(target, traffic.level * share)) for target, traffic in pairs)
    return _moved(fallen, Point(fallen.point.candidate, load), ())


def level_at_most(target: Target, wanted: float) -> float:
    """The highest level of the space up to the wanted one, or else its lowest."""
    if target.levels.listed:
        wanted = max((level for level in target.levels.values if level <= wanted), default=0)
    return space.nearest_level(target, wanted if target.rates else math.floor(wanted))


def _moved(above: Contender, point: Point, others: Sequence[Contender]) -> Contender:
    """A contender at a lower load. Its score is interpolated, or with no load below, falls in step with the load."""
    drop = partial(space.distance, above.point)
    below = [other for other in others if _is_above(point, other.point)]
    slope = min(((above.rank.score - other.rank.score) / drop(other.point) for other in below), default=1)
    rank = above.rank._replace(score=above.rank.score - slope * drop(point))
    return replace(above, point=point, rank=rank, room=above.room + drop(point))


def _is_above(point: Point, other: Point) -> bool:
    return point.candidate == other.candidate and all(
        ours.client_batch_size == theirs.client_batch_size and ours.level >= theirs.level
        for ours, theirs in zip(point.load, other.load, strict=True)
    )
