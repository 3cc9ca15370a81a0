"""A Gaussian process for what the serving model gets wrong about one metric."""

from dataclasses import dataclass

import numpy as np

from tritune.search.layout import Array, Layout, opaque_knobs
from tritune.search.problem import Problem

BATCH_DOUBLINGS = 3
INSTANCE_DOUBLINGS = 0.8
LOAD_DOUBLINGS = 3
DELAY_DOUBLINGS = 10
"""How far each must change before a residual says little about the next."""
PAST_SATURATION = 0.25
"""What a doubling of the load still counts for once every batch is full."""
FIELD_EFFECT = 0.1
KIND_EFFECT = 1.0
"""The expected size, in logs, of the effect of a field's value, and of moving between the GPU and the CPU."""
ROUGHNESS = np.array([0.35, 0.6, 1, 1.7, 3, 6])
ROUGHNESS_PRIOR = -0.5 * (np.log(ROUGHNESS) / 0.6) ** 2
"""Servers differ in how far they stray from the model. The readings choose among these factors."""


@dataclass(frozen=True)
class Places:
    """Where points lie. A distance of 1 in `position` is about where the residuals of two points part."""

    position: Array
    """[dimension, candidate, load]"""
    knobs: Array
    """[knob, candidate]"""
    effects: Array
    """[knob]"""
    size_factor: Array
    """[candidate, load]: a factor on the residual's size."""

    @classmethod
    def by_traffic(cls, problem: Problem, layout: Layout) -> "Places":
        """Points lie together if the server does the same work at both.

        A max batch size that the load cannot fill changes nothing, and past saturation more load changes little.
        """
        items = layout.concurrency * layout.client_batch_size
        sizes, filled, known = [], np.ones_like(items), np.zeros(len(items), dtype=bool)
        for index, baseline in enumerate(problem.baseline):
            targets = [t for t, target in enumerate(problem.targets) if baseline.name in target.path] or [0]
            offered, smallest = items[targets].sum(axis=0), layout.client_batch_size[targets].max(axis=0)
            batch = np.where(layout.batches[index], np.minimum(layout.max_batch_size[index], offered), smallest)
            sizes += [
                np.log2(batch) / BATCH_DOUBLINGS,
                np.log2(layout.instances[index]) / INSTANCE_DOUBLINGS,
                np.log2(0.1 + layout.delay_ms[index]) / DELAY_DOUBLINGS,
            ]
            if baseline.instance_kind != "MODEL":
                filled[targets] = np.maximum(filled[targets], batch * layout.instances[index])
                known[targets] = True
        pressure = np.log2(items / filled)
        pressure[known] = np.minimum(pressure, 1 + (pressure - 1) * PAST_SATURATION)[known]
        # Among many models each one matters less, or no two candidates would be alike.
        position = np.broadcast_arrays(
            *(size / len(problem.configs) for size in sizes),
            *(pressure / LOAD_DOUBLINGS),
            *(np.log2(layout.client_batch_size) / LOAD_DOUBLINGS),
        )
        # The more that a server does at once, the more ways it has to surprise.
        size_factor = np.minimum(0.6 + 0.08 * np.log2(np.minimum(filled, items).max(axis=0)), 1.3)
        return cls(np.array(position), layout.knobs, _effects(problem), size_factor)

    @classmethod
    def by_size(cls, problem: Problem, layout: Layout) -> "Places":
        """For memory, which follows the config far more than the load."""
        load = np.log2(layout.concurrency * layout.client_batch_size) / 30
        rows = [*(np.log2(layout.max_batch_size) / 5), *(np.log2(layout.instances) / 3), *load]
        return cls(np.array(np.broadcast_arrays(*rows)), layout.knobs, _effects(problem), np.ones_like(load[0]))


def _effects(problem: Problem) -> Array:
    kinds = [axis is problem.configs[index].instance_kind for index, _, axis in opaque_knobs(problem)]
    return np.where(kinds, KIND_EFFECT, FIELD_EFFECT)


class Residuals:
    def __init__(self, seen: Places, noise: Array, size: float, offset: float) -> None:
        """`size` is the expected residual and `offset` the expected part that all points share, both in logs."""
        self.seen, self.noise, self.size, self.offset = seen, noise, size, offset
        self.roughness = 1.0
        self._local, self._knobs = self._with_seen(seen)
        self._local, self._knobs = self._local[:, 0], self._knobs[:, 0]

    def covariance(self, roughness: float | None = None) -> Array:
        """Of the readings."""
        scale = self.size * (roughness or self.roughness)
        return np.asarray(scale**2 * self._local + self._knobs + self.offset**2 + np.diag(self.noise**2))

    def learn_roughness(self, errors: Array, explained: Array | float = 0) -> None:
        """`explained` is the covariance of the errors that the serving model's unknowns account for."""
        covariances = np.array([self.covariance(roughness) + explained for roughness in ROUGHNESS])
        misfit = np.linalg.solve(covariances, errors[None, :, None])[..., 0] @ errors
        evidence = ROUGHNESS_PRIOR - (misfit + np.linalg.slogdet(covariances)[1]) / 2
        self.roughness = float(np.average(ROUGHNESS, weights=np.exp(evidence - evidence.max())))

    def draw(self, places: Places, errors: Array, normals: Array) -> Array:
        """Residuals [candidate, load, draw], given those of the readings [reading, draw]. Joint within a candidate."""
        scale = (self.size * self.roughness) ** 2
        local, knobs = self._with_seen(places)
        across = scale * local + knobs + self.offset**2
        weights = across @ np.linalg.inv(self.covariance())
        gaps = places.position[..., :, None] - places.position[..., None, :]
        within = scale * _likeness(gaps) * places.size_factor[:, :, None] * places.size_factor[:, None, :]
        within = within + np.square(places.effects).sum() + self.offset**2 - weights @ across.transpose(0, 2, 1)
        spread = np.linalg.cholesky(within + 1e-6 * np.eye(within.shape[-1]))
        return np.asarray(weights.astype(np.float32) @ errors + spread.astype(np.float32) @ normals)

    def _with_seen(self, places: Places) -> tuple[Array, Array]:
        """The two parts of the kernel, [candidate, load, reading]: nearness, and each knob's effect by itself."""
        gaps = places.position[..., None] - self.seen.position[:, None, None, :, 0]
        alike = np.exp(-np.abs(places.knobs[:, :, None] - self.seen.knobs[:, None, :]))
        # A knob also changes the shape of the rest: a field a little, the instance kind wholly.
        kept = np.prod(1 - np.minimum(places.effects, 1)[:, None, None] * (1 - alike), axis=0)
        local = (
            _likeness(gaps) * kept[:, None] * places.size_factor[..., None] * self.seen.size_factor[:, 0].astype(float)
        )
        return local, np.tensordot(places.effects**2, alike, 1)[:, None]


def _likeness(gaps: Array) -> Array:
    """Matern 3/2: servers are smooth, but have knees."""
    distance = np.sqrt(3 * np.square(gaps, dtype=float).sum(axis=0))
    return np.asarray((1 + distance) * np.exp(-distance))
