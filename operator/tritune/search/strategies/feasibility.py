"""The chance that a candidate works, given which have and which have not."""

import math
from collections.abc import Callable, Iterator
from functools import partial
from statistics import fmean

from tritune.api.reasons import Reason
from tritune.api.results import Settings
from tritune.search import space
from tritune.search.evidence import Evidence
from tritune.search.problem import Candidate, ConfigAxes, Problem
from tritune.search.steps import Observation

Suspicion = tuple[int, Callable[[Settings], float]]
"""A model's index, and the chance that it fails with some settings if this trait of a failed config was the cause."""

NOT_FOR_SIZE = (Reason.CONFIG_NOT_APPLIED, Reason.INVALID_CONFIG)
RECENT_FAILURES = 12
CERTAINTY = 0.85
"""Blame is a guess. Only what `smaller_failure` rules out is never tried."""


class Feasibility:
    """A failure is blamed, in equal parts, on those of its traits that no working config had.

    A size is taken to fail from some point between the largest that worked and the one that did not, so that a
    wall is found by bisection.
    """

    def __init__(self, evidence: Evidence) -> None:
        self.problem, self.evidence = evidence.problem, evidence
        failures = list(evidence.failed_configs.values())[-RECENT_FAILURES:]
        self.working = {point.candidate for point in evidence.repeats} - evidence.failed_configs.keys()
        self._worked = [set(settings) for settings in zip(*self.working, strict=True)] if failures else []
        self.blame = [suspects for failure in failures if self.working and (suspects := list(self._suspects(failure)))]

    def of(self, candidate: Candidate) -> float:
        if candidate in self.evidence.failed_configs or not space.is_legal(self.problem, candidate):
            return 0
        if candidate in self.working:
            return 1
        if smaller_failure(self.evidence, candidate):
            return 0
        risks = [fmean(risk(candidate[index]) for index, risk in suspects) for suspects in self.blame]
        return math.prod(1 - CERTAINTY * risk for risk in risks)

    def _suspects(self, failure: Observation) -> Iterator[Suspicion]:
        failed, batch_only = failure.point.candidate, failure.reason == Reason.ENGINE_BATCH_LIMIT
        for index, (config, worked) in enumerate(zip(self.problem.configs, self._worked, strict=True)):
            for powers in ((1, 0),) if batch_only else ((1, 0), (0, 1), (1, 1)):
                size = partial(_log_size, *powers)
                if size(failed[index]) > (safe := max(map(size, worked))):
                    yield index, partial(_share_of_the_way, size, safe, size(failed[index]))
            if not batch_only:
                for place, value in enumerate(space.values_of(config, failed[index])[: -len(space.LADDERS)]):
                    if not any(map(has_value := partial(_has_value, config, place, value), worked)):
                        yield index, has_value


def smaller_failure(evidence: Evidence, candidate: Candidate, *, spare_listed: bool = False) -> Observation | None:
    """A failed config that this one would fail like. With `spare_listed`, a listed value is never given up."""
    if candidate == evidence.problem.baseline:
        return None
    for failure in evidence.failed_configs.values():
        if failure.reason not in NOT_FOR_SIZE and _follows(evidence.problem, failure, candidate, spare_listed):
            return failure
    return None


def _follows(problem: Problem, failure: Observation, candidate: Candidate, spare_listed: bool) -> bool:
    any_instances = failure.reason == Reason.ENGINE_BATCH_LIMIT
    for config, failed, settings in zip(problem.configs, failure.point.candidate, candidate, strict=True):
        batch = settings.max_batch_size - failed.max_batch_size
        instances = 0 if any_instances else settings.instance_count - failed.instance_count
        if batch < 0 or instances < 0 or _other_knobs(settings, failed) != _other_knobs(failed, failed):
            return False
        if spare_listed and ((batch and config.max_batch_size.listed) or (instances and config.instance_count.listed)):
            return False
    return True


def _other_knobs(settings: Settings, smaller: Settings) -> tuple[object, ...]:
    preferred = tuple(size for size in settings.preferred_batch_sizes if size <= smaller.max_batch_size)
    batcher = settings.dynamic_batching, settings.max_queue_delay_microseconds, preferred
    return settings.instance_kind, batcher, settings.fields


def _has_value(config: ConfigAxes, place: int, value: object, settings: Settings) -> float:
    return float(space.values_of(config, settings)[place] == value)


def _log_size(batch_power: int, instance_power: int, settings: Settings) -> float:
    return math.log(max(settings.max_batch_size**batch_power * settings.instance_count**instance_power, 1))


def _share_of_the_way(size: Callable[[Settings], float], safe: float, failed: float, settings: Settings) -> float:
    return min(max((size(settings) - safe) / (failed - safe), 0), 1)
