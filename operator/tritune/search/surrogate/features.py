"""Points as arrays, for the serving model and the kernels."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tritune.search import space
from tritune.search.problem import Axis, Candidate, Point, Problem

Array = NDArray[Any]

UNRELATED = 100.0
"""The distance between two values of a knob that have no order."""


@dataclass(frozen=True)
class Features:
    """Candidates, each under some loads. Arrays are indexed [config or target, candidate, load]."""

    batch_limit: Array
    instances: Array
    batches: Array
    """Whether it has a batcher, dynamic or of sequences."""
    delay_ms: Array
    concurrency: Array
    client_batch_size: Array
    knobs: Array
    """[knob, candidate]: positions of the values that no serving model explains, in the order of `opaque_knobs`."""

    @property
    def in_flight(self) -> Array:
        return np.asarray(self.concurrency * self.client_batch_size)

    @classmethod
    def of(
        cls, problem: Problem, candidates: Sequence[Candidate], concurrency: Array, client_batch: Array
    ) -> "Features":
        rows = [
            (
                space.batch_size_of(c, s) // c.rows_per_request,
                space.instances(problem, s),
                space.has_batcher(c, s),
                s.max_queue_delay_microseconds,
            )
            for candidate in candidates
            for c, s in zip(problem.configs, candidate, strict=True)
        ]
        table = np.array(rows, dtype=np.float32).reshape(len(candidates), len(problem.configs), 4, 1)
        batch, instances, batches, delay = table.transpose(2, 1, 0, 3)
        knobs = [
            [position_on(axis, space.values_of(problem.configs[index], each[index])[place]) for each in candidates]
            for index, place, axis in opaque_knobs(problem)
        ]
        mix = np.array([target.mean_rows or 1 for target in problem.targets])
        return cls(
            np.maximum(batch, 1),
            np.maximum(instances, 1),
            batches > 0,
            delay / 1000,
            concurrency.astype(np.float32),
            (client_batch * mix[:, None, None]).astype(np.float32),
            np.array(knobs).reshape(len(knobs), len(candidates)),
        )

    @classmethod
    def of_points(cls, problem: Problem, points: Sequence[Point]) -> "Features":
        loads = np.array([[(t.concurrency, t.client_batch_size) for t in point.load] for point in points]).T[..., None]
        return cls.of(problem, [point.candidate for point in points], *loads)


def opaque_knobs(problem: Problem) -> list[tuple[int, int, Axis[Any]]]:
    """Config, place in `space.axes_of`, and axis of each field, instance kind and preferred list that may vary."""
    return [
        (index, place, axis)
        for index, config in enumerate(problem.configs)
        for place, axis in enumerate(space.axes_of(config))
        if place < len(config.fields)
        or (axis is config.instance_kind and axis.values != (config.baseline.instance_kind,))
        or (axis is config.preferred_batch_sizes and axis.listed)
    ]


def position_on(axis: Axis[Any], value: Any) -> float:
    """Whole numbers, such as thread counts, lie near their neighbours. All other values lie far apart."""
    values = [each for each in axis.values if each is not None]
    if value not in values:
        return -UNRELATED
    if all(isinstance(each, str) and each.isdecimal() and len(each) < 20 for each in values):
        rank = sum(int(each) < int(value) for each in values)
        return rank * 2 / math.sqrt(len(values))
    return values.index(value) * UNRELATED
