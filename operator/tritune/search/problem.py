"""What a search is asked: the space and the goal."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Generic, Literal, TypeVar

from tritune.api.goals import Constraint, Objective
from tritune.api.knobs import InstanceKind
from tritune.api.results import Settings, Traffic

Value = TypeVar("Value")
Candidate = tuple[Settings, ...]
"""Settings for each of a problem's `configs`, in their order."""
Load = tuple[Traffic, ...]
"""Traffic for each of a problem's `targets`, in their order."""


@dataclass(frozen=True)
class Axis(Generic[Value]):
    """The values of one knob; numbers rise. Brute tries all that are `listed`, and may stop early on others."""

    values: tuple[Value, ...]
    listed: bool = False


@dataclass(frozen=True)
class ConfigAxes:
    """The knobs of one model's config. The baseline need not lie on them."""

    baseline: Settings
    max_batch_size: Axis[int]
    instance_count: Axis[int]
    instance_kind: Axis[InstanceKind]
    dynamic_batching: Axis[bool]
    max_queue_delay_microseconds: Axis[int]
    preferred_batch_sizes: Axis[tuple[int, ...]]
    """Unless listed, this is the user's own list, of which a candidate keeps the sizes that fit."""
    fields: Mapping[str, Axis[str]] = field(default_factory=dict)
    """Knobs of which nothing is known, by `FieldSetting.path`."""


@dataclass(frozen=True)
class Target:
    """A model that gets traffic, with its own goal."""

    name: str
    path: tuple[str, ...]
    """The tuned models that its requests reach: itself, or its members."""
    concurrency: Axis[int]
    """Unless listed, the doubling ladder of a range, in which any whole number may be measured."""
    client_batch_size: Axis[int]
    objectives: tuple[Objective, ...]
    constraints: tuple[Constraint, ...] = ()
    weight: float = 1


@dataclass(frozen=True)
class Problem:
    configs: tuple[ConfigAxes, ...]
    targets: tuple[Target, ...]
    """One, or several that share a server and are under load at the same time."""
    strategy: Literal["Auto", "Brute"] = "Auto"
    seed: int = 0
    gpus: int = 1
    """A GPU instance count is for each of these."""

    @property
    def baseline(self) -> Candidate:
        return tuple(config.baseline for config in self.configs)


@dataclass(frozen=True)
class Point:
    candidate: Candidate
    load: Load
