"""What the measurements so far say of any point: the serving model, fitted, and corrected metric by metric."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from tritune.api.metrics import LATENCIES, METRICS, Metric, Unit
from tritune.search.estimate import TAILS
from tritune.search.evidence import Evidence
from tritune.search.ranking import SMALLEST_FIGURE, bounds, objective_shares
from tritune.search.steps import Observation
from tritune.search.surrogate.features import Array, Features
from tritune.search.surrogate.fitting import Fitting, batch_times, paired_normals
from tritune.search.surrogate.gaussian_process import GaussianProcess, Kernel, KernelInputs
from tritune.search.surrogate.serving_model import BatchingModel, Prediction

Figure = tuple[int, Metric]
"""A target's index, and one of its metrics."""

SAMPLES = 128
HEAVY_TAILS = np.tile(np.exp(0.3 * np.linspace(-1.7, 1.7, SAMPLES // 2, dtype=np.float32)), 2)
"""A factor on each sample's residual. Servers have sweet spots more often than a normal law allows."""
COMPUTE_TIMES = (Metric.COMPUTE_TIME, Metric.COMPUTE_INPUT_TIME, Metric.COMPUTE_INFER_TIME, Metric.COMPUTE_OUTPUT_TIME)
EVEN_TAIL = 0.18
UNEVEN_TAIL = 0.4
"""The log of tail over mean latency when batches are all alike, and what uneven batches add to it at most."""
ABSENT = 100
"""A figure that could not be had enters as a reading with this vast error."""


def _expected(metric: Metric, features: Features, prediction: Prediction, log_latency: Array) -> Array:
    """The log of a metric, up to a factor, as the serving model has it."""
    if metric is Metric.THROUGHPUT:
        return np.asarray(np.log(prediction.throughput))
    if metric in TAILS:
        return log_latency + EVEN_TAIL + UNEVEN_TAIL * prediction.unevenness
    if metric in LATENCIES:
        return log_latency
    if metric is Metric.QUEUE_TIME:
        return np.asarray(log_latency + np.log(np.maximum(1 - prediction.compute_ms / prediction.latency_ms, 0.02)))
    if metric in COMPUTE_TIMES:
        return np.asarray(np.log(prediction.compute_ms))
    if metric is Metric.MEAN_BATCH_SIZE:
        return np.asarray(np.log(prediction.batch_size))
    if metric in (Metric.GPU_MEMORY, Metric.HOST_MEMORY) and len(features.instances):
        # Instances may share weights, and buffers for a batch are a small part of the whole.
        size = (features.instances**0.7 * features.batch_limit**0.05).sum(axis=0)
        return np.asarray(np.log(size)[..., None])
    return np.zeros_like(log_latency)


def _residual_scales(metric: Metric) -> tuple[float, float]:
    """How far, in logs, a metric strays from what is expected: from point to point, and as a whole."""
    if metric is Metric.THROUGHPUT:
        return 0.15, 0.05
    if metric in TAILS:
        return 0.14, 0.3
    if metric in LATENCIES:
        return 0.05, 0.1
    return (0.8 if metric is Metric.QUEUE_TIME else 0.35), 10


class Surrogate:
    def __init__(self, evidence: Evidence, observations: Sequence[Observation], rng: np.random.Generator) -> None:
        """`observations` are means from the evidence, each with a throughput for every target."""
        self.problem, self.observations, self.rng = evidence.problem, observations, rng
        self.model = BatchingModel(self.problem, observations)
        self.seen = Features.of_points(self.problem, [each.point for each in observations])
        self.noise = evidence.noise
        speeds = [(target, Metric.THROUGHPUT) for target in range(len(self.problem.targets))]
        goal = [(target, metric) for target, metric, _ in objective_shares(self.problem)]
        goal += [(bound.target, bound.metric) for bound in bounds(self.problem)]
        self.logs: dict[Figure, Array] = {}
        self.processes: dict[Figure, GaussianProcess] = {}
        kernels: dict[bool, Kernel] = {}
        for target, metric in dict.fromkeys(speeds + goal):
            values = np.array([each.readings[target].get(metric, np.nan) for each in observations])
            if (known := np.isfinite(values)).any():
                errors = [self.noise.of_mean(evidence.repeats[each.point], target, metric) for each in observations]
                filled = np.where(known, values, np.median(values[known]))
                self.logs[target, metric] = np.log(np.maximum(filled, SMALLEST_FIGURE))
                self.processes[target, metric] = GaussianProcess(
                    self._kernel(self.seen, metric, kernels), np.where(known, errors, ABSENT), *_residual_scales(metric)
                )
        throughputs = [(self.logs[figure], self.processes[figure]) for figure in speeds]
        times = batch_times(self.problem, observations, self.seen)
        self.parameters = Fitting(self.model, self.seen, throughputs, times).samples(rng, SAMPLES)
        self.errors = self._find_errors()

    def sample(self, features: Features) -> dict[Figure, Array]:
        """Logs of the goal's figures, [candidate, load, sample]. A figure that was never measured is left out."""
        predictions = self.model.predict(features, self.parameters)
        figures: dict[Figure, Array] = {}
        kernels: dict[bool, Kernel] = {}
        # Throughputs come first, so each latency follows from the throughput of the same sample.
        for (target, metric), process in self.processes.items():
            log_latency = _log_latency(features, target, figures.get((target, Metric.THROUGHPUT), 0))
            normals = paired_normals(self.rng, features.concurrency.shape[-1], SAMPLES) * HEAVY_TAILS
            residual = process.sample(self._kernel(features, metric, kernels), self.errors[target, metric], normals)
            figures[target, metric] = _expected(metric, features, predictions[target], log_latency) + residual
        return figures

    def estimates(self) -> list[Observation]:
        """The observations, with less noise in the goal's figures: neighbours correct each other."""
        readings = [[dict(own) for own in each.readings] for each in self.observations]
        for (target, metric), logs in self.sample(self.seen).items():
            for own, mean in zip(readings, np.exp(logs.mean(axis=-1)[:, 0]), strict=True):
                if own[target].get(metric, 0) > 0:
                    own[target][metric] = float(mean)
        return [replace(each, readings=tuple(own)) for each, own in zip(self.observations, readings, strict=True)]

    def _kernel(self, features: Features, metric: Metric, known: dict[bool, Kernel]) -> Kernel:
        if (is_memory := METRICS[metric].unit is Unit.MEMORY) not in known:
            inputs = KernelInputs.by_size if is_memory else KernelInputs.by_traffic
            known[is_memory] = Kernel(inputs(self.problem, features), inputs(self.problem, self.seen))
        return known[is_memory]

    def _find_errors(self) -> dict[Figure, Array]:
        """Reading less expectation, [reading, sample]. Latency is taken against the throughput read with it."""
        predictions, errors = self.model.predict(self.seen, self.parameters), {}
        for (target, metric), logs in self.logs.items():
            log_latency = _log_latency(self.seen, target, self.logs[target, Metric.THROUGHPUT][:, None, None])
            error = logs[:, None] - _expected(metric, self.seen, predictions[target], log_latency)[:, 0]
            errors[target, metric] = np.broadcast_to(error, (len(logs), SAMPLES)).astype(np.float32)
            if metric is not Metric.THROUGHPUT:
                self.processes[target, metric].fit_amplitude(error.mean(axis=1))
        return errors


def _log_latency(features: Features, target: int, log_throughput: Array | float) -> Array:
    """Little's law, in milliseconds."""
    return np.asarray(np.log(1000 * features.in_flight[target])[..., None] - log_throughput)
