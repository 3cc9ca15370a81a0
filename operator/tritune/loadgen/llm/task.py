"""What one run against an LLM is told. It travels as one argument, in JSON."""

from pydantic import Field

from tritune.api.metrics import Metric
from tritune.api.part import Part
from tritune.api.results import Traffic


class Task(Part):
    address: str
    version: int
    traffic: Traffic
    lead_in: int = 0
    """Requests that only bring the engine to a steady state."""
    requests: int = 0
    """Those that are measured. With none, the run only warms the engine."""
    seed: int = 0
    percentile: int | None = None
    """The latency that is reported for each window. Default: the mean."""
    limits: dict[Metric, float] = Field(default_factory=dict)
    """What a request must keep to count towards the goodput."""
    args: tuple[str, ...] = ()
    """The user's own flags for perf_analyzer."""
