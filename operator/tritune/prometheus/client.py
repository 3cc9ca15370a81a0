"""Raw samples from Prometheus."""

import asyncio
import json
import math
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import requests
from prometheus_api_client.exceptions import PrometheusApiClientException
from prometheus_api_client.prometheus_connect import PrometheusConnect
from urllib3.util import Retry, parse_url


class QueryFailed(Exception):
    pass


@dataclass(frozen=True)
class Series:
    labels: Mapping[str, str]
    points: tuple[tuple[float, float], ...]
    """Time and value, oldest first."""


def selector(names: str, labels: Mapping[str, str]) -> str:
    """`names` is a pattern of ours. The labels' values are quoted, so that they stay text."""
    matchers = [f"{name}={json.dumps(value, ensure_ascii=False)}" for name, value in labels.items()]
    return "{" + ",".join([f"__name__=~{json.dumps(names)}", *matchers]) + "}"


@dataclass(frozen=True)
class Prometheus:
    url: str
    token_file: str | None = None
    ca_file: str | None = None

    @property
    def address(self) -> str:
        """For messages: the URL without any password."""
        return parse_url(self.url)._replace(auth=None).url

    async def series(self, query: str, seconds: float, *, timeout: float) -> list[Series]:
        """The samples of the last `seconds`, as they were scraped. Raises QueryFailed."""
        try:
            async with asyncio.timeout(timeout):
                return await asyncio.to_thread(self._series, f"{query}[{math.ceil(seconds)}s]", timeout)
        except (TimeoutError, requests.Timeout) as error:
            raise QueryFailed(f"no answer in {timeout:g} s") from error
        except (PrometheusApiClientException, OSError, ValueError, KeyError, TypeError) as error:
            raise QueryFailed(str(error)[:300]) from error

    def _series(self, query: str, timeout: float) -> list[Series]:
        # Read each time, since a projected token is rotated.
        token = Path(self.token_file).read_text(encoding="utf-8").strip() if self.token_file else None
        with requests.Session() as session:
            session.verify = self.ca_file or True
            connection = PrometheusConnect(
                url=self.url.rstrip("/"),
                headers={"Authorization": f"Bearer {token}"} if token else {},
                retry=Retry(total=0),
                session=session,
                timeout=math.ceil(timeout),
            )
            found = connection.custom_query(query)
        return [
            Series(entry["metric"], tuple((float(time), float(value)) for time, value in entry["values"]))
            for entry in found
        ]
