"""What a job asks of its result: objectives, constraints, a gate and a capacity."""

from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from tritune.api.metrics import GROWS_WITH_LOAD, METRICS, Metric, parse_bound
from tritune.api.part import ObjectName, Part


def _keep_for_the_unit_check(bound: Any) -> Any:
    return str(bound) if isinstance(bound, float | bool) else bound


Bound = Annotated[int | str, BeforeValidator(_keep_for_the_unit_check)]


class Objective(Part):
    """A metric to improve."""

    metric: Metric
    """What to improve."""
    weight: Annotated[float, Field(gt=0, le=1000)] = 1
    """Share of this objective: with weights 2 and 1, 1 % on the first is worth 2 % on the second."""
    direction: Literal["Maximize", "Minimize"] | None = None
    """Which way is better, if not the metric's usual one."""

    @property
    def maximizes(self) -> bool:
        return self.direction == "Maximize" if self.direction else METRICS[self.metric].higher_is_better


class Constraint(Part):
    """Bounds that the winner must keep. A metric that could not be measured never keeps them."""

    metric: Metric
    """What to bound."""
    min: Bound | None = None
    """Lowest allowed value, with its unit: 250.5/s, 80%, 4/batch. A rate may be a bare integer."""
    max: Bound | None = None
    """Highest allowed value, with its unit: 100ms, 8Gi, 300W."""

    @property
    def lowest(self) -> float | None:
        return None if self.min is None else parse_bound(self.metric, self.min)

    @property
    def highest(self) -> float | None:
        return None if self.max is None else parse_bound(self.metric, self.max)

    @property
    def limits_latency(self) -> bool:
        return self.max is not None and self.metric in GROWS_WITH_LOAD

    @model_validator(mode="after")
    def _check(self) -> Self:
        lowest, highest = self.lowest, self.highest
        if lowest is None and highest is None:
            raise ValueError("set min, max or both")
        if lowest is not None and highest is not None and lowest > highest:
            raise ValueError(f"min {self.min} is above max {self.max}")
        return self


class Gate(Part):
    """Fails the run if its confirmed result is worse on the objectives than an earlier one."""

    max_regression_percent: Annotated[float, Field(ge=0, le=99)] = 10
    """How much worse it may be."""
    job: ObjectName | None = None
    """The ProfileJob of this namespace whose last good result it is compared with. Default: this one."""


class Capacity(Part):
    """Asks how many replicas a rate needs, under random arrivals and the latency limits among the constraints."""

    target_rate: Annotated[float, Field(gt=0, le=1e9)] | None = None
    """Inferences a second that all replicas together must serve. A policy fills in production's peak. Without it,
    only what one replica sustains is measured."""
    gpu_hour_price: Annotated[float, Field(gt=0, le=1e9)] | None = None
    """What one GPU costs for an hour, in any currency. A server with no GPU counts as one."""


Objectives = Annotated[tuple[Objective, ...], Field(min_length=1, max_length=20)]
Constraints = Annotated[tuple[Constraint, ...], Field(max_length=20)]
