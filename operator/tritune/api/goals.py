"""What a job asks of its result: objectives, constraints, a gate, a capacity and the checks."""

from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from tritune.api.knobs import Rate
from tritune.api.metrics import GROWS_WITH_LOAD, METRICS, Metric, parse_bound
from tritune.api.part import ObjectName, Part, Positive


def _as_text(bound: Any) -> Any:
    """So that a bare 2.5 gets the message about units, and not one about types."""
    return str(bound) if isinstance(bound, float | bool) else bound


Bound = Annotated[int | str, BeforeValidator(_as_text)]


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

    target_rate: Positive | None = None
    """Inferences a second on all replicas. A policy uses production's peak. Without it, only one replica is sized."""
    gpu_hour_price: Positive | None = None
    """What one GPU costs for an hour, in any currency. A server with no GPU counts as one."""


Objectives = Annotated[tuple[Objective, ...], Field(min_length=1, max_length=20)]
Constraints = Annotated[tuple[Constraint, ...], Field(max_length=20)]


CheckName = Literal["Requests", "Outputs", "LightLoad", "Overload", "Soak"]


def _false_as_off(value: Any) -> Any:
    """YAML reads an unquoted Off as false."""
    return "Off" if value is False else value


class OtherLoad(Part):
    """The traffic of another time, such as the night."""

    request_rates: Annotated[tuple[Rate, ...], Field(min_length=1, max_length=32)]
    """Requests a second, one rate for each of spec.models."""


class Sharing(Part):
    """The measurements that show whether models can share a server."""

    other_loads: Annotated[tuple[OtherLoad, ...], Field(max_length=8)] | None = None
    """Further rates at which the colocated models must keep their limits, each for as long as a soak."""


class Verify(Part):
    """How the winner is checked against your config before it is published."""

    outputs: Annotated[Literal["Enforce", "Warn", "Off"], BeforeValidator(_false_as_off)] = "Enforce"
    """Enforce (the default) rejects a config that changes the model's answers. Warn publishes it with a warning. "Off"
    (in quotes for kubectl) compares no answers."""
    output_tolerance_percent: Annotated[float, Field(ge=0, le=1000)] = 2
    """How far a float may move, as a share of that element's range across requests. Default 2."""
    soak_seconds: Annotated[int, Field(ge=0, le=10_800)] = 20
    """Length of the soak test, which looks for errors, stalls, slowing and leaks. Default 20; 0 skips it."""
    keep_answers: bool = False
    """Stores some of the baseline's and the winner's answers in their trials, encrypted, for a ProfileComparison."""
    answers_key: Annotated[str, Field(max_length=64)] | None = None
    """Set by a ProfileComparison. It identifies the key of those answers, so that a new key runs the job again."""
    sharing: Sharing | None = None
    """Also measures all models with full batches at once, and how one's overload affects the others. Your own configs
    then get all five checks. `sharing: {}` turns it on."""


class Check(Part):
    """The result of one check."""

    name: CheckName
    """Which check."""
    result: Literal["Passed", "Failed", "Skipped"]
    """A published config has a Failed check only if your own fails it as badly, or the job allows it."""
    message: str
    """What was found, in figures, or why it was skipped."""
    reason: str | None = None
    """If it failed or could not run, one word from the table of reasons."""
