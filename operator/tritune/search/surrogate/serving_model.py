"""What is known of serving, as a formula with a few parameters for each model.

A batch takes a + b x batch. Instances that run together share a part of each term. A batch never exceeds its share
of the requests in flight, and Little's law ties load, throughput and latency.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tritune.api.metrics import Metric
from tritune.search.problem import Problem
from tritune.search.ranking import log
from tritune.search.steps import Observation
from tritune.search.surrogate.features import Array, Features


class ModelParameters(NamedTuple):
    """The parameters of one model."""

    single_ms: Array
    """The time of a batch of one."""
    item_share: Array
    """The part of that time which each further item adds again. At 1, batching gains nothing."""
    shared_fixed: Array
    """The part of the fixed time that instances cannot overlap. At 1, with the next, instances gain nothing."""
    shared_items: Array
    crowding: Array
    """Batch time also grows with this power of the busy instances."""
    waiting_batches: Array
    """Batches that form in the queue while all instances are busy."""
    lanes: Array
    """Requests that one instance runs at once; above 1 only for an engine that does its own batching."""


PRIOR = np.array(
    [
        (0, 0.7),  # about the quickest request seen, shared among the models on its path
        (-2.9, 1.8),  # 5 %, and anything from nothing to most
        (-1.5, 1.5),  # 18 %: launches and Python overlap well
        (0, 1.3),  # half
        (0.09, 0.12),
        (-0.05, 0.4),  # one
        (2, 2),  # from 1 to hundreds
    ],
    dtype=np.float32,
)
"""Mean and deviation of each of the ModelParameters: of the logit of a share, of `crowding`, else of the log."""
OVERHEAD_PRIOR = -2.5, 1.0
"""The log of the time that a request spends outside the models, over the time inside."""


class Prediction(NamedTuple):
    """One target's figures, indexed [candidate, load, sample]."""

    throughput: Array
    latency_ms: Array
    compute_ms: Array
    batch_size: Array
    unevenness: Array
    """From 0, where batches are all alike because they are single or full, towards 1."""


class BatchingModel:
    """`samples` are values of its parameters, [parameter, sample], scaled to be standard normal before any reading."""

    def __init__(self, problem: Problem, observations: Sequence[Observation]) -> None:
        """The observations only set the scale of time."""
        names = [settings.name for settings in problem.baseline]
        self.paths = [[names.index(name) for name in target.path if name in names] for target in problem.targets]
        self.own_batching = [settings.instance_kind == "MODEL" for settings in problem.baseline]
        # A target whose models are not tuned counts as one model of which nothing is known.
        for path in self.paths:
            if not path:
                path.append(len(self.own_batching))
                self.own_batching.append(True)
        self.request_ms = [
            min(
                np.exp(log(each.point.load[t].concurrency * 1000) - log(each.readings[t][Metric.THROUGHPUT]))
                for each in observations
            )
            for t in range(len(problem.targets))
        ]
        self.scale_ms = [1.0] * len(self.own_batching)
        for path, request_ms in zip(self.paths, self.request_ms, strict=True):
            for index in path:
                self.scale_ms[index] = request_ms / len(path)
        self.parameter_count = len(self.own_batching) * len(PRIOR) + len(problem.targets)

    def _parameters(self, index: int, samples: Array) -> ModelParameters:
        raw = PRIOR[:, :1] + PRIOR[:, 1:] * samples[index * len(PRIOR) : (index + 1) * len(PRIOR)]
        grown = np.exp(np.clip(raw, -12, 12))
        shares = grown[1:4] / (1 + grown[1:4])
        single_ms, lanes = grown[0] * float(self.scale_ms[index]), 1 + grown[6] * self.own_batching[index]
        return ModelParameters(single_ms, shares[0], shares[1], shares[2], raw[4], grown[5], lanes)

    def batch_ms(self, index: int, samples: Array, batch: Array, busy: Array) -> Array:
        """The time of one batch of `problem.configs[index]` while `busy` instances run, [reading, sample]."""
        return _batch_ms(self._parameters(index, samples), batch, busy)

    def predict(self, features: Features, samples: Array) -> list[Prediction]:
        predictions = []
        for target, path in enumerate(self.paths):
            requests, size = features.concurrency[target, ..., None], features.client_batch_size[target, ..., None]
            items = requests * size
            overhead = np.exp(OVERHEAD_PRIOR[0] + OVERHEAD_PRIOR[1] * samples[-1 - target])
            round_trip, batch = overhead * float(self.request_ms[target]), size
            compute = unevenness = np.zeros(1, np.float32)
            capacity = np.full(1, np.inf, np.float32)
            for index in path:
                model = self._parameters(index, samples)
                instances, largest, delay = _knobs(features, index, size)
                busy = np.minimum(instances, requests)
                waiting = model.waiting_batches
                if delay.any():
                    # A queue delay lets batches fill from fewer requests, and is paid in full when they cannot.
                    waiting = waiting * np.exp(-delay / model.single_ms)
                    round_trip = round_trip + delay * (items < largest)
                own_batch = np.maximum(_soft_minimum(items / (busy + waiting), largest), size)
                own_ms = _batch_ms(model, own_batch, busy)
                capacity = np.minimum(capacity, instances * model.lanes * own_batch / own_ms)
                round_trip = round_trip + _batch_ms(model, size, busy)
                compute, batch = compute + own_ms, np.maximum(batch, own_batch)
                room = np.maximum(1 - own_batch / np.minimum(largest, items), 0)
                unevenness = np.maximum(unevenness, room * (1 - size / own_batch))
            per_ms = np.minimum(capacity, items / round_trip)
            predictions.append(Prediction(1000 * per_ms, items / per_ms, compute, batch, unevenness))
        return predictions


def _batch_ms(model: ModelParameters, batch: Array, busy: Array) -> Array:
    fixed, items = 1 - model.item_share, model.item_share * batch
    alone, shared = fixed + items, model.shared_fixed * fixed + model.shared_items * items
    crowded = np.exp(model.crowding * np.log(busy))
    return np.asarray(model.single_ms * crowded * np.sqrt(alone * alone + (busy * busy - 1) * shared * shared))


def _knobs(features: Features, index: int, client_batch_size: Array) -> tuple[Array, Array, Array]:
    """A model's instances, largest batch and queue delay."""
    if index >= len(features.instances):
        return np.ones(1, np.float32), client_batch_size, np.zeros(1, np.float32)
    largest = np.where(features.batches[index, ..., None], features.batch_limit[index, ..., None], client_batch_size)
    return features.instances[index, ..., None], largest, features.delay_ms[index, ..., None]


def _soft_minimum(wanted: Array, largest: Array) -> Array:
    """Arrivals are uneven, so batches are 8 % short of full at the load that could just fill them."""
    power = np.square(np.square(np.square(np.minimum(wanted, largest) / np.maximum(wanted, largest))))
    return np.asarray(np.minimum(wanted, largest) / np.sqrt(np.sqrt(np.sqrt(1 + power))))
