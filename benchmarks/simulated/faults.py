"""Faults at chosen calls of the simulated runtime and store."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass, field


class StoreUnavailable(Exception):
    """As when the API server is away, or the process is killed: the run ends, and is started again."""


@dataclass
class Faults:
    when: Callable[[int, str], bool | Exception] = lambda number, name: False
    """Is given each call's number and name. True makes it fail in its usual way, and an exception in that way."""
    calls: list[str] = field(default_factory=list)

    async def at(self, name: str, usual: Exception) -> None:
        self.calls.append(name)
        fault = self.when(len(self.calls) - 1, name)
        # Every real call can be cancelled.
        await asyncio.sleep(0.001)
        if fault:
            raise usual if fault is True else fault
