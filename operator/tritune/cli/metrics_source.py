"""Reaching Prometheus from outside the operator."""

import re
from functools import partial
from pathlib import Path

from tritune.cli.exits import Stop
from tritune.doctor.operators import in_charge
from tritune.doctor.survey import Survey
from tritune.prometheus.client import Ask, Prometheus, QueryFailed, Vector, asking, vector_of
from tritune.runtime.kubernetes.api.client import REQUEST_SECONDS, KubeClient, Refused, Unavailable, path_of

_SERVICE = re.compile(r"(https?)://([a-z0-9-]+)\.([a-z0-9-]+)(?:\.svc[a-z0-9.-]*)?:(\d+)(/[\w/-]*)?")
NAME_IT = "Give its address with --prometheus."


def at_address(url: str, token_file: Path | None, ca_file: Path | None) -> Ask:
    if not url.startswith(("http://", "https://")):
        raise Stop(f"--prometheus {url!r} is no URL. Start it with http:// or https://.")
    files = (str(file) if file else None for file in (token_file, ca_file))
    return partial(Prometheus(url, *files).vector, timeout=REQUEST_SECONDS)


async def of_the_operator(client: KubeClient, namespace: str) -> Ask:
    """Through the API server, so it must be a Service that needs no token."""
    operator = in_charge(await Survey(client, namespace).operators(None), namespace)
    if not (operator and (url := operator.setting("prometheus").get("url"))):
        raise Stop(f"The operator's settings, which name its Prometheus, cannot be read. {NAME_IT}")
    if not (service := _SERVICE.fullmatch(url)) or operator.setting("prometheus").get("tokenFile"):
        raise Stop(f"The operator's Prometheus is not a Service that is open to the API server. {NAME_IT}")
    scheme, name, home, port, prefix = service.groups("")
    path = path_of("services", home, f"{scheme}:{name}:{port}", f"proxy{prefix.rstrip('/')}/api/v1/query")

    async def ask(query: str) -> Vector:
        try:
            with asking(REQUEST_SECONDS):
                return vector_of(
                    (await client.send("GET", path, query={"query": query}, retry=False))["data"]["result"]
                )
        except (Refused, Unavailable) as error:
            raise QueryFailed(f"{str(error)[:300]}. {NAME_IT}") from error

    return ask
