"""A Gaussian process for what the serving model gets wrong about one metric.

r   residuals: log reading less log prediction [reading, sample]    K   their covariance [reading, reading]
x   new points [candidate, load]; X: those of the readings          z   standard normals [load, sample]
k(x, x') = (a s)^2 k_near(x, x') + k_knobs(x, x') + c^2, with amplitude a, size s and offset c
"""

from typing import Any, NamedTuple

import numpy as np

from tritune.search.problem import Axis, ConfigAxes, Problem
from tritune.search.surrogate.features import Array, Features, opaque_knobs

BATCH_DOUBLINGS = 3
INSTANCE_DOUBLINGS = 0.8
LOAD_DOUBLINGS = 3
DELAY_DOUBLINGS = 10
"""How far each must change before a residual says little about the next."""
PAST_SATURATION = 0.25
"""What a doubling of the load still counts for once every batch is full."""
SIZE_BY_DOUBLINGS = (0, 9), (0.6, 1.3)
"""The factor on residuals with 1 inference running, and with 512 or more."""
FIELD_EFFECT = 0.1
KIND_EFFECT = 1.0
"""The expected size, in logs, of the effect of a field's value, and of moving between the GPU and the CPU."""
OPTION_EFFECTS = {"Threads": 0.4, "Speed": FIELD_EFFECT, "Precision": 0.4}
AMPLITUDES = np.array([0.2, 0.35, 0.6, 1, 1.7, 3, 6])
AMPLITUDE_LOG_PRIOR = -0.5 * (np.log(AMPLITUDES) / 0.6) ** 2
"""Servers differ in how far they stray from the model. The readings choose among these factors."""


class KernelInputs(NamedTuple):
    """Where points lie. A distance of 1 in `position` is about where the residuals of two points part."""

    position: Array  # [dimension, candidate, load]
    knobs: Array  # [knob, candidate]
    effects: Array  # [knob]
    size_factor: Array  # [candidate, load]: a factor on the residual's size

    @classmethod
    def by_traffic(cls, problem: Problem, features: Features) -> "KernelInputs":
        """Points lie together if the server does the same work at both.

        A batch limit that an instance's share of the load cannot fill changes nothing, and past saturation more load
        changes little.
        """
        items = features.in_flight
        sizes, filled, known = [], np.ones_like(items), np.zeros(len(items), dtype=bool)
        for index, baseline in enumerate(problem.baseline):
            targets = [t for t, target in enumerate(problem.targets) if baseline.name in target.path] or [0]
            offered, smallest = items[targets].sum(axis=0), features.client_batch_size[targets].max(axis=0)
            limit = np.maximum(features.batch_limit[index], smallest)
            each = np.maximum(offered / features.instances[index], smallest)
            batch = np.where(features.batches[index], np.minimum(limit, each), smallest)
            sizes += [
                np.log2(batch) / BATCH_DOUBLINGS,
                np.log2(features.instances[index]) / INSTANCE_DOUBLINGS,
                np.log2(0.1 + features.delay_ms[index]) / DELAY_DOUBLINGS,
            ]
            if baseline.instance_kind != "MODEL":
                filled[targets] = np.maximum(filled[targets], batch * features.instances[index])
                known[targets] = True
        pressure = np.log2(items / filled)
        pressure[known] = np.minimum(pressure, 1 + (pressure - 1) * PAST_SATURATION)[known]
        # Among many models each one matters less, or no two candidates would be alike.
        position = np.broadcast_arrays(
            *(size / len(problem.configs) for size in sizes),
            *(pressure / LOAD_DOUBLINGS),
            *(np.log2(features.client_batch_size) / LOAD_DOUBLINGS),
        )
        # The more that a server does at once, the more ways it has to surprise.
        size_factor = np.interp(np.log2(np.minimum(filled, items).max(axis=0)), *SIZE_BY_DOUBLINGS)
        return cls(np.array(position), features.knobs, _effects(problem), size_factor)

    @classmethod
    def by_size(cls, problem: Problem, features: Features) -> "KernelInputs":
        """For memory, which follows the config far more than the load."""
        load = np.log2(features.in_flight) / 30
        rows = [*(np.log2(features.batch_limit) / 5), *(np.log2(features.instances) / 3), *load]
        return cls(np.array(np.broadcast_arrays(*rows)), features.knobs, _effects(problem), np.ones_like(load[0]))


