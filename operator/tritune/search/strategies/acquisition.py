"""The acquisition function: constrained expected improvement, divided by the cost of the measurement.

f   a log figure [candidate, load, sample], with mean m and variance v    n   the noise of one reading
I   improvement on the best point [candidate, load, sample]               p   chance that a candidate works
value(candidate, load) = p E[I] / (duration x reload cost)
"""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from tritune.api.metrics import Metric
from tritune.search import space
from tritune.search.evidence import Evidence
from tritune.search.problem import Candidate, Point
from tritune.search.ranking import bounds, log, objective_shares, rank_key
from tritune.search.steps import Observation
from tritune.search.strategies import load_grid
from tritune.search.strategies.feasibility import Feasibility
from tritune.search.strategies.load_grid import LoadCeiling, Pair
from tritune.search.surrogate.features import Array, Features
from tritune.search.surrogate.posterior import Figure, Surrogate

MAX_REPEATS = 2
RELOAD_COST = 1.7
"""A measurement that needs a reload takes this many times as long as one that does not."""
QUICK_LATENCY_MS = 50
"""Up to this latency a measurement takes its minimum time."""
SLOWNESS = 0.3
"""The value falls with this power of a measurement's length. Not in full, since a slow winner is still the winner."""
SECOND_LOAD = 0.6
"""A new config may need a second load to show what it can do. This share of that further gain is counted."""
NEGLIGIBLE_GAIN = 0.012
"""The first part of any gain counts for nothing, so that ties are not measured again and again."""
LIMIT_MARGIN = 0.003
"""Aim this far inside a bound, since a winner on the very edge fails half of its confirmations."""
NEARER_MISS = 0.12
"""While nothing keeps the constraints, keeping them is worth 1 and missing by a factor of e less is worth this."""
SIZE_PENALTY = 0.015, 0.003, 0.012
"""The score that is given up for a factor of e in instances, batch limit and load: enough to break ties."""


class Suggestion(NamedTuple):
    value: float
    candidate: Candidate
    load: tuple[Pair, ...]


