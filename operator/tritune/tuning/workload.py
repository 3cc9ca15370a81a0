"""What preflight learned of the models that are tuned together."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from tritune.api.load import LoadSettings
from tritune.api.metrics import Metric
from tritune.api.spec import Model, Spec
from tritune.loadgen.generator import LoadGenerator
from tritune.search.problem import Candidate, Problem
from tritune.triton import config as configs
from tritune.triton.config import ModelConfig
from tritune.triton.inputs.plan import InputPlan

_MEMORY = {Metric.GPU_MEMORY, Metric.GPU_FREE_MEMORY, Metric.HOST_MEMORY}


@dataclass(frozen=True)
class ModelClient:
    """How one model is put under load."""

    generator: LoadGenerator
    version: int
    streaming: bool
    inputs: InputPlan
    settings: LoadSettings
    members: tuple[str, ...]
    """Every model that it calls, however deep."""


@dataclass(frozen=True)
class Workload:
    problem: Problem
    bases: Mapping[str, ModelConfig]
    """The user's config of each model and member, in the order of loading."""
    clients: Mapping[str, ModelClient]
    basis: str
    """A hash of all that a measurement rests on, apart from the candidate and the load."""
    files: Mapping[str, str] = field(default_factory=dict)
    """The text of each config as the user wrote it, where there is one."""

    @property
    def goal_metrics(self) -> set[Metric]:
        return set(self.problem.metrics)

    @property
    def needs_fresh_servers(self) -> bool:
        """Backends keep memory from earlier loads, which would count against later candidates."""
        return bool(self.goal_metrics & _MEMORY)

    def texts(self, candidate: Candidate) -> dict[str, str]:
        """The config.pbtxt of each model and member. What is measured and what is published both come from here."""
        tuned = {settings.name: configs.with_settings(self.bases[settings.name], settings) for settings in candidate}
        return {name: configs.to_text(tuned.get(name, base)) for name, base in self.bases.items()}


def groups_of(spec: Spec) -> list[dict[str, Model]]:
    """The models that are tuned together, by their place in the job."""
    places = {f"spec.models[{index}]": model for index, model in enumerate(spec.models)}
    return [places] if spec.colocate else [{field: model} for field, model in places.items()]


def label_of(models: Mapping[str, Model]) -> str:
    return ",".join(model.name for model in models.values())
