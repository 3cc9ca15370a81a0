"""An LLM engine's continuous batching, as a formula with four parameters.

A step gives each running sequence one token, and reads prompts with what is left of its token budget. It waits
a + b x sequences for memory and computes for p x tokens. A GPU does much of that at once, so a small chunk of a prompt
is nearly free. The KV cache is a ceiling on the sequences, each other step of an ensemble is one on the throughput, and
Little's law does the rest. Under a load of n, an engine that may run more behaves like one that may run n, so one
config shows the whole curve up to its own limit.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from statistics import fmean
from typing import NamedTuple

import numpy as np

from tritune.api.metrics import FIRST_TOKEN, INTER_TOKEN, LATENCIES, PACE, RATES, Metric
from tritune.search import overload, space
from tritune.search.estimate import POISSON_TAIL_NOISE, TAILS
from tritune.search.evidence import Evidence
from tritune.search.performance.gaussian_process import KernelInputs
from tritune.search.performance.model import RULED_OUT, Curves, Figure, Figures, Grid, PerformanceModel, Prices
from tritune.search.performance.queue import Array
from tritune.search.problem import MAX_CONCURRENCY, Candidate
from tritune.search.ranking import PRICE_OF_SAFETY, log
from tritune.search.steps import Observation

TAIL_SHARES = {
    metric: share
    for spread in (INTER_TOKEN, FIRST_TOKEN, LATENCIES)
    for metric, share in zip(spread, (0, 0, 0.55, 0.7, 1), strict=False)
}
"""How far into its tail each of the mean, p50, p90, p95 and p99 lies."""
PREEMPTION_LOSS, PREEMPTION_TAIL = 0.05, 0.4
"""What it costs the throughput and the inter-token tail to admit twice the sequences that the cache holds."""
PRIOR_SPREAD = np.array([[0.7], [2], [1.5], [2]])
KEY_EFFECT = 0.12
"""The expected effect of a key that the formula does not have."""
WEIGHTS_SHARE = 0.6
"""Of the engine's memory, as a guess. The rest is the KV cache."""
SET_ASIDE = 0.1
"""The cache shrinks with about this power of the token budget, for which the engine sets memory aside."""
NEAR_THE_CEILING = 2.5
"""The factor on what the formula gets wrong once the cache is full."""
CEILING_EVIDENCE = 4
"""The misfit that a ceiling of the KV cache must explain."""
DOUBLINGS = np.array([2, 1.5, 2.5, 0.7])
"""Of the sequences that run, the load over those, the token budget and the crowding, until a residual says little."""
NEARLY_FULL = 0.7
CHANGE_PENALTY = 0.004
"""The score that is given up for each key or instance that the user's config lacks."""
PEAKS = np.array([0.004, 0.015, 0.04, 0.1, 0.2, 0.35, 0.55, 0.78, 1, 1.1, 1.35, 2.2])
"""Under a rate: the requests in flight at a peak, over the most that run."""
RARITY = 0.2, 2.3
"""Minus the log of how often the requests in flight are as many as those that set a mean, and a p99."""


class Setting(NamedTuple):
    """Configs under loads, as arrays that broadcast."""

    concurrency: Array
    sequences: Array
    token_budget: Array
    cache: Array
    """The sequences that the KV cache holds."""
    passed_per_ms: Array
    """The requests that the slowest other step can pass."""

    @property
    def slots(self) -> Array:
        return np.asarray(np.minimum(np.minimum(self.concurrency, self.sequences), self.cache))

    @property
    def crowding(self) -> Array:
        """From 0, where the cache holds all that are admitted, to 1."""
        return np.asarray(np.log2(np.clip(np.minimum(self.concurrency, self.sequences) / self.cache, 1, 2)))


