"""Asking Prometheus for raw samples, or for the values of an expression."""

import asyncio
import json
import math
from collections.abc import Awaitable, Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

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


Vector = list[tuple[Mapping[str, str], float]]
Ask = Callable[[str], Awaitable[Vector]]
"""Evaluates an expression for now. Raises QueryFailed."""


def vector_of(result: list[Any]) -> Vector:
    """A ratio of nothing to nothing is left out."""
    values = ((entry["metric"], float(entry["value"][1])) for entry in result)
    return [(labels, value) for labels, value in values if math.isfinite(value)]


@contextmanager
def asking(timeout: float) -> Iterator[None]:
    """Turns whatever went wrong, with the query or its answer, into QueryFailed."""
    try:
        yield
    except (TimeoutError, requests.Timeout) as error:
        raise QueryFailed(f"no answer in {timeout:g} s") from error
    except (PrometheusApiClientException, OSError, ValueError, KeyError, TypeError) as error:
        raise QueryFailed(str(error)[:300]) from error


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
        with asking(timeout):
            found = await self._result(f"{query}[{math.ceil(seconds)}s]", timeout, "GET")
            return [Series(each["metric"], tuple((float(t), float(v)) for t, v in each["values"])) for each in found]

    async def vector(self, query: str, *, timeout: float) -> Vector:
        """By POST, since one query may ask about many workloads. Raises QueryFailed."""
        with asking(timeout):
            return vector_of(await self._result(query, timeout, "POST"))

    async def _result(self, query: str, timeout: float, method: str) -> list[Any]:
        async with asyncio.timeout(timeout):
            return await asyncio.to_thread(self._blocking, query, timeout, method)

    def _blocking(self, query: str, timeout: float, method: str) -> list[Any]:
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
                method=method,
            )
            return list(connection.custom_query(query))
