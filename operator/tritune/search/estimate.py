"""What repeated readings say of the truth. Every figure here is a logarithm.

    reading = truth + error - slowdown

The error is normal. The slowdown is what other work on the machine costs: nothing with some chance, and otherwise
half-normal. How large both are is the machine's `Regime`, which is learnt from the repeats of all points together.
So no reading is discarded: a slow one says little of its point, and widens the intervals of all.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from statistics import fmean
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tritune.api.metrics import FIRST_TOKEN, INTER_TOKEN, METRICS, PACE, Metric, Unit
from tritune.search import space
from tritune.search.problem import Candidate, Point, Problem
from tritune.search.ranking import log, objective_shares
from tritune.search.steps import Observation

Array = NDArray[np.float64]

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
"""It depends on which long prompts happen to meet."""
POISSON_TAIL_NOISE = 0.15
"""For one long reading of an LLM. Which bursts a schedule happens to hold matters more than the machine."""
AMPLE_SPARE, LEAST_SPARE = 0.12, 0.03
"""With less of its batches to spare, a server's queue builds and drains so slowly that a reading shows little of it."""
PRIOR_REPEATS = 2
"""The noise floors above weigh as much as this many repeats."""

SLOWDOWN = math.log(1.25)
"""A reading that is this far from its point's estimate has half its weight, and little beyond."""
BY_THE_LOAD = math.log(1.6) - SLOWDOWN
"""A batch may take this much longer under another kind of load, with no other work on the machine."""
WORST_SLOWDOWN = math.log(3.5)
"""What other work is taken to do to a server at most. So even the slowest reading bounds the truth."""
WORSE_STILL = 0.02
"""A factor on the chance of a slowdown beyond that."""
OUTLIERS = 3e-5
"""The share of readings that may be anything, even too fast. It is tiny, since slowed readings often agree too."""
MAX_UTILIZATION = 0.8
"""Up to this, a server does not fall behind by chance."""
OUTSIDE = 0.025
"""The chance that the truth lies beyond one end of an interval."""
STEP = 0.004
"""Of the grid on which a posterior is computed."""


class Regime(NamedTuple):
    scatter: float
    """The error, as a multiple of its floor."""
    slowed: float
    """The chance that a reading is slowed."""
    scale: float
    """Of the slowdown."""
    prior: float


REGIMES = [
    Regime(scatter, slowed, scale, first * second)
    for scatter, first in ((1, 0.7), (2, 0.22), (4, 0.08))
    for slowed, scale, second in ((0.01, 0.7, 0.9), (0.35, 0.8, 0.07), (0.9, 0.4, 0.02), (0.9, 0.8, 0.01))
] + [Regime(8, 0.9, 0.2, 0.04)]
"""In the last one the machine is so seldom at its best that the mean of the readings says more than the fastest."""
_SCATTER, _SLOWED, _SCALE, _PRIOR = np.array(REGIMES).T[..., None]
_IS_NOISY = _SLOWED[:, 0] > min(_SLOWED)
HINT_ODDS = 10
"""How much likelier a noisy regime is after a sign of other work that no repeat has tested."""


def floor(metric: Metric) -> float:
    if metric in FIRST_TOKEN:
        return FIRST_TOKEN_NOISE
    if metric in INTER_TOKEN and metric in TAILS:
        return INTER_TOKEN_NOISE
    if metric in TAILS:
        return TAIL_NOISE
    return MEMORY_NOISE if METRICS[metric].unit is Unit.MEMORY else SPEED_NOISE


def left_to_chance(metric: Metric) -> float:
    """The share of `chance_error` that it has. A request's pace is already a mean over its tokens."""
    return 0 if metric not in TAILS else 0.3 if metric in PACE else 1


def chance_error(used: Array | float, by_queue: Array | float, batch: Array | float, luck: Array | float) -> Array:
    """Of a tail under random arrivals in one long reading, while that share of batches of that size is `used`.

    A request waits for the batch under way and then for its own. The share beyond that, `by_queue`, is left to chance.
    So is whether a batch overflows, though less so for a large one. The factors are fitted to simulated readings
    with plain Poisson arrivals, and `luck` is `Evidence.luck`.
    """
    usual = 0.3 * luck * np.hypot(np.clip(by_queue, 0, 1), np.square(used) / np.sqrt(np.maximum(used * batch, 1)))
    spare = np.maximum(1 - used, LEAST_SPARE)
    return np.asarray(np.maximum(usual, POISSON_TAIL_NOISE * AMPLE_SPARE / spare * (spare < AMPLE_SPARE)))