def continuous_batching(step_ms: Array, at: Setting, inputs: float, outputs: float) -> dict[Metric, Array]:
    """`step_ms` holds a, b, p and the odds that the two times overlap. The last two are a request's mean tokens."""
    fixed, per_sequence, per_token, overlap = step_ms
    decodes, slots = max(outputs - 1, 1), at.slots
    room = np.maximum(at.token_budget - slots, at.token_budget / 8)
    chunks = np.maximum(inputs / room, 1)
    # A slot stands idle for a step before the next request fills it, unless one is waiting.
    idle = np.clip(1 - (at.concurrency - slots), 0, 1) * (slots > 1)
    decoding = np.minimum(slots * decodes / (decodes + chunks + idle), at.token_budget / (1 + inputs / decodes))
    starts = decoding / decodes
    memory = fixed + per_sequence * np.maximum(decoding, 1)

    def step(prompt_tokens: Array | int) -> Array:
        computing = per_token * (decoding + prompt_tokens)
        return np.asarray(np.sqrt(memory**2 + computing**2 + 2 * memory * computing / (1 + overlap)))

    bare, chunk = step(0), np.minimum(room, inputs * np.maximum(starts, 1))
    per_prompt_token = (step(chunk) - bare) / chunk
    by_the_engine = starts / (bare + per_prompt_token * starts * inputs) * (1 - PREEMPTION_LOSS * at.crowding)
    per_ms = np.minimum(by_the_engine, at.passed_per_ms)
    # A request's tokens wait for the prompts of others, and not for its own. A slower step after it spreads them out.
    others = starts * (1 - 1 / slots)
    pace = (bare + per_prompt_token * others * inputs) * np.sqrt(by_the_engine / per_ms)
    full_step = step(np.minimum(room, 2 * inputs) * (slots > 1))
    chance = 2 * per_prompt_token * inputs * np.sqrt(others / decodes)
    pace_tail = np.clip(full_step, pace, pace + chance) * (1 + PREEMPTION_TAIL * at.crowding)
    latency, prefill = at.concurrency / per_ms, chunks * bare + per_prompt_token * inputs
    first = np.maximum(latency - decodes * pace, prefill)
    first_tail = 1.15 * first + prefill * (0.5 + 3 * others * inputs / room + (slots > 1))
    return {
        Metric.THROUGHPUT: 1000 * per_ms,
        Metric.GOODPUT: 1000 * per_ms,
        Metric.TOKEN_THROUGHPUT: 1000 * per_ms * outputs,
        Metric.TOKEN_GAP_P99: pace + np.maximum(full_step - pace, 0) * np.minimum(100 * others * chunks, 1),
        **{metric: pace + TAIL_SHARES[metric] * (pace_tail - pace) for metric in INTER_TOKEN},
        **{metric: first + TAIL_SHARES[metric] * (first_tail - first) for metric in FIRST_TOKEN},
        **{metric: latency + TAIL_SHARES.get(metric, 0) * decodes * pace / 2 for metric in LATENCIES},
    }


