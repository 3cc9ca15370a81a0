"""`python -m tritune.controller SETTINGS.json`, in a pod that has POD_NAME and POD_NAMESPACE."""

import asyncio
import logging
import os
import signal
import sys
from pathlib import Path

from kubernetes.aio import config
from kubernetes.aio.client import ApiClient, Configuration
from pydantic import ValidationError

from tritune.api.job import describe
from tritune.controller import logs, probes
from tritune.controller.lease import Lease, LeaseLost
from tritune.controller.reconciler import Reconciler
from tritune.controller.settings import Settings
from tritune.controller.supervisor import Supervisor
from tritune.controller.watches import watch
from tritune.runtime.kubernetes.client import Client

logger = logging.getLogger("tritune.controller")


async def operate(settings: Settings, pod_name: str, pod_namespace: str) -> None:
    # Every waiting pod holds a watch, so a limit on connections would starve the lease.
    configuration = Configuration(connection_pool_maxsize=0)
    config.load_incluster_config(configuration)  # type: ignore[no-untyped-call]
    async with ApiClient(configuration) as api:
        client = Client(api)
        lease = Lease(client, pod_namespace, settings.lease_name, pod_name)
        # Ready without the lease, or a rolling update would wait for ever.
        async with probes.serving(lambda: lease.reached):
            # Process 1 ignores a signal that it has no handler for. kopf replaces this one.
            signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
            await lease.acquire()
            keeping = asyncio.create_task(_keep_or_die(lease))
            reconciler = Reconciler(client, settings)
            try:
                await watch(settings.namespaces, Supervisor(reconciler), reconciler)
            finally:
                keeping.cancel()
                await lease.release()


async def _keep_or_die(lease: Lease) -> None:
    try:
        await lease.keep()
    except Exception as error:
        logger.critical("Stopping: %s", error, exc_info=not isinstance(error, LeaseLost))
        # No clean-up: the pods may be another operator's by now.
        os._exit(1)


def main() -> None:
    if len(sys.argv) != 2 or not {"POD_NAME", "POD_NAMESPACE"} <= os.environ.keys():
        sys.exit(f"usage: {__doc__}")
    try:
        settings = Settings.model_validate_json(Path(sys.argv[1]).read_bytes())
    except ValidationError as error:
        sys.exit(f"{sys.argv[1]}: {describe(error)}")
    logs.configure()
    asyncio.run(operate(settings, os.environ["POD_NAME"], os.environ["POD_NAMESPACE"]))


if __name__ == "__main__":
    main()
