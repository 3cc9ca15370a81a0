"""The largest batch that a model's file takes, and the highest concurrency that the load generator holds."""

from collections.abc import Sequence
from dataclasses import replace

from tritune.search.problem import Axis, ConfigAxes, Problem, Target
from tritune.search.steps import Observation


def up_to_the_ceilings(problem: Problem, history: Sequence[Observation]) -> Problem:
    """A range of batch sizes gains the ceiling, which is often the best size and seldom a power of 2."""
    if any(any(seen.most_concurrency) for seen in history):
        problem = replace(problem, targets=tuple(_under(each, history) for each in problem.targets))
    ceilings = {name: size for seen in history for name, size in seen.batch_ceilings.items()}
    if not ceilings:
        return problem
    return replace(problem, configs=tuple(_with(each, ceilings.get(each.baseline.name, 0)) for each in problem.configs))


def _under(target: Target, history: Sequence[Observation]) -> Target:
    """The latest ceiling rests on the most that is known. A load that was measured stays in the range all the same."""
    pairs = (pair for seen in history for pair in zip(seen.point.load, seen.most_concurrency, strict=False))
    own = [(traffic, most) for traffic, most in pairs if traffic.name == target.name]
    latest, most = own[-1] if own else (None, None)
    if not (latest and most) or target.concurrency.listed:
        return target
    of_the_smallest = most * latest.client_batch_size // target.client_batch_size.values[0]
    values = target.concurrency.values
    top = min(max(of_the_smallest, values[0], *(traffic.concurrency for traffic, _ in own)), values[-1])
    return replace(target, concurrency=Axis((*(value for value in values if value < top), top)))


def _with(config: ConfigAxes, ceiling: int) -> ConfigAxes:
    sizes = config.max_batch_size
    if sizes.listed or not sizes.values[0] < ceiling < sizes.values[-1]:
        return config
    floor = config.batch_floor if config.baseline.max_batch_size else min(config.batch_floor, ceiling)
    return replace(config, max_batch_size=Axis(tuple(sorted({*sizes.values, ceiling}))), batch_floor=floor)