class ContinuousBatching(PerformanceModel):
    prices = Prices(measurement=0.004, reload=0.007, reload_cost=math.inf, second_load=1, pool=144)
    of_filling = (1 / 16, 1 / 8, 1 / 4, 1 / 2.8, 1 / 2, 1 / 1.6, 1 / 1.3, 1 / 1.15, 0.97, 1, 1.08, 1.5)
    fitted = (Metric.THROUGHPUT, Metric.INTER_TOKEN_MEAN, Metric.FIRST_TOKEN_MEAN)
    parameter_count = len(PRIOR_SPREAD)

    def __init__(self, evidence: Evidence, own: Sequence[Observation], earlier: Sequence[Observation]) -> None:
        super().__init__(evidence, own, earlier)
        self._inputs, self._outputs = (
            fmean(each.readings[0].get(metric, 256) for each in own)
            for metric in (Metric.INPUT_TOKENS, Metric.OUTPUT_TOKENS)
        )
        lightest = min(own, key=lambda each: each.point.load[0].concurrency).readings[0]
        first = lightest.get(Metric.FIRST_TOKEN_MEAN) or 100
        step = lightest.get(Metric.INTER_TOKEN_MEAN) or first / 2
        self._prior = np.log([[step], [0.02 * step], [max(first - step, step / 10) / self._inputs], [1.0]])
        self._cache = math.inf
        """The sequences that the baseline's KV cache holds."""
        self._values: dict[Candidate, tuple[float, ...]] = {}

    @classmethod
    def fitted_to(
        cls, evidence: Evidence, own: Sequence[Observation], earlier: Sequence[Observation]
    ) -> "ContinuousBatching":
        """With a ceiling at the most sequences that have run, if that explains the readings better."""
        free, capped = cls(evidence, own, earlier), cls(evidence, own, earlier)
        capped._cache = 1.03 * max(overload.running(s) / free._of(s.point.candidate)[2] for s in free.seen) + 0.5
        binds = capped._setting(capped.grid).crowding.any()
        return capped if binds and capped.fit.misfit + CEILING_EVIDENCE < free.fit.misfit else free

    def formula(self, grid: Grid, parameters: Array, figures: Sequence[Figure]) -> Figures:
        at = Setting(*(each[..., None] for each in self._setting(grid)))
        found = continuous_batching(np.exp(self._prior + PRIOR_SPREAD * parameters), at, self._inputs, self._outputs)
        return {figure: np.log(found.get(figure[1], np.ones_like(found[Metric.THROUGHPUT]))) for figure in figures}

    def curves(self, grid: Grid) -> Curves:
        """Random arrivals make the requests in flight a birth-death chain. A tail is that of its peaks."""
        most = self._setting(replace(grid, concurrency=np.full_like(grid.concurrency, MAX_CONCURRENCY))).slots
        peaks = 1 + (most - 1) * np.minimum(PEAKS, 1) + np.maximum(most, 8) * np.maximum(PEAKS - 1, 0) + PEAKS / 100
        figures = self.sample(replace(grid, concurrency=peaks[None]))
        speeds, rates = figures[0, Metric.THROUGHPUT], Figures()
        mean, is_random = speeds.mean(axis=-1), self.problem.targets[0].random_arrivals != "Constant"
        for figure in figures:
            share = TAIL_SHARES.get(figure[1], figure[1] is Metric.TOKEN_GAP_P99)
            rarity = float(np.interp(share * is_random, (0, 1), RARITY))
            rates[figure] = speeds + (_rate_that_peaks_at(peaks, mean, rarity) - mean)[..., None]
        for metric in (metric for _, metric in figures if metric in RATES):
            figures[0, metric] = rates[0, metric] + log(self._outputs) * (metric is Metric.TOKEN_THROUGHPUT)
        return Curves(figures, rates, peaks[None], np.full((1, *peaks.shape), POISSON_TAIL_NOISE * is_random))

    def overloads(self, candidate: Candidate) -> bool:
        return (self._breach(candidate) or 0) > (overload.TOLERANCE if candidate == self.problem.baseline else 0)

    def penalty(self, grid: Grid) -> Array:
        own = self.problem.baseline

        def of(candidate: Candidate) -> float:
            added = sum(abs(a.instance_count - b.instance_count) for a, b in zip(candidate, own, strict=True))
            changes = added + sum(len(settings.fields) for settings in candidate)
            return CHANGE_PENALTY * changes + self._cost_of_overloading * self.overloads(candidate)

        return np.array([[of(each)] for each in grid.candidates])

    def risk(self, grid: Grid) -> Array | float:
        if held := self.with_a_wider_step:
            # Nothing can be seen of the engine behind that step, so a change of its keys would be a guess.
            place = next(index for index, config in enumerate(self.problem.configs) if config.engine)
            return np.array([[[RULED_OUT * (each[place] != held[place])]] for each in grid.candidates])
        if not (limits := overload.pace_limits(self.problem)):
            return 0
        loads = np.array([[[overload.queueing_load(self.problem, each)] for each in grid.candidates]])
        figures = self.sample(replace(grid, concurrency=loads))
        breaks = np.any(
            [figures.get(bound[:2], 0 * loads[0, ..., None]) > log(bound.limit) - 0.01 for bound in limits], axis=0
        )
        is_open = [self._breach(each) is None and each != self.problem.baseline for each in grid.candidates]
        return np.asarray(self._cost_of_overloading * breaks * np.array(is_open)[:, None, None])

    @cached_property
    def with_a_wider_step(self) -> Candidate | None:
        """The fastest config with twice the instances of a step that is nearly full, unless more have been tried."""
        fastest = max(self.own, key=lambda seen: seen.readings[0][Metric.THROUGHPUT])
        own, per_ms = fastest.point.candidate, fastest.readings[0][Metric.THROUGHPUT] / 1000
        tried = [seen.point.candidate for seen in self.evidence.history]
        for index, ms in self._step_ms.items():
            most = max(each[index].instance_count for each in (own, *tried))
            more = [count for count in self.problem.configs[index].instance_count.values if count > most]
            is_full = per_ms * ms > NEARLY_FULL * space.instances(self.problem, own[index])
            if more and is_full and own[index].instance_count == most:
                count = min(more, key=lambda count: abs(count - 2 * most))
                return (*own[:index], own[index].model_copy(update={"instance_count": count}), *own[index + 1 :])
        return None

    def _breach(self, candidate: Candidate) -> float | None:
        return overload.breach(self.problem, self.estimates, candidate) if overload.pace_limits(self.problem) else None

    @cached_property
    def _cost_of_overloading(self) -> float:
        """It rules a config out, unless the user's own does no better."""
        own = self.problem.baseline
        works = any(each.point.candidate == own for each in self.own) and own not in self.evidence.failed_configs
        return RULED_OUT if works and not self.overloads(own) else PRICE_OF_SAFETY

    def reading(self, figures: Mapping[Metric, float], metric: Metric) -> float:
        # Past a limit the goodput falls to nothing, which would swamp the rest.
        least = figures[Metric.THROUGHPUT] / 3 if metric is Metric.GOODPUT else 0
        return max(figures.get(metric, math.nan), least)

    def residual_scales(self, metric: Metric) -> tuple[float, float]:
        if metric in RATES:
            return (0.15, 0.1) if metric is Metric.GOODPUT else (0.06, 0.03)
        if metric in PACE:
            return (0.12, 0.2) if metric in TAILS else (0.06, 0.05)
        return (0.3, 0.4) if metric in FIRST_TOKEN else (0.15, 10)

    def kernel_inputs(self, grid: Grid, *, for_memory: bool) -> KernelInputs:
        at = self._setting(grid)
        # A budget that no step fills changes nothing but the cache.
        is_full = at.slots > 0.8 * at.cache
        budget = np.where(is_full, at.token_budget, np.minimum(at.token_budget, at.slots + 8 * self._inputs))
        pressure = np.log2(np.minimum(at.concurrency / at.slots, 4))
        position = np.array(np.broadcast_arrays(np.log2(at.slots), pressure, np.log2(budget), at.crowding))
        knobs, effects = self.knob_positions(grid, self._opaque), np.full(len(self._opaque), KEY_EFFECT)
        return KernelInputs(position / DOUBLINGS[:, None, None], knobs, effects, np.where(is_full, NEAR_THE_CEILING, 1))

    @cached_property
    def _opaque(self) -> list[tuple[int, int]]:
        """The knobs that may vary, and that the formula does not have."""
        return [
            (index, place)
            for index, config in enumerate(self.problem.configs)
            for place, (name, axis) in enumerate(
                zip((*config.fields, *space.KNOBS), space.axes_of(config), strict=True)
            )
            if name
            not in (config.engine.paths.values() if config.engine else ["instance_count"] * (index in self._step_ms))
            and {*axis.values, space.values_of(config, config.baseline)[place]} != {axis.values[0]}
        ]

    @cached_property
    def _step_ms(self) -> dict[int, float]:
        """How long one request keeps an instance of each other step busy, by config."""
        found = {}
        for index, config in enumerate(self.problem.configs):
            times = [
                own[Metric.COMPUTE_TIME] * own[Metric.THROUGHPUT] / own.get(Metric.MEAN_BATCH_SIZE, 1) / requests
                for seen in self.own
                for own, requests in [(seen.members.get(config.baseline.name, {}), seen.readings[0][Metric.THROUGHPUT])]
                if own.get(Metric.COMPUTE_TIME) and own.get(Metric.THROUGHPUT)
            ]
            if times and not config.engine:
                found[index] = max(times)
        return found

    def _setting(self, grid: Grid) -> Setting:
        sequences, tokens, share, passed = np.array([self._of(each) for each in grid.candidates]).T[..., None]
        return Setting(grid.concurrency[0], sequences, tokens, self._cache * share, passed)

    def _of(self, candidate: Candidate) -> tuple[float, ...]:
        """Its most sequences, its token budget, its share of the baseline's cache, and what its other steps pass."""
        if candidate not in self._values:
            value, own = self.problem.engine_value, self.problem.baseline
            memory, tokens = (
                value(role, candidate) / value(role, own) if math.isfinite(value(role, own)) else 1
                for role in ("Memory", "Tokens")
            )
            self._values[candidate] = (
                value("Sequences", candidate),
                min(value("Tokens", candidate), 2**20),
                max((memory - WEIGHTS_SHARE) / (1 - WEIGHTS_SHARE), 0.1) / tokens**SET_ASIDE,
                min(
                    (space.instances(self.problem, candidate[i]) / ms for i, ms in self._step_ms.items()),
                    default=math.inf,
                ),
            )
        return self._values[candidate]


def _rate_that_peaks_at(peaks: Array, speeds: Array, rarity: float) -> Array:
    """[candidate, load], from the log throughput X at each concurrency.

    The chance of n requests in flight over that of m is exp(-integral from m to n of (log X - log rate)).
    """
    fine = np.linspace(0.02, 1, 50) ** 2 * peaks[..., None]
    logs = np.array([np.interp(np.log(f), np.log(p), s) for f, p, s in zip(fine, peaks, speeds, strict=True)])
    logs += np.minimum(np.log(fine), 0)
    areas = np.cumsum(((logs[..., 1:] + logs[..., :-1]) / 2 * np.diff(fine))[..., ::-1], axis=-1)[..., ::-1]
    return np.asarray(((areas - rarity) / (peaks[..., None] - fine[..., :-1])).max(axis=-1))
