"""Asking Prometheus for raw samples, or for the values of an expression."""

import asyncio
import json
import math
from collections.abc import Awaitable, Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

import requests
from prometheus_api_client.exceptions import PrometheusApiClientException
from prometheus_api_client.prometheus_connect import PrometheusConnect
from requests.adapters import HTTPAdapter
from requests.utils import get_netrc_auth
from urllib3.util import Retry, parse_url

_KEPT_CONNECTIONS = 256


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
        return list(
            _connection(self.url.rstrip("/"), token, self.ca_file, method).custom_query(
                query, timeout=math.ceil(timeout)
            )
        )


@lru_cache(maxsize=8)
def _connection(url: str, token: str | None, ca_file: str | None, method: str) -> PrometheusConnect:
    """Shared by all jobs, since opening one costs more than the query, and with TLS many times more."""
    session = requests.Session()
    # The environment is read once, and not for each request.
    settings = session.merge_environment_settings(url, {}, None, ca_file or True, None)
    session.proxies, session.verify, session.trust_env = dict(settings["proxies"]), settings["verify"], False
    session.auth = get_netrc_auth(url)
    headers = {"Authorization": f"Bearer {token}"} if token else {}
    connection = PrometheusConnect(url, headers, session=session, method=method)
    # Once more only if a kept connection had been closed meanwhile. A query changes nothing, even by POST.
    retry = Retry(total=1, connect=0, other=0, allowed_methods=None, respect_retry_after_header=False)
    session.mount(url, HTTPAdapter(pool_maxsize=_KEPT_CONNECTIONS, max_retries=retry))
    return connection
