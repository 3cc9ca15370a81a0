"""What the measurements so far say of any engine config: continuous batching, fitted and then corrected."""

import math
from collections.abc import Sequence
from dataclasses import replace
from statistics import fmean

import numpy as np

from tritune.api.metrics import FIRST_TOKEN, PACE, RATES, Metric, Readings
from tritune.search import overload, space
from tritune.search.engine.continuous_batching import Lengths, Setting, predict
from tritune.search.estimate import TAILS
from tritune.search.evidence import Evidence
from tritune.search.problem import Candidate, Problem
from tritune.search.ranking import log
from tritune.search.steps import Observation
from tritune.search.surrogate.features import Array, position_on
from tritune.search.surrogate.fitting import paired_normals
from tritune.search.surrogate.gaussian_process import GaussianProcess, Kernel, KernelInputs

SAMPLES = 64
AT_ONCE = 32
"""Candidates. A whole pool would take 100 MB of the operator's memory."""
FITTED = {Metric.THROUGHPUT: 0.05, Metric.INTER_TOKEN_MEAN: 0.05, Metric.FIRST_TOKEN_MEAN: 0.25}
"""The figures that the step's parameters are fitted to, each with how far it strays from the formula, in logs."""
PRIOR_SPREAD = np.array([0.7, 2, 1.5])
ROUNDS = 12
KEY_EFFECT = 0.12
"""The expected effect, in logs, of a key that the formula does not have."""
WEIGHTS_SHARE = 0.6
"""Of the engine's memory, as a guess. The rest is the KV cache."""
SET_ASIDE = 0.1
"""The cache shrinks with about this power of the token budget, for which the engine sets memory aside."""
NEAR_THE_CEILING = 2.5
"""The factor on what the formula gets wrong once the cache is full."""
CEILING_EVIDENCE = 8
"""The misfit that a ceiling of the KV cache must explain."""
DOUBLINGS = 2, 1.5, 2.5, 0.7
"""Of the sequences that run, the load over those, the token budget and the crowding, until a residual says little."""
ABSENT = 100


def _residual_scales(metric: Metric) -> tuple[float, float]:
    """How far, in logs, a metric strays from the formula: from point to point, and as a whole."""
    if metric is Metric.GOODPUT:
        return 0.15, 0.1
    if metric in RATES:
        return 0.06, 0.03
    if metric in PACE:
        return (0.12, 0.2) if metric in TAILS else (0.06, 0.05)
    return (0.3, 0.4) if metric in FIRST_TOKEN else (0.15, 10)


def other_knobs(problem: Problem, candidate: Candidate) -> tuple[object, ...]:
    """The values of the knobs that the formula does not have."""
    return tuple(space.values_of(problem.configs[index], candidate[index])[place] for index, place in _others(problem))


def _others(problem: Problem) -> list[tuple[int, int]]:
    return [
        (index, place)
        for index, config in enumerate(problem.configs)
        for place, (name, axis) in enumerate(zip((*config.fields, *space.KNOBS), space.axes_of(config), strict=True))
        if not (config.engine and name in config.engine.paths.values())
        and {*axis.values, space.values_of(config, config.baseline)[place]} != {axis.values[0]}
    ]