class Datum(NamedTuple):
    value: float
    """Greater is faster."""
    floor: float
    least_error: float
    """From the scatter of the measurement's own windows."""
    may_be_too_fast: bool = True
    """False for a confirming reading. However many slower ones agree, a neighbour may have slowed them all."""

    @classmethod
    def of(cls, seen: Observation, value: float, floor: float, least_error: float = 0) -> "Datum":
        """A reading of the search is short, from another server, and may have been chosen for its luck."""
        times = 1 if seen.confirming else 2
        return cls(value, times * floor, times * max(seen.noise or 0, least_error), not seen.confirming)


@dataclass(frozen=True)
class Posterior:
    """The chance of each multiple of STEP, from the `first` on."""

    first: int
    by_regime: Array
    regimes: Array
    """The chance of each."""

    @cached_property
    def chances(self) -> Array:
        chances: Array = self.regimes @ self.by_regime
        return chances

    def __sub__(self, other: "Posterior") -> "Posterior":
        """The difference of two truths. Both were measured on one machine, and so under one regime."""
        first = self.first - other.first - len(other.chances) + 1
        pairs = zip(self.by_regime, other.by_regime, strict=True)
        return Posterior(first, np.array([np.convolve(ours, theirs[::-1]) for ours, theirs in pairs]), self.regimes)

    def chance_under(self, value: float) -> float:
        return float(self.chances[: max(math.ceil(value / STEP) - self.first, 0)].sum())

    def quantile(self, share: float) -> float:
        return STEP * (self.first + int(np.searchsorted(self.chances.cumsum(), share)))


@lru_cache(maxsize=256)
def _fit(samples: tuple[Datum, ...], exposure: float) -> tuple[int, Array, Array]:
    """The grid's start, the posterior under each regime, and each regime's log marginal likelihood."""
    values, margin = [each.value for each in samples], 0.3 + 4 * max(each.least_error for each in samples)
    first = math.floor((min(values) - margin) / STEP)
    truths = STEP * np.arange(first, (max(values) + margin + exposure * WORST_SLOWDOWN) / STEP)
    logs = np.zeros((len(REGIMES), len(truths)))
    for each in samples:
        error, loss = np.maximum(_SCATTER * each.floor, each.least_error), truths - each.value
        spread = np.hypot(error, exposure * _SCALE)
        # A normal error plus a half-normal slowdown is skew-normal. tanh stands in for erf.
        skew = 1 + np.tanh(0.85 * exposure * _SCALE * loss / spread / error)
        calm, slowed = (np.exp(-0.5 * (loss / width) ** 2) / width for width in (error, spread))
        slowed *= np.where(loss < exposure * WORST_SLOWDOWN + error, 1, WORSE_STILL)
        odd = np.where(loss < 0, OUTLIERS if each.may_be_too_fast else 1e-30, 1e-9) / (1 + loss**2)
        logs += np.log((1 - _SLOWED) * calm + _SLOWED * skew * slowed + odd)
    peaks = logs.max(axis=1, keepdims=True)
    likelihoods = np.exp(logs - peaks)
    totals = likelihoods.sum(axis=1, keepdims=True)
    return first, likelihoods / totals, (peaks + np.log(totals))[:, 0]


