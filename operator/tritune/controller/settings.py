"""The operator's settings, as the chart writes them."""

from tritune.api.part import Part
from tritune.api.status import Defaults
from tritune.runtime.kubernetes.prometheus import Prometheus


class PrometheusSettings(Part):
    url: str | None = None
    token_file: str | None = None
    ca_file: str | None = None

    def connection(self) -> Prometheus | None:
        return Prometheus(self.url, self.token_file or None, self.ca_file or None) if self.url else None


class Settings(Part):
    namespaces: tuple[str, ...] = ()
    """Empty for the whole cluster."""
    lease_name: str = "tritune"
    operator_image: str
    operator_image_pull_policy: str | None = None
    defaults: Defaults
    prometheus: PrometheusSettings = PrometheusSettings()
