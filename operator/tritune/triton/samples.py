"""Raw samples of a server's metrics."""

from collections.abc import Mapping
from dataclasses import dataclass

HOST_MEMORY = "container_memory_working_set_bytes"


@dataclass(frozen=True)
class Sample:
    name: str
    labels: Mapping[str, str]
    """Triton's own labels only, so that a series that is scraped twice is still one."""
    time: float
    value: float
