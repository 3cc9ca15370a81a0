"""Finds values of the serving model's parameters that agree with the readings."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tritune.api.metrics import Metric, Readings
from tritune.search.problem import Problem
from tritune.search.ranking import log
from tritune.search.steps import Observation
from tritune.search.surrogate.features import Array, Features
from tritune.search.surrogate.gaussian_process import GaussianProcess
from tritune.search.surrogate.serving_model import BatchingModel

ROUNDS = 5
BATCH_TIME_ERROR = 0.17
"""How far, in logs, a model's compute time may be from the formula's."""


class BatchTimes(NamedTuple):
    """One model's own readings, as columns. They tell which member of an ensemble is the slow one."""

    config: int
    batch: Array
    busy: Array
    log_ms: Array


def paired_normals(rng: np.random.Generator, rows: int, count: int) -> Array:
    """In opposite pairs, so that their mean is exact."""
    half = rng.standard_normal((rows, count // 2), dtype=np.float32)
    return np.hstack([half, -half])


class Fitting:
    def __init__(
        self, model: BatchingModel, seen: Features, speeds: list[tuple[Array, GaussianProcess]], times: list[BatchTimes]
    ) -> None:
        """`speeds` has each target's log throughputs, and their process, whose amplitude is fitted on the way."""
        self.model, self.seen, self.speeds, self.times = model, seen, speeds, times

    def samples(self, rng: np.random.Generator, count: int) -> Array:
        """[parameter, sample]: from a normal approximation of the posterior, resampled by importance."""
        size = self.model.parameter_count
        mean, root = self._posterior(paired_normals(rng, size, max(count, 4 * size)))
        normals = paired_normals(rng, size, 4 * count)
        samples = (mean + root @ normals).astype(np.float32)
        misfit = np.square(samples).sum(axis=0) - np.square(normals).sum(axis=0)
        for errors, covariance in zip(self._errors(samples), self._covariances(), strict=True):
            misfit = misfit + (errors * (np.linalg.inv(covariance) @ errors)).sum(axis=0)
        # The largest weights are capped, so that a few lucky samples cannot stand for the whole posterior.
        weights = np.exp(np.minimum(np.quantile(misfit, 0.05) - misfit, 0) / 2)
        picks = np.searchsorted(np.cumsum(weights) / weights.sum(), (np.arange(count) + 0.5) / count)
        return np.asarray(samples[:, rng.permutation(picks)])

    def _posterior(self, normals: Array) -> tuple[Array, Array]:
        """Its mean and the root of its covariance.

        Each round fits a plane to the model over the present posterior, which steps over kinks where a gradient would
        not, and updates the prior by that plane.
        """
        size, count = normals.shape
        regression = np.linalg.pinv(normals)
        mean, root = np.zeros((size, 1)), np.eye(size)
        for number in range(ROUNDS):
            precision, pull, to_normals = np.eye(size), np.zeros((size, 1)), np.linalg.inv(root)
            blocks = zip(self._errors((mean + root @ normals).astype(np.float32)), self._covariances(), strict=True)
            for block, (errors, covariance) in enumerate(blocks):
                centre, tilt = errors.mean(axis=1, keepdims=True), errors @ regression
                slope, bends = -tilt @ to_normals, errors - centre - tilt @ normals
                at_prior = centre + slope @ mean
                # Early planes are too crude to say how rough the server is.
                if block < len(self.speeds) and number >= ROUNDS - 2:
                    process = self.speeds[block][1]
                    process.fit_amplitude(at_prior[:, 0], slope @ slope.T)
                    covariance = process.covariance()
                weighted = np.linalg.solve(covariance + bends @ bends.T / count, slope).T
                precision, pull = precision + weighted @ slope, pull + weighted @ at_prior
            spread = np.linalg.inv(precision)
            mean, root = spread @ pull, np.linalg.cholesky(spread)
        return mean, root

    def _errors(self, samples: Array) -> list[Array]:
        """Reading less model, [reading, sample]: each target's throughput, then each model's batch time."""
        speeds = zip(self.speeds, self.model.predict(self.seen, samples), strict=True)
        return [
            *(logs[:, None] - np.log(prediction.throughput[:, 0]) for (logs, _), prediction in speeds),
            *(t.log_ms - np.log(self.model.batch_ms(t.config, samples, t.batch, t.busy)) for t in self.times),
        ]

    def _covariances(self) -> list[Array]:
        return [
            *(process.covariance() for _, process in self.speeds),
            *(BATCH_TIME_ERROR**2 * (np.eye(len(each.log_ms)) + 0.5) for each in self.times),
        ]


def batch_times(problem: Problem, observations: Sequence[Observation], seen: Features) -> list[BatchTimes]:
    found = []
    for index, settings in enumerate(problem.baseline):
        rows = []
        for place, each in enumerate(observations):
            own, calls = _own_readings(problem, each, settings.name)
            unbatched = None if seen.batches[index, place, 0] else each.point.load[0].rows
            time, batch = own.get(Metric.COMPUTE_TIME, 0), own.get(Metric.MEAN_BATCH_SIZE, unbatched) or 0
            if time > 0 and batch > 0:
                busy = min(seen.instances[index, place, 0], sum(traffic.concurrency for traffic in each.point.load))
                requests = max(batch / problem.configs[index].rows_per_request, 1)
                rows.append((requests, busy, log(time * calls)))
        rows += _warm_times(problem, observations, index)
        if rows and settings.instance_kind != "MODEL":
            found.append(BatchTimes(index, *np.array(rows, dtype=np.float32).T[..., None]))
    return found


def _warm_times(problem: Problem, observations: Sequence[Observation], index: int) -> list[tuple[float, float, float]]:
    """The baseline's batches on an idle server. They show what batching gains before any config has batched."""
    own = problem.baseline[index]
    for each in observations:
        times = each.batch_times.get(own.name, {})
        if each.point.candidate[index] == own and own.max_batch_size and len(times) > 1:
            calls = _own_readings(problem, each, own.name)[1]
            return [(size, 1, log(milliseconds * calls)) for size, milliseconds in times.items()]
    return []


def _own_readings(problem: Problem, observation: Observation, name: str) -> tuple[Readings, float]:
    """A model's figures where they could be had, and how often a request of its target calls it."""
    for target, readings in zip(problem.targets, observation.readings, strict=True):
        if name in target.path and (own := observation.members.get(name)):
            return own, (own.get(Metric.THROUGHPUT) or readings[Metric.THROUGHPUT]) / readings[Metric.THROUGHPUT]
        if target.name == name and target.path == (name,):
            return readings, 1
    return {}, 1
