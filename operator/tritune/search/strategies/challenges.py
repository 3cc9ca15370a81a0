"""What Auto measures before it stops, although its serving model expects nothing of it."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from tritune.search import space
from tritune.search.evidence import Evidence
from tritune.search.problem import Candidate, Point, Problem, Target
from tritune.search.ranking import MUCH_LESS_LOAD, beats, bounds, limits_the_load, rank_key
from tritune.search.steps import Observation
from tritune.search.strategies import proposals
from tritune.search.strategies.feasibility import Feasibility
from tritune.search.strategies.load_grid import queued_share

AMPLE_ROOM = 0.2
"""More load is worth a try while every upper bound is this far away, in logs."""
LOAD_LEAP = 4
"""The baseline is measured at this multiple of the lowest load of its plateau, or above."""
PLATEAU = 0.1
RUNGS = 2
SATURATING = 2
"""A server is saturated when about as many requests wait as run."""


def has_room(problem: Problem, best: Observation, target: int) -> bool:
    limits = (bound for bound in bounds(problem) if bound.target == target and bound.is_upper)
    return all(bound.room(best.readings) > AMPLE_ROOM for bound in limits)


def of_the_baselines_load(evidence: Evidence, own: Sequence[Observation]) -> Iterator[Point]:
    """Throughput may stand still and then rise again, as when a batcher needs several sequences to form a batch.

    `own` are the baseline's points, the best first.
    """
    problem = evidence.problem
    ranks = [rank_key(problem, each.readings) for each in own]
    level = [each for each, rank in zip(own, ranks, strict=True) if not beats(ranks[0], rank, PLATEAU)]
    best = min(level, key=lambda each: sum(traffic.concurrency for traffic in each.point.load))
    load = list(best.point.load)
    tried = [seen.point.load for seen in evidence.history if seen.point.candidate == problem.baseline]
    for index, (target, traffic) in enumerate(zip(problem.targets, best.point.load, strict=True)):
        is_known = any(other[index].concurrency >= LOAD_LEAP * traffic.concurrency for other in tried)
        if not (is_known or _takes_one_request_at_a_time(problem, target)) and has_room(problem, best, index):
            load[index] = traffic.at(space.nearest_concurrency(target, LOAD_LEAP * traffic.concurrency))
    if tuple(load) not in tried and not evidence.has_failed(point := Point(problem.baseline, tuple(load))):
        yield point


def of_a_lower_load(evidence: Evidence, best: Observation) -> Iterator[Point]:
    """With no limit on latency, the best point may be far past saturation, where requests only wait longer."""
    problem, load = evidence.problem, list(best.point.load)
    own = [seen.point.load for seen in evidence.history if seen.point.candidate == best.point.candidate]
    for index, (target, traffic) in enumerate(zip(problem.targets, best.point.load, strict=True)):
        running = (1 - queued_share(traffic, best.readings[index])) * traffic.concurrency
        wanted = space.nearest_concurrency(target, SATURATING * running)
        is_known = any(MUCH_LESS_LOAD * wanted <= other[index].concurrency <= wanted / MUCH_LESS_LOAD for other in own)
        if not (is_known or limits_the_load(problem)) and wanted <= MUCH_LESS_LOAD * traffic.concurrency:
            load[index] = traffic.at(wanted)
    if tuple(load) not in own:
        yield Point(best.point.candidate, tuple(load))


def of_unmoved_knobs(evidence: Evidence, best: Observation) -> Iterator[Point]:
    """The best config with larger batches, or more instances, for each model in which no measurement varied that."""
    problem, feasibility = evidence.problem, Feasibility(evidence)
    tried = {seen.point.candidate for seen in evidence.history}
    load = tuple(
        traffic.at(space.nearest_concurrency(target, traffic.concurrency * (1 + has_room(problem, best, index))))
        for index, (target, traffic) in enumerate(zip(problem.targets, best.point.load, strict=True))
    )
    for knob in ("max_batch_size", "instance_count"):
        point = Point(_raised(problem, best.point.candidate, knob, tried), load)
        if point.candidate not in tried and feasibility.of(point.candidate) and space.has_load(problem, point):
            yield point


def of_untried_options(evidence: Evidence, best: Observation) -> Iterator[Point]:
    """The best config with each value of a backend's option that no measurement had.

    A thread count comes with as many instances as fill the CPUs, since neither gains without the other.
    """
    problem, feasibility, count = evidence.problem, Feasibility(evidence), space.KNOBS.index("instance_count")
    for index, (config, settings) in enumerate(zip(problem.configs, best.point.candidate, strict=True)):
        tried = [space.values_of(config, seen.point.candidate[index]) for seen in evidence.history]
        for place, (path, axis) in enumerate(config.fields.items()):
            option = config.options.get(path)
            for value in filter(None, axis.values) if option and option.kind == settings.instance_kind else ():
                moves: dict[int, Any] = {place: value}
                if option and option.type == "Threads" and config.cpus:
                    filling = [n for n in config.instance_count.values if n * int(value) <= config.cpus]
                    moves[len(config.fields) + count] = max(filling, default=config.instance_count.values[0])
                if not any(all(other[at] == moved for at, moved in moves.items()) for other in tried):
                    point = _moved(problem, best, index, moves)
                    if feasibility.of(point.candidate) and space.has_load(problem, point):
                        yield point


def _moved(problem: Problem, best: Observation, index: int, moves: Mapping[int, Any]) -> Point:
    """With these values on the axes of one config, and as much load for each instance as before."""
    config, candidate = problem.configs[index], list(best.point.candidate)
    values = [moves.get(place, value) for place, value in enumerate(space.nearest_values(config, candidate[index]))]
    candidate[index] = space.settings_from(config, values)
    growth = candidate[index].instance_count / best.point.candidate[index].instance_count
    load = tuple(
        traffic.at(space.nearest_concurrency(target, traffic.concurrency * max(growth, 1)))
        for target, traffic in zip(problem.targets, best.point.load, strict=True)
    )
    return Point(tuple(candidate), load)


def below_a_rejection(evidence: Evidence, best: Observation) -> Iterator[Point]:
    """A rejected config that was clearly better than the best, with one knob moved by a step."""
    problem, feasibility = evidence.problem, Feasibility(evidence)
    tried, to_beat = {seen.point.candidate for seen in evidence.history}, rank_key(problem, best.readings)
    rejected = [mean for mean in evidence.means.values() if mean.point.candidate in evidence.failed_configs]
    for mean in sorted(rejected, key=lambda mean: rank_key(problem, mean.readings), reverse=True):
        if not beats(rank_key(problem, mean.readings), to_beat, PLATEAU):
            return
        for candidate in proposals.neighbours(feasibility.failures.widened(), mean.point.candidate):
            if candidate not in tried and feasibility.of(candidate):
                pairs = zip(problem.targets, mean.point.load, strict=True)
                load = tuple(t.at(space.nearest_concurrency(target, t.concurrency / 2)) for target, t in pairs)
                if space.has_load(problem, point := Point(candidate, load)):
                    yield point


def _raised(problem: Problem, candidate: Candidate, knob: str, tried: set[Candidate]) -> Candidate:
    raised, has_moved = [], False
    for index, (config, settings) in enumerate(zip(problem.configs, candidate, strict=True)):
        values = space.nearest_values(config, settings)
        place, ladder = len(config.fields) + space.KNOBS.index(knob), getattr(config, knob).values
        is_unmoved = len({space.values_of(config, other[index])[place] for other in tried}) == 1
        if is_unmoved and (higher := [rung for rung in ladder if rung > values[place]][:RUNGS]):
            values[place], has_moved = higher[-1], True
        raised.append(space.settings_from(config, values))
    return tuple(raised) if has_moved else candidate


def _takes_one_request_at_a_time(problem: Problem, target: Target) -> bool:
    """For each instance. That is how Triton schedules a model with no batcher, and so needs no test."""
    own = [config for config in problem.configs if target.path == (target.name,) == (config.baseline.name,)]
    return any(not space.has_batcher(each, each.baseline) and each.baseline.instance_kind != "MODEL" for each in own)
