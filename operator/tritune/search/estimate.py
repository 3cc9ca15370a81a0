"""How far a reading may be from the truth. All figures are standard deviations of its logarithm."""

import math
from collections.abc import Iterable, Sequence

from tritune.api.metrics import FIRST_TOKEN, INTER_TOKEN, METRICS, Metric, Unit
from tritune.search.problem import Problem
from tritune.search.ranking import log, objective_shares
from tritune.search.steps import Observation

TAILS = (
    Metric.LATENCY_P90,
    Metric.LATENCY_P95,
    Metric.LATENCY_P99,
    *FIRST_TOKEN[2:],
    *INTER_TOKEN[2:],
    Metric.TOKEN_GAP_P99,
)
# What a few seconds of perf_analyzer give on a quiet machine. No reading is trusted more than this.
SPEED_NOISE = 0.02
TAIL_NOISE = 0.045
MEMORY_NOISE = 0.01
INTER_TOKEN_NOISE = 0.03
"""Each request's figure is already a mean over its tokens."""
FIRST_TOKEN_NOISE = 0.1
"""It hangs on which long prompts happen to meet."""
PRIOR_REPEATS = 2
"""The floors weigh as much as this many repeats."""


def floor(metric: Metric) -> float:
    if metric in FIRST_TOKEN:
        return FIRST_TOKEN_NOISE
    if metric in INTER_TOKEN and metric in TAILS:
        return INTER_TOKEN_NOISE
    if metric in TAILS:
        return TAIL_NOISE
    return MEMORY_NOISE if METRICS[metric].unit is Unit.MEMORY else SPEED_NOISE


class Noise:
    """The largest of three: the floor, the scatter of repeated points, and what a measurement says of itself."""

    def __init__(self, problem: Problem, groups: Iterable[Sequence[Observation]]) -> None:
        self.problem = problem
        self._groups = [group for group in groups if len(group) > 1]
        self._scatter: dict[tuple[int, Metric], float] = {}

    def of_mean(self, repeats: Sequence[Observation], target: int, metric: Metric) -> float:
        scatter = self.scatter(target, metric)
        if METRICS[metric].unit is Unit.MEMORY:
            return scatter / math.sqrt(len(repeats))
        return math.hypot(*(max(scatter, repeat.noise or 0) for repeat in repeats)) / len(repeats)

    def of_score(self, repeats: Sequence[Observation]) -> float:
        """The errors of several objectives are added in full, since one slow moment moves them all."""
        return sum(
            abs(share) * self.of_mean(repeats, target, metric)
            for target, metric, share in objective_shares(self.problem)
        )

    def scatter(self, target: int, metric: Metric) -> float:
        if (target, metric) not in self._scatter:
            squares, freedom = PRIOR_REPEATS * floor(metric) ** 2, PRIOR_REPEATS
            for group in self._groups:
                if logs := [log(each.readings[target][metric]) for each in group if metric in each.readings[target]]:
                    mean = sum(logs) / len(logs)
                    squares += sum((value - mean) ** 2 for value in logs)
                    freedom += len(logs) - 1
            self._scatter[target, metric] = max(floor(metric), math.sqrt(squares / freedom))
        return self._scatter[target, metric]
