"""The Runtime of one job on a cluster."""

import secrets
from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager, asynccontextmanager, nullcontext
from typing import Protocol

from tritune.prometheus.client import Prometheus
from tritune.runtime.kubernetes.api import children
from tritune.runtime.kubernetes.api.client import KubeClient
from tritune.runtime.kubernetes.launcher import Launcher, Stuck
from tritune.runtime.kubernetes.manifests.generator_job import check_load
from tritune.runtime.kubernetes.manifests.server_pod import key_secret, server_pod
from tritune.runtime.kubernetes.manifests.site import Site
from tritune.runtime.kubernetes.pod_state import SERVER_ROLE
from tritune.runtime.kubernetes.scrapes import Patience, Scrapes
from tritune.runtime.kubernetes.server import PodServer
from tritune.tuning.runtime import Server, ServerRequest

# Servers that hold a GPU each do not disturb each other. Without a cap, this keeps one job from taking every GPU.
UNCAPPED_SERVERS_AT_ONCE = 4


class Turns(Protocol):
    """A job's way to GPUs."""

    capped: bool

    def turn(self, request: ServerRequest) -> AbstractAsyncContextManager[Stuck]:
        """Waits until the search may have a server. Raises Failure if it never may."""


class KubernetesRuntime:
    reuses_servers = True
    memory_sample_seconds = 20.0  # the kubelet's pace

    def __init__(self, client: KubeClient, site: Site, prometheus: Prometheus | None, turns: Turns | None) -> None:
        """`turns` is None for a job on the CPU."""
        self._client, self._site, self._prometheus, self._turns = client, site, prometheus, turns
        self._patience = Patience()
        # Read once for a run. Those in object storage are out of reach.
        self._config_files: dict[str, str] | None = {} if site.spec.repository.uri else None
        with_gpus = len(site.spec.models) if turns and turns.capped else UNCAPPED_SERVERS_AT_ONCE
        self.parallel_servers = with_gpus if site.gpus else 1

    @asynccontextmanager
    async def server(self, request: ServerRequest) -> AsyncIterator[Server]:
        check_load(self._site.spec, self._site.defaults.gpu_resource)
        turn = self._turns.turn(request) if self._turns else nullcontext()
        async with turn as stuck, self._pod(request, stuck) as server:
            yield server

    @asynccontextmanager
    async def _pod(self, request: ServerRequest, stuck: Stuck | None) -> AsyncIterator[Server]:
        client, site, owner = self._client, self._site, self._site.owner
        name, key = owner.new_name("server"), secrets.token_hex(16)
        selector = f"{children.SERVER}={name}"
        launcher = Launcher(client, owner, SERVER_ROLE, request.waiting, stuck)
        try:
            manifest = server_pod(name, site, request, print_configs=self._config_files is None)
            pod = await launcher.create("pods", manifest)
            # After the pod, which owns it. The kubelet needs it only once the sandbox is up.
            await launcher.create("secrets", key_secret(owner, pod, key))
            pod = await launcher.started(selector, exists=True, when_slow=None)
            if self._config_files is None:
                self._config_files = await launcher.config_files(pod)
            scrapes = Scrapes(self._prometheus, self._patience, owner.namespace, name)
            server = PodServer(client, site, request, pod, key, scrapes, self._config_files, stuck)
            await server.wait_until_listening()
            yield server
        finally:
            await children.remove(client, owner, selector)
