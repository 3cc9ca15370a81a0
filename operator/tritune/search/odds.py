"""The chance that a candidate works, given which have and which have not."""

import math
from collections.abc import Callable, Iterator
from functools import partial

from tritune.api.reasons import Reason
from tritune.search import space
from tritune.search.evidence import Evidence
from tritune.search.problem import Candidate
from tritune.search.steps import Observation

Suspicion = Callable[[Candidate], float]
"""The chance that a candidate fails, if this trait of a failed one was the cause."""

RECENT_FAILURES = 30
LEAST_ODDS = 0.01
"""Only what `Evidence` rules out is never tried."""


class Odds:
    """A failure is blamed, in equal parts, on those of its traits that no working config had.

    A size is taken to fail from some point between the largest that worked and the one that did not, so that a
    wall is found by bisection.
    """

    def __init__(self, evidence: Evidence) -> None:
        self.problem, self.evidence = evidence.problem, evidence
        failures = list(evidence.failed_configs.values())[-RECENT_FAILURES:]
        self.working = {point.candidate for point in evidence.repeats} - evidence.failed_configs.keys()
        self.blame = [suspects for failure in failures if self.working and (suspects := list(self._suspects(failure)))]

    def of(self, candidate: Candidate) -> float:
        if candidate in self.evidence.failed_configs or not space.is_legal(self.problem, candidate):
            return 0
        if candidate in self.working:
            return 1
        if self.evidence.smaller_failure(candidate):
            return 0
        chances = [1 - sum(suspect(candidate) for suspect in suspects) / len(suspects) for suspects in self.blame]
        return max(math.prod(chances), LEAST_ODDS)

    def _suspects(self, failure: Observation) -> Iterator[Suspicion]:
        failed, batch_only = failure.point.candidate, failure.reason == Reason.ENGINE_BATCH_LIMIT
        for index, config in enumerate(self.problem.configs):
            for powers in ((1, 0),) if batch_only else ((1, 0), (0, 1), (1, 1)):
                size = partial(_log_size, index, *powers)
                if size(failed) > (safe := max(map(size, self.working))):
                    yield partial(_share_of_the_way, size, safe, size(failed))
            if not batch_only:
                worked = [space.values_of(config, candidate[index]) for candidate in self.working]
                for place, value in enumerate(space.values_of(config, failed[index])[: -len(space.LADDERS)]):
                    if all(values[place] != value for values in worked):
                        yield partial(self._has_value, index, place, value)

    def _has_value(self, index: int, place: int, value: object, candidate: Candidate) -> float:
        return float(space.values_of(self.problem.configs[index], candidate[index])[place] == value)


def _log_size(index: int, batch_power: int, instance_power: int, candidate: Candidate) -> float:
    settings = candidate[index]
    return math.log(max(settings.max_batch_size**batch_power * settings.instance_count**instance_power, 1))


def _share_of_the_way(size: Callable[[Candidate], float], safe: float, failed: float, candidate: Candidate) -> float:
    return min(max((size(candidate) - safe) / (failed - safe), 0), 1)
