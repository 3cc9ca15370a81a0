"""Triton's HTTP API, as far as tuning needs it."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import aiohttp
from tritonclient.http.aio import InferenceServerClient
from tritonclient.utils import InferenceServerException

from tritune.triton import config as configs
from tritune.triton.config import ModelConfig
from tritune.triton.server_flags import KEY_HEADER

# Listing a repository in object storage can take this long.
_QUERY_SECONDS = 120


class ControlError(Exception):
    """Triton refused, or did not answer. The cause is often only in its log."""


class Control:
    """Raises ControlError and TimeoutError."""

    def __init__(self, address: str, key: str) -> None:
        self._address = address
        self._headers = {KEY_HEADER: key}

    async def version(self) -> str:
        async with self._client() as client:
            return str((await client.get_server_metadata())["version"])

    async def models(self) -> list[str]:
        async with self._client() as client:
            return sorted({entry["name"] for entry in await client.get_model_repository_index(self._headers)})

    async def load(self, name: str, config: ModelConfig | None, *, timeout: float) -> None:
        """With a config, it replaces the repository's for as long as the model is loaded."""
        async with self._client(timeout) as client:
            await client.load_model(name, self._headers, config=configs.to_json(config) if config else None)

    async def unload_all(self, *, timeout: float) -> None:
        """Returns once the models are gone, which is later than Triton's answer."""
        async with self._client(timeout) as client:
            while held := {
                entry["name"]: entry["state"]
                for entry in await client.get_model_repository_index(self._headers)
                if entry.get("state") in ("READY", "UNLOADING")
            }:
                for name in (name for name, state in held.items() if state == "READY"):
                    await client.unload_model(name, self._headers)
                await asyncio.sleep(0.05)

    async def served_config(self, name: str) -> ModelConfig:
        async with self._client() as client:
            return configs.from_served(await client.get_model_config(name))

    async def served_versions(self, name: str) -> list[int]:
        async with self._client() as client:
            return sorted(map(int, (await client.get_model_metadata(name))["versions"]))

    @asynccontextmanager
    async def _client(self, timeout: float = _QUERY_SECONDS) -> AsyncIterator[InferenceServerClient]:
        # A connection for each call: an idle one holds up the server's exit for half a minute.
        try:
            async with asyncio.timeout(timeout), InferenceServerClient(self._address, conn_timeout=None) as client:
                yield client
        except InferenceServerException as error:
            raise ControlError(error.message()) from error
        except aiohttp.ClientError as error:
            raise ControlError(f"Triton did not answer: {error}") from error
