"""The Lease that makes one operator the only writer, also while an upgrade runs two."""

import asyncio
import logging
import time
from contextlib import suppress
from datetime import UTC, datetime

from tritune.runtime.kubernetes.client import Client, Json, Refused, Unavailable, path_of

DURATION_SECONDS = 30
RENEW_SECONDS = 5
# The holder stops well before another may start.
GIVE_UP_SECONDS = 20

logger = logging.getLogger(__name__)


class LeaseLost(Exception):
    pass


class Lease:
    def __init__(self, client: Client, namespace: str, name: str, holder: str) -> None:
        self._client, self._name, self._holder = client, name, holder
        self._collection = path_of("leases", namespace)
        self._path = f"{self._collection}/{name}"
        self._seen: tuple[str, float] = ("", 0)
        self.reached = False
        """Whether the API server has answered yet."""

    async def acquire(self) -> None:
        while not await self._claim():
            await asyncio.sleep(1)
        logger.info("%s holds the lease", self._holder)

    async def keep(self) -> None:
        """Renew it for ever. Raises LeaseLost."""
        with suppress(TimeoutError):
            async with asyncio.timeout(GIVE_UP_SECONDS) as limit:
                while True:
                    await asyncio.sleep(RENEW_SECONDS)
                    asked = asyncio.get_running_loop().time()
                    if await self._claim():
                        limit.reschedule(asked + GIVE_UP_SECONDS)
        raise LeaseLost(f"the lease could not be renewed for {GIVE_UP_SECONDS} s")

    async def release(self) -> None:
        """So that the next operator need not wait for it to run out."""
        with suppress(Refused, Unavailable, TimeoutError):
            async with asyncio.timeout(RENEW_SECONDS):
                lease = await self._client.send("GET", self._path)
                if lease["spec"].get("holderIdentity") == self._holder:
                    await self._client.send("PUT", self._path, lease | {"spec": {}})

    async def _claim(self) -> bool:
        spec = {
            "holderIdentity": self._holder,
            "leaseDurationSeconds": DURATION_SECONDS,
            "renewTime": datetime.now(UTC).isoformat(timespec="microseconds"),
        }
        try:
            async with asyncio.timeout(RENEW_SECONDS):
                lease = await self._client.get(self._path)
                self.reached = True
                if lease is None:
                    body = {"metadata": {"name": self._name}, "spec": spec}
                    return bool(await self._client.create(self._collection, body))
                if not self._is_open(lease):
                    return False
                # It carries the version that was read, so of two rivals one is refused.
                await self._client.send("PUT", self._path, lease | {"spec": spec})
                return True
        except (Refused, Unavailable, TimeoutError) as error:
            logger.warning("The lease could not be claimed: %r", error)
            return False

    def _is_open(self, lease: Json) -> bool:
        """It runs out by our own clock, since the holder's may differ."""
        if (version := lease["metadata"]["resourceVersion"]) != self._seen[0]:
            self._seen = (version, time.monotonic())
        expired = time.monotonic() - self._seen[1] > DURATION_SECONDS
        return expired or lease.get("spec", {}).get("holderIdentity") in (None, "", self._holder)