class Acquisition:
    def __init__(
        self, evidence: Evidence, surrogate: Surrogate, estimates: Sequence[Observation], head_start: float = 0
    ) -> None:
        """`estimates` are the points to beat, best first, and by `head_start` more than is negligible."""
        self.problem, self.evidence, self.surrogate = evidence.problem, evidence, surrogate
        self.feasibility = Feasibility(evidence)
        self.serving = evidence.history[-1].point.candidate
        self.ceilings = [LoadCeiling.of(surrogate.observations, target) for target in range(len(self.problem.targets))]
        self.best_loads = {each.point.candidate: each.point.load for each in reversed(estimates)}
        ranks = [rank_key(self.problem, each.readings) for each in estimates]
        penalty = _size_penalty(Features.of_points(self.problem, [each.point for each in estimates])).ravel().tolist()
        place = max(range(len(ranks)), key=lambda at: ranks[at]._replace(score=ranks[at].score - penalty[at]))
        self.best, self.allowance = estimates[place], penalty[place] - NEGLIGIBLE_GAIN - head_start

    def point(self, suggestion: Suggestion) -> Point:
        load = []
        for target, pair, ceiling in zip(self.problem.targets, suggestion.load, self.ceilings, strict=True):
            concurrency, size = ceiling.clip(target, space.client_batch_sizes(target, suggestion.candidate), *pair)
            load.append(target.traffic(concurrency, size))
        return Point(suggestion.candidate, tuple(load))

    def evaluate(self, pool: Iterable[Candidate]) -> list[Suggestion]:
        """Each candidate that may beat the best, at its most promising load."""
        chances = {candidate: chance for candidate in pool if (chance := self.feasibility.of(candidate))}
        if not chances:
            return []
        # A new config is judged under the ceiling that its first measurement may raise, which saves a reload.
        ahead = [ceiling.ahead() for ceiling in self.ceilings]
        turn = len(self.evidence.history)
        grids = [
            load_grid.loads_for(self.problem, candidate, self.best_loads[candidate], self.ceilings, turn)
            if candidate in self.best_loads
            else load_grid.loads_for(self.problem, candidate, self.best.point.load, ahead, turn)
            for candidate in chances
        ]
        features = Features.of(self.problem, list(chances), *np.array(grids).transpose(3, 2, 0, 1))
        samples = self._once_measured(features)
        gains = self._improvement(features, samples) / self._duration(features, samples)
        by_load, by_config = gains.mean(axis=-1), gains.max(axis=1).mean(axis=-1)
        found = []
        for candidate, grid, own, at_best_load in zip(chances, grids, by_load, by_config, strict=True):
            share = chances[candidate] / (1 if candidate == self.serving else RELOAD_COST)
            for place in np.argsort(-own, kind="stable")[: np.count_nonzero(own)]:
                # value = p / reload cost x (E[I] + SECOND_LOAD (E[max of I over loads] - E[I])), each I per duration
                gain = own[place] + SECOND_LOAD * (candidate not in self.best_loads) * (at_best_load - own[place])
                if self._is_open(suggestion := Suggestion(share * float(gain), candidate, grid[place])):
                    found.append(suggestion)
                    break
        return found

    def _is_open(self, suggestion: Suggestion) -> bool:
        candidate = suggestion.candidate
        if candidate not in self.feasibility.working and candidate not in self.evidence.failed_loads:
            return True
        point = self.point(suggestion)
        return len(self.evidence.repeats.get(point, ())) < MAX_REPEATS and not self.evidence.has_failed(point)

    def _once_measured(self, features: Features) -> dict[Figure, Array]:
        """Samples of each point's posterior mean after one more reading, which noise keeps near the present mean."""
        samples = self.surrogate.sample(features)
        for figure, logs in samples.items():
            mean = logs.mean(axis=-1, keepdims=True)
            variance = np.square(logs - mean).mean(axis=-1, keepdims=True)
            # f' = m + (f - m) sqrt(v / (v + n^2))
            noise = self.surrogate.noise.scatter(*figure)
            samples[figure] = mean + (logs - mean) * np.sqrt(variance / (variance + noise**2))
        return samples

    def _improvement(self, features: Features, samples: dict[Figure, Array]) -> Array:
        breach, best_breach = np.zeros_like(samples[0, Metric.THROUGHPUT]), 0.0
        # gain = sum of weight (f - f_best) - (size penalty - the best's) - what is negligible
        gain = breach + (self.allowance - _size_penalty(features))
        for target, metric, share in objective_shares(self.problem):
            if metric in self.best.readings[target]:
                gain += share * (samples[target, metric] - log(self.best.readings[target][metric]))
        for bound in bounds(self.problem):
            if bound.metric in self.best.readings[bound.target]:
                over = (samples[bound.target, bound.metric] - log(bound.limit)) * (1 if bound.is_upper else -1)
                breach += np.maximum(over + LIMIT_MARGIN, 0)
                best_breach += max(-bound.room(self.best.readings), 0)
        if best_breach:
            return np.where(breach > 0, NEARER_MISS * np.maximum(best_breach - breach, 0), 1 + np.clip(gain, -0.5, 1))
        # I = max(gain, 0) where every bound is kept, else 0
        return np.asarray(np.maximum(gain, 0) * (breach == 0))

    def _duration(self, features: Features, samples: dict[Figure, Array]) -> Array:
        """max(latency / the best point's, 1) ^ SLOWNESS, since a measurement lasts many latencies."""
        latency_ms, best_ms = np.full(1, QUICK_LATENCY_MS, np.float32), float(QUICK_LATENCY_MS)
        for target, (traffic, readings) in enumerate(zip(self.best.point.load, self.best.readings, strict=True)):
            speed = np.exp(samples[target, Metric.THROUGHPUT].mean(axis=-1))
            latency_ms = np.maximum(latency_ms, 1000 * features.in_flight[target] / speed)
            best_ms = max(best_ms, 1000 * traffic.concurrency * traffic.rows / readings[Metric.THROUGHPUT])
        return np.asarray(np.maximum(latency_ms / best_ms, 1) ** SLOWNESS)[..., None]


def _size_penalty(features: Features) -> Array:
    instances, batch, load = SIZE_PENALTY
    size = (instances * np.log(features.instances) + batch * np.log(features.batch_limit)).sum(axis=0)
    return np.asarray(size + load * np.log(features.in_flight).mean(axis=0))[..., None]
