"""The largest batch that a model's file takes, as its failures have told."""

from collections.abc import Iterable
from dataclasses import replace

from tritune.search.problem import Axis, ConfigAxes, Problem
from tritune.search.steps import Observation


def up_to_the_ceilings(problem: Problem, history: Iterable[Observation]) -> Problem:
    """A range of batch sizes gains the ceiling, which is often the best size and seldom a power of 2."""
    ceilings = {name: size for seen in history for name, size in seen.batch_ceilings.items()}
    if not ceilings:
        return problem
    return replace(problem, configs=tuple(_with(each, ceilings.get(each.baseline.name, 0)) for each in problem.configs))


def _with(config: ConfigAxes, ceiling: int) -> ConfigAxes:
    sizes = config.max_batch_size
    if sizes.listed or not sizes.values[0] < ceiling < sizes.values[-1]:
        return config
    floor = config.batch_floor if config.baseline.max_batch_size else min(config.batch_floor, ceiling)
    return replace(config, max_batch_size=Axis(tuple(sorted({*sizes.values, ceiling}))), batch_floor=floor)