def _effects(problem: Problem) -> Array:
    def effect(config: ConfigAxes, axis: Axis[Any]) -> float:
        options = (option for path, option in config.options.items() if config.fields[path] is axis)
        usual = KIND_EFFECT if axis is config.instance_kind else FIELD_EFFECT
        return next((OPTION_EFFECTS[option.type] for option in options), usual)

    return np.array([effect(problem.configs[index], axis) for index, _, axis in opaque_knobs(problem)])


class Kernel:
    """The parts of k(x, X) and k(x, x). All metrics with the same inputs share one."""

    def __init__(self, inputs: KernelInputs, seen: KernelInputs) -> None:
        here, there = np.moveaxis(inputs.position, 0, -1), seen.position[..., 0].T
        alike = np.exp(-np.abs(inputs.knobs[:, :, None] - seen.knobs[:, None, :]))
        # A knob also changes the shape of the rest: a field a little, the instance kind wholly.
        kept = np.prod(1 - inputs.effects[:, None, None] * (1 - alike), axis=0)
        factor = inputs.size_factor.astype(float)[..., None]
        # k_near(x, X) = matern(x, X) kept(x, X) factor(x) factor(X), [candidate, load, reading]
        self.by_nearness = _matern(here, there) * kept[:, None] * factor * seen.size_factor[:, 0]
        # k_knobs(x, X) = sum of effect^2 exp(-|knob(x) - knob(X)|): a knob's own effect carries over to every config
        self.by_knobs = np.tensordot(inputs.effects**2, alike, 1)[:, None]
        # k_near(x, x), [candidate, load, load], and k_knobs(x, x)
        self.within = _matern(here, here) * factor * factor.swapaxes(1, 2)
        self.knob_variance = np.square(inputs.effects).sum()


def _matern(here: Array, there: Array) -> Array:
    """Between orders 1/2 and 3/2: servers are smooth, but have knees. Takes [..., point, dimension]."""
    here, there = here.astype(float), there.astype(float).swapaxes(-1, -2)
    squares = np.square(here).sum(axis=-1, keepdims=True) + np.square(there).sum(axis=-2, keepdims=True)
    distance = np.sqrt(2 * np.maximum(squares - 2 * here @ there, 0))
    return np.asarray((1 + 0.8 * distance) * np.exp(-distance))


class GaussianProcess:
    def __init__(self, seen: Kernel, noise: Array, size: float, offset: float) -> None:
        """`size` is the expected residual and `offset` the expected part that all points share, both in logs."""
        self.size, self.offset, self.amplitude = size, offset, 1.0
        self._by_nearness = size**2 * seen.by_nearness[:, 0]
        self._rest = seen.by_knobs[:, 0] + offset**2 + np.diag(noise**2)

    def covariance(self) -> Array:
        # K = k(X, X) + diag(noise^2)
        return np.asarray(self.amplitude**2 * self._by_nearness + self._rest)

    def fit_amplitude(self, errors: Array, explained: Array | float = 0) -> None:
        """`explained` is the covariance of the errors that the serving model's parameters account for."""
        covariances = AMPLITUDES[:, None, None] ** 2 * self._by_nearness + self._rest + explained
        misfit = np.linalg.solve(covariances, errors[None, :, None])[..., 0] @ errors
        # log p(a | r) = log p(a) - (r' K^-1 r + log det K) / 2 + constant
        log_p = AMPLITUDE_LOG_PRIOR - (misfit + np.linalg.slogdet(covariances)[1]) / 2
        self.amplitude = float(np.average(AMPLITUDES, weights=np.exp(log_p - log_p.max())))

    def sample(self, kernel: Kernel, errors: Array, normals: Array) -> Array:
        """[candidate, load, sample], given the residuals of the readings. Joint within a candidate."""
        variance = (self.size * self.amplitude) ** 2
        across = variance * kernel.by_nearness + kernel.by_knobs + self.offset**2
        weights = across @ np.linalg.inv(self.covariance())
        # S = k(x, x) - k(x, X) K^-1 k(X, x)
        within = variance * kernel.within + kernel.knob_variance + self.offset**2 - weights @ across.swapaxes(1, 2)
        # Loads may repeat, and rounding then leaves the covariance a little short of positive.
        spread = np.linalg.cholesky(within + 1e-5 * np.eye(within.shape[-1]))
        # sample = k(x, X) K^-1 r + cholesky(S) z
        return np.asarray(weights.astype(np.float32) @ errors + spread.astype(np.float32) @ normals)