class EnginePosterior:
    def __init__(self, evidence: Evidence, seen: Sequence[Observation], rng: np.random.Generator) -> None:
        """`seen` are means from the evidence."""
        self.problem, self.seen, self._rng = evidence.problem, seen, rng
        figures = [each.readings[0] for each in seen]
        counted = (
            fmean(own.get(metric, 256) for own in figures) for metric in (Metric.INPUT_TOKENS, Metric.OUTPUT_TOKENS)
        )
        self._lengths = Lengths(*counted)
        self._candidates = [each.point.candidate for each in seen]
        self._loads = np.array([[each.point.load[0].concurrency] for each in seen], float)
        self._cache, mean, root = self._fit()
        self._step_ms = np.exp(mean[:, None] + root @ paired_normals(rng, len(mean), SAMPLES))
        at = self._setting(self._candidates, self._loads)
        self._inputs = self._kernel_inputs(self._candidates, at)
        kernel, noise = Kernel(self._inputs, self._inputs), evidence.noise
        self._processes: dict[Metric, tuple[GaussianProcess, Array]] = {}
        for metric, expected in self._expected(at).items():
            values = np.array([self._log(own, metric) for own in figures])
            if (known := np.isfinite(values)).any():
                errors = [noise.of_mean(evidence.repeats[each.point], 0, metric) for each in seen]
                process = GaussianProcess(kernel, np.where(known, errors, ABSENT), *_residual_scales(metric))
                residuals = np.where(known[:, None], values[:, None] - expected[:, 0], 0).astype(np.float32)
                process.fit_amplitude(residuals.mean(axis=1))
                self._processes[metric] = process, residuals

    def sample(self, candidates: Sequence[Candidate], loads: Array) -> dict[Metric, Array]:
        """Logs of the goal's figures, [candidate, load, sample], for loads given as [candidate, load]."""
        normals = {metric: paired_normals(self._rng, loads.shape[1], SAMPLES) for metric in self._processes}
        parts: dict[Metric, list[Array]] = {metric: [] for metric in self._processes}
        for start in range(0, len(candidates), AT_ONCE):
            some = candidates[start : start + AT_ONCE]
            at = self._setting(some, loads[start : start + AT_ONCE])
            kernel, expected = Kernel(self._kernel_inputs(some, at), self._inputs), self._expected(at)
            for metric, (process, residuals) in self._processes.items():
                parts[metric].append(expected[metric] + process.sample(kernel, residuals, normals[metric]))
        return {metric: np.concatenate(own) for metric, own in parts.items()}

    def estimates(self) -> list[Observation]:
        """The observations, with less noise in the goal's figures: neighbours correct each other."""
        logs = self.sample(self._candidates, self._loads)
        means = {metric: np.exp(samples.mean(axis=-1)[:, 0]).tolist() for metric, samples in logs.items()}
        return [
            replace(each, readings=({m: means[m][at] if m in means and v else v for m, v in each.readings[0].items()},))
            for at, each in enumerate(self.seen)
        ]

    def _log(self, figures: Readings, metric: Metric) -> float:
        # Past a limit the goodput falls to nothing, which would swamp the rest.
        least = figures[Metric.THROUGHPUT] / 3 if metric is Metric.GOODPUT else 0
        return log(max(figures[metric], least)) if metric in figures else math.nan

    def _expected(self, at: Setting) -> dict[Metric, Array]:
        predicted = predict(self._step_ms, Setting(*(each[..., None] for each in at)), self._lengths)
        flat = np.ones_like(predicted[Metric.THROUGHPUT])
        return {metric: np.log(flat * predicted.get(metric, 1)) for metric in dict.fromkeys(self.problem.metrics)}

    def _setting(self, candidates: Sequence[Candidate], loads: Array, cache: float | None = None) -> Setting:
        sequences, tokens = (
            np.array([[self.problem.engine_value(role, each)] for each in candidates])
            for role in ("Sequences", "Tokens")
        )
        held = (cache or self._cache) * np.array([[self._cache_share(each)] for each in candidates])
        return Setting(loads, sequences, np.minimum(tokens, 2**20), held)

    def _cache_share(self, candidate: Candidate) -> float:
        """Of the baseline's."""
        memory, tokens = (
            self.problem.engine_value(role, candidate) / own if math.isfinite(own) else 1
            for role in ("Memory", "Tokens")
            for own in [self.problem.engine_value(role, self.problem.baseline)]
        )
        return float(max((memory - WEIGHTS_SHARE) / (1 - WEIGHTS_SHARE), 0.1) / tokens**SET_ASIDE)

    def _kernel_inputs(self, candidates: Sequence[Candidate], at: Setting) -> KernelInputs:
        # A budget that no step fills changes nothing but the cache.
        is_full = at.slots > 0.8 * at.cache
        budget = np.where(is_full, at.token_budget, np.minimum(at.token_budget, at.slots + 8 * self._lengths.inputs))
        pressure = np.log2(np.minimum(at.concurrency / at.slots, 4))
        rows = np.broadcast_arrays(np.log2(at.slots), pressure, np.log2(budget), at.crowding)
        configs, others = self.problem.configs, _others(self.problem)
        values = zip(*(other_knobs(self.problem, each) for each in candidates), strict=True)
        axes = (space.axes_of(configs[index])[place] for index, place in others)
        knobs = np.array([[position_on(axis, value) for value in own] for axis, own in zip(axes, values, strict=True)])
        position = np.array(rows) / np.array(DOUBLINGS)[:, None, None]
        effects = np.full(len(others), KEY_EFFECT)
        return KernelInputs(
            position, knobs.reshape(len(others), len(candidates)), effects, np.where(is_full, NEAR_THE_CEILING, 1)
        )

    def _fit(self) -> tuple[float, Array, Array]:
        """The sequences that the baseline's cache holds, and the mean and the root of the step's log parameters."""
        most = max(overload.running(each) / self._cache_share(each.point.candidate) for each in self.seen)
        ceiling = 1.03 * most + 0.5
        free, capped = self._least_squares(math.inf), self._least_squares(ceiling)
        return (ceiling, *capped[1:]) if capped[0] + CEILING_EVIDENCE < free[0] else (math.inf, *free[1:])

    def _least_squares(self, cache: float) -> tuple[float, Array, Array]:
        """Gauss-Newton. Returns the misfit too."""
        at, figures = self._setting(self._candidates, self._loads, cache), [each.readings[0] for each in self.seen]
        lightest = figures[int(self._loads.argmin())]
        first = lightest.get(Metric.FIRST_TOKEN_MEAN, 100)
        step = lightest.get(Metric.INTER_TOKEN_MEAN, first / 2)
        prior = np.log([step, 0.02 * step, max(first - step, step / 10) / self._lengths.inputs])
        logs = np.array([[self._log(own, metric) for own in figures] for metric in FITTED])[..., None]

        def errors(parameters: Array) -> Array:
            """[error, choice of parameters], each in its own standard deviations."""
            predicted = predict(np.exp(parameters), at, self._lengths)
            own = (logs - np.log([predicted[metric] for metric in FITTED])) / np.array([*FITTED.values()])[
                :, None, None
            ]
            # Past two, an error counts by its root, so that one odd config does not bend the rest.
            own = np.nan_to_num(np.sign(own) * np.minimum(abs(own), np.sqrt(2 * abs(own))))
            return np.vstack([*own, (parameters - prior[:, None]) / PRIOR_SPREAD[:, None]])

        mean, nudges = prior, 0.01 * np.eye(3, 4, 1)
        for _ in range(ROUNDS):
            found = errors(mean[:, None] + nudges)
            slope = (found[:, 1:] - found[:, :1]) / 0.01
            spread = np.linalg.inv(slope.T @ slope)
            mean = mean - np.clip(0.8 * spread @ slope.T @ found[:, 0], -1, 1)
        return float(np.square(found[:, 0]).sum()), mean, np.linalg.cholesky(spread)