class Noise:
    """What the repeats of each point say of the machine, and so of every reading."""

    def __init__(
        self,
        problem: Problem,
        groups: Iterable[Sequence[Observation]],
        *,
        has_hint: bool = False,
        slowdowns: Mapping[int, float] | None = None,
    ) -> None:
        """`slowdowns` are those that other points' readings have shown, by the id of the reading."""
        self.problem, self._has_hint, self._slowdowns = problem, has_hint, slowdowns or {}
        self._groups = [group for group in groups if len(group) > 1]
        self._scatter: dict[tuple[int, Metric], float] = {}

    @cached_property
    def is_high(self) -> bool:
        """Whether other work probably slows some of the readings, or has plainly slowed one."""
        values = ([each.value for each in _of_this_run(*pair)] for pair in zip(self._groups, self._paces, strict=True))
        spreads = (*(max(own) - min(own) for own in values if own), *self._slowdowns.values())
        is_plain = max(spreads, default=0) > 2 * SLOWDOWN
        return is_plain or bool(self._regimes[_IS_NOISY].sum() > 0.5)

    @property
    def is_constant(self) -> bool:
        """Whether other work probably slows nearly all the readings."""
        return bool(self._regimes[_SLOWED[:, 0] == max(_SLOWED)].sum() > 0.5)

    def posterior(self, samples: Iterable[Datum], exposure: float = 1) -> Posterior:
        """`exposure` is the share of a slowdown that reaches the figure."""
        first, by_regime, _ = _fit(tuple(samples), exposure)
        return Posterior(first, by_regime, self._regimes)

    def weight(self, seen: Observation) -> float:
        """In the figures of its point: near 1 if it agrees with the estimate, and near 0 if it is far from it."""
        distance = max(self._distances.get(id(seen), 0), self._slowdowns.get(id(seen), 0))
        return 1 / (1 + (distance / SLOWDOWN) ** 12)

    def of_mean(self, repeats: Sequence[Observation], target: int, metric: Metric) -> float:
        """The standard error of their weighted mean."""
        scatter, is_memory = self.scatter(target, metric), METRICS[metric].unit is Unit.MEMORY
        errors = (self.weight(each) * max(scatter, 0 if is_memory else each.noise or 0) for each in repeats)
        return math.hypot(*errors) / sum(map(self.weight, repeats))

    def of_score(self, repeats: Sequence[Observation]) -> float:
        """The errors of several objectives are added in full, since one slow moment moves them all."""
        shares = objective_shares(self.problem)
        return sum(abs(share) * self.of_mean(repeats, target, metric) for target, metric, share in shares)

    def scatter(self, target: int, metric: Metric) -> float:
        """The standard deviation of a short reading that was not slowed."""
        if (target, metric) not in self._scatter:
            squares, freedom = PRIOR_REPEATS * floor(metric) ** 2, float(PRIOR_REPEATS)
            for group in self._groups:
                if short := [each for each in group if metric in each.readings[target] and not each.soak]:
                    logs, weights = [log(each.readings[target][metric]) for each in short], [*map(self.weight, short)]
                    mean = fmean(logs, weights)
                    squares += sum(w * (value - mean) ** 2 for w, value in zip(weights, logs, strict=True))
                    freedom += sum(weights) - fmean(weights, weights)
            self._scatter[target, metric] = max(floor(metric), math.sqrt(squares / freedom))
        return self._scatter[target, metric]

    @cached_property
    def _paces(self) -> list[list[Datum]]:
        return [paces(self.problem, group) for group in self._groups]

    @cached_property
    def _regimes(self) -> Array:
        logs = np.log(_PRIOR[:, 0] * np.where(_IS_NOISY & self._has_hint, HINT_ODDS, 1))
        for group, samples in zip(self._groups, self._paces, strict=True):
            if len(own := _of_this_run(group, samples)) > 1:
                logs += _fit(own, 1)[2]
        chances: Array = np.exp(logs - logs.max())
        return chances / float(chances.sum())

    @cached_property
    def _distances(self) -> dict[int, float]:
        """Of each repeated reading from its point's estimate."""
        distances = {}
        for group, samples in zip(self._groups, self._paces, strict=True):
            own = _of_this_run(group, samples) or samples
            # On a machine that is never quiet the truth lies above every reading, and the fastest come nearest.
            middle = min(self.posterior(own).quantile(0.5), max(each.value for each in own))
            for seen, each in zip(group, samples, strict=True):
                distances[id(seen)] = abs(each.value - middle)
        return distances


def _of_this_run(group: Sequence[Observation], samples: Sequence[Datum]) -> tuple[Datum, ...]:
    """Earlier runs are left out, since they may have had a faster node."""
    return tuple(each for seen, each in zip(group, samples, strict=True) if not seen.inherited)


