"""Raw samples of a server's metrics."""

from collections.abc import Mapping
from dataclasses import dataclass

from prometheus_client.parser import text_string_to_metric_families

HOST_MEMORY = "container_memory_working_set_bytes"


@dataclass(frozen=True)
class Sample:
    name: str
    labels: Mapping[str, str]
    """Triton's own labels only, so that a series that is scraped twice is still one."""
    time: float
    value: float


def parse_samples(exposition: str, time: float) -> list[Sample]:
    """The samples of one scrape of :8002. Raises ValueError."""
    # Told that a series is a counter, the parser would add _total to its name.
    series = "\n".join(line for line in exposition.split("\n") if not line.startswith("#"))
    return [
        Sample(sample.name, sample.labels, time, sample.value)
        for family in text_string_to_metric_families(series)
        for sample in family.samples
    ]
