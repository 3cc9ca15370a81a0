"""The Runtime of one job on a cluster."""

import secrets
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from tritune.runtime.kubernetes import children, config_files
from tritune.runtime.kubernetes.client import Client
from tritune.runtime.kubernetes.gpus import held_gpus
from tritune.runtime.kubernetes.launcher import Launcher
from tritune.runtime.kubernetes.load_pod import check_load
from tritune.runtime.kubernetes.pod_state import SERVER_ROLE
from tritune.runtime.kubernetes.prometheus import Prometheus
from tritune.runtime.kubernetes.scrapes import Patience, Scrapes
from tritune.runtime.kubernetes.server import PodServer
from tritune.runtime.kubernetes.server_pod import key_secret, server_pod
from tritune.runtime.kubernetes.site import Site
from tritune.tuning.runtime import Server, ServerRequest

# Servers that hold a GPU each do not disturb each other, and wait their turn when GPUs are short.
GPU_SERVERS_AT_ONCE = 4


class KubernetesRuntime:
    reuses_servers = True

    def __init__(self, client: Client, site: Site, prometheus: Prometheus | None) -> None:
        self._client, self._site, self._prometheus = client, site, prometheus
        self._patience = Patience()
        # Read once for a run. Those in object storage are out of reach.
        self._config_files: dict[str, str] | None = {} if site.spec.repository.uri else None
        has_gpu = held_gpus(site.spec.server.resources, site.defaults.gpu_resource)
        self.parallel_servers = GPU_SERVERS_AT_ONCE if has_gpu else 1

    @asynccontextmanager
    async def server(self, request: ServerRequest) -> AsyncIterator[Server]:
        client, site, owner = self._client, self._site, self._site.owner
        check_load(site.spec, site.defaults.gpu_resource)
        name, key = owner.new_name("server"), secrets.token_hex(16)
        selector = f"{children.SERVER}={name}"
        launcher = Launcher(client, owner, SERVER_ROLE, request.waiting)
        try:
            manifest = server_pod(name, site, request, print_configs=self._config_files is None)
            pod = await launcher.create("pods", manifest)
            # After the pod, which owns it. The kubelet needs it only once the sandbox is up.
            await launcher.create("secrets", key_secret(owner, pod, key))
            pod = await launcher.started(selector, exists=True, when_slow=None)
            if self._config_files is None:
                printed = await launcher.log(pod, config_files.CONTAINER, limitBytes=config_files.MAX_LOG_BYTES)
                self._config_files = config_files.read_printed(printed)
            scrapes = Scrapes(self._prometheus, self._patience, owner.namespace, name)
            server = PodServer(client, site, request, pod, key, scrapes, self._config_files)
            await server.wait_until_listening()
            yield server
        finally:
            await children.remove(client, owner, selector)