def paces(problem: Problem, repeats: Sequence[Observation]) -> list[Datum]:
    """How fast the machine was during each of one point's readings."""
    is_a_rate = bool(repeats[0].point.load[0].request_rate)
    # Near its highest rate a config may tip into large, slow batches by itself, which says nothing of the machine.
    if is_a_rate and not any(has_room(problem, each) for each in repeats):
        return [Datum(0, WORST_SLOWDOWN, 0)] * len(repeats)
    return [Datum.of(each, speed(each), TAIL_NOISE if is_a_rate else SPEED_NOISE) for each in repeats]


def speed(seen: Observation) -> float:
    """The log throughput. Under a request rate that is given, so the time of a batch stands in for it."""
    if seen.point.load[0].request_rate:
        return -fmean(log(own.get(Metric.COMPUTE_TIME) or own.get(Metric.LATENCY_MEAN, 0)) for own in seen.readings)
    return fmean(log(own.get(Metric.THROUGHPUT, 0)) for own in seen.readings)


def top_speed(probes: Iterable[Observation], candidate: Candidate, default: float = math.inf) -> float:
    """The highest `speed` of a config among them."""
    return max((speed(each) for each in probes if each.point.candidate == candidate), default=default)


def nearly_fills(point: Point, probes: Iterable[Observation]) -> bool:
    """Whether its rates come near the most that its config served in these probes. False if it has none."""
    wanted = fmean(log(traffic.level * traffic.rows) for traffic in point.load)
    return wanted > top_speed(probes, point.candidate) + log(MAX_UTILIZATION)


def slowdown(seen: Observation, others: Iterable[Observation]) -> float:
    """How much more quickly a model has run batches that were no smaller. Only other work explains much of that."""
    comparable = (each for each in others if each.readings and len(each.point.load) == len(seen.point.load))
    return max((_slowdown(seen, each) for each in comparable if seen.readings and not each.inherited), default=0)


def _slowdown(seen: Observation, other: Observation) -> float:
    pairs = list(zip(seen.point.load, other.point.load, strict=True))
    is_same_kind = all(ours.arrivals == theirs.arrivals for ours, theirs in pairs)
    is_as_busy = is_same_kind and all(theirs.level >= 0.9 * ours.level for ours, theirs in pairs)
    is_alone = sum(traffic.concurrency or math.inf for traffic in seen.point.load) == 1
    has_one_model = len(seen.point.candidate) == 1
    found = 0.0
    for ours, theirs in zip(seen.point.candidate, other.point.candidate, strict=True):
        slow, fast = seen.of_model(ours.name), other.of_model(ours.name)
        if (
            (ours.instance_count, ours.instance_kind, ours.fields)
            == (theirs.instance_count, theirs.instance_kind, theirs.fields)
            and (has_one_model or seen.point.candidate == other.point.candidate)
            and theirs.max_batch_size >= ours.max_batch_size
            # Instances that run together slow each other.
            and (is_as_busy or is_alone or (has_one_model and ours.instance_count == 1))
            and fast.get(Metric.MEAN_BATCH_SIZE, 0) >= 0.9 * slow.get(Metric.MEAN_BATCH_SIZE, math.inf)
            and fast.get(Metric.COMPUTE_TIME)
        ):
            found = max(found, log(slow.get(Metric.COMPUTE_TIME, 0)) - log(fast[Metric.COMPUTE_TIME]))
    return found if is_same_kind and seen.point.load[0].request_rate else found - BY_THE_LOAD


def utilization(problem: Problem, seen: Observation, target: int) -> float:
    """Under a rate: the share of the instances' batches that is in use, by Little's law. 0 if that cannot be told."""
    traffic = seen.point.load[target]
    running = traffic.level * traffic.rows * seen.readings[target].get(Metric.COMPUTE_TIME, 0) / 1000
    for config, settings in zip(problem.configs, seen.point.candidate, strict=True):
        if problem.targets[target].path == (settings.name,) and settings.instance_kind != "MODEL" and not config.engine:
            batch = max(space.largest_batch(config, settings), traffic.rows)
            return running / batch / space.instances(problem, settings)
    return 0


def has_room(problem: Problem, seen: Observation) -> bool:
    targets = range(len(problem.targets))
    return not problem.has_engine and all(utilization(problem, seen, each) <= MAX_UTILIZATION for each in targets)
