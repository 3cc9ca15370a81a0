"""What measuring a point is worth: the gain that it is expected to show, over what it costs."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from tritune.api.metrics import Metric
from tritune.api.results import Traffic
from tritune.search import space
from tritune.search.evidence import Evidence
from tritune.search.problem import Candidate, Point
from tritune.search.ranking import bounds, log, objective_shares, rank_key
from tritune.search.steps import Observation
from tritune.search.strategies import load_grid
from tritune.search.strategies.feasibility import Odds
from tritune.search.strategies.load_grid import Pair, Reach
from tritune.search.surrogate.features import Array, Layout
from tritune.search.surrogate.posterior import Figure, Surrogate

MAX_REPEATS = 2
CHANGE_OF_CONFIG = 1.7
"""A measurement of another config costs this many of the loaded one."""
QUICK_LATENCY_MS = 50
"""Up to this latency a measurement takes its minimum time."""
SLOWNESS = 0.3
"""Worth falls with this power of a measurement's length. Not in full, since a slow winner is still the winner."""
SECOND_LOAD = 0.6
"""A new config may need a second load to show what it can do. This share of that further gain is counted."""
NEGLIGIBLE_GAIN = 0.012
"""The first part of any gain counts for nothing, so that ties are not measured again and again."""
LIMIT_MARGIN = 0.003
"""Aim this far inside a bound, since a winner on the very edge fails half of its confirmations."""
NEARER_MISS = 0.12
"""While nothing keeps the constraints, keeping them is worth 1 and missing by a factor of e less is worth this."""
THRIFT = 0.015, 0.003, 0.012
"""The score that is given up for a factor of e in instances, max batch size and load: enough to break ties."""


class Prospect(NamedTuple):
    worth: float
    candidate: Candidate
    load: tuple[Pair, ...]


class Prospects:
    def __init__(
        self, evidence: Evidence, surrogate: Surrogate, estimates: Sequence[Observation], head_start: float = 0
    ) -> None:
        """`estimates` are the points to beat, best first, and by `head_start` more than is negligible."""
        self.problem, self.evidence, self.surrogate = evidence.problem, evidence, surrogate
        self.odds = Odds(evidence)
        self.loaded = evidence.history[-1].point.candidate
        self.reaches = [Reach.of(surrogate.observations, target) for target in range(len(self.problem.targets))]
        self.best_loads = {each.point.candidate: each.point.load for each in reversed(estimates)}
        ranks = [rank_key(self.problem, each.readings) for each in estimates]
        thrift = _thrift(Layout.of_points(self.problem, [each.point for each in estimates])).ravel().tolist()
        place = max(range(len(ranks)), key=lambda at: ranks[at]._replace(score=ranks[at].score - thrift[at]))
        self.best, self.allowance = estimates[place], thrift[place] - NEGLIGIBLE_GAIN - head_start

    def point(self, prospect: Prospect) -> Point:
        load = []
        for target, pair, reach in zip(self.problem.targets, prospect.load, self.reaches, strict=True):
            concurrency, size = reach.clip(target, space.client_batch_sizes(target, prospect.candidate), *pair)
            load.append(Traffic(name=target.name, concurrency=concurrency, client_batch_size=size))
        return Point(prospect.candidate, tuple(load))

    def weigh(self, pool: Iterable[Candidate]) -> list[Prospect]:
        """Each candidate that may beat the best, at its most promising load."""
        odds = {candidate: chance for candidate in pool if (chance := self.odds.of(candidate))}
        if not odds:
            return []
        # A new config is judged by the loads that its first measurement may bring in reach, which saves a reload.
        ahead = [reach.ahead() for reach in self.reaches]
        turn = len(self.evidence.history)
        grids = [
            load_grid.to_weigh(self.problem, candidate, self.best_loads[candidate], self.reaches, turn)
            if candidate in self.best_loads
            else load_grid.to_weigh(self.problem, candidate, self.best.point.load, ahead, turn)
            for candidate in odds
        ]
        layout = Layout.of(self.problem, list(odds), *np.array(grids).transpose(3, 2, 0, 1))
        samples = self._once_measured(layout)
        gains = self._gains(layout, samples) / self._duration(layout, samples)
        by_load, by_config = gains.mean(axis=-1), gains.max(axis=1).mean(axis=-1)
        found = []
        for (candidate, chance), grid, own, at_best_load in zip(odds.items(), grids, by_load, by_config, strict=True):
            share = chance if candidate == self.loaded else chance / CHANGE_OF_CONFIG
            for place in np.argsort(-own, kind="stable")[: np.count_nonzero(own)]:
                gain = own[place] + SECOND_LOAD * (candidate not in self.best_loads) * (at_best_load - own[place])
                if self._is_open(prospect := Prospect(share * float(gain), candidate, grid[place])):
                    found.append(prospect)
                    break
        return found

    def _is_open(self, prospect: Prospect) -> bool:
        if prospect.candidate not in self.odds.working and prospect.candidate not in self.evidence.failed_loads:
            return True
        point = self.point(prospect)
        return len(self.evidence.repeats.get(point, ())) < MAX_REPEATS and not self.evidence.has_failed(point)

    def _once_measured(self, layout: Layout) -> dict[Figure, Array]:
        """Draws of what we would believe of each point after one reading, which noise keeps near today's belief."""
        samples = self.surrogate.sample(layout)
        for figure, logs in samples.items():
            mean = logs.mean(axis=-1, keepdims=True)
            variance = np.square(logs - mean).mean(axis=-1, keepdims=True)
            learnt = np.sqrt(variance / (variance + self.surrogate.noise.scatter(*figure) ** 2))
            samples[figure] = mean + (logs - mean) * learnt
        return samples

    def _gains(self, layout: Layout, samples: dict[Figure, Array]) -> Array:
        """By how much each point beats the best, [candidate, load, draw]."""
        breach, best_breach = np.zeros_like(samples[0, Metric.THROUGHPUT]), 0.0
        gain = breach + (self.allowance - _thrift(layout))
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
        return np.asarray(np.maximum(gain, 0) * (breach == 0))

    def _duration(self, layout: Layout, samples: dict[Figure, Array]) -> Array:
        """A penalty for taking longer to measure than the best point does."""
        latency_ms, best_ms = np.full(1, QUICK_LATENCY_MS, np.float32), float(QUICK_LATENCY_MS)
        for target, (traffic, readings) in enumerate(zip(self.best.point.load, self.best.readings, strict=True)):
            items = layout.concurrency[target] * layout.client_batch_size[target]
            speed = np.exp(samples[target, Metric.THROUGHPUT].mean(axis=-1))
            latency_ms = np.maximum(latency_ms, 1000 * items / speed)
            best_ms = max(best_ms, 1000 * traffic.concurrency * traffic.client_batch_size / readings[Metric.THROUGHPUT])
        return np.asarray(np.maximum(latency_ms / best_ms, 1) ** SLOWNESS)[..., None]


def _thrift(layout: Layout) -> Array:
    size = (THRIFT[0] * np.log(layout.instances) + THRIFT[1] * np.log(layout.max_batch_size)).sum(axis=0)
    return np.asarray(size + THRIFT[2] * np.log(layout.concurrency * layout.client_batch_size).mean(axis=0))[..., None]
