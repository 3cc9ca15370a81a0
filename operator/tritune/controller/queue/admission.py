"""The queue for GPUs. It stores nothing: the order is in the jobs' status, and the pods tell what is held."""

import asyncio
import logging
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import Context
from datetime import UTC, datetime
from functools import partial
from typing import Protocol

from tritune.controller.queue import ordering
from tritune.controller.queue.ordering import GpuClaim, Holder
from tritune.controller.queue.ticket import Ticket
from tritune.controller.settings import GpuCap
from tritune.runtime.kubernetes.api.children import Owner
from tritune.tuning.budget import clock

# A job that was deleted as the operator started never comes.
RECOVERY_SECONDS = 30
ARRIVAL_SECONDS = 5
# Nothing tells when a pod of no running job goes.
LOOK_AGAIN_SECONDS = 2
# When the line moves, its front hears at once. Each of the others costs a write, so they hear by and by.
FRONT = 5
UPDATES_A_SECOND = 2

logger = logging.getLogger(__name__)


class Usage(Protocol):
    async def gpus_in_use(self) -> Counter[Holder]: ...

    async def unsettled_jobs(self) -> set[str]: ...


class Queue:
    """For use under the Lease only."""

    def __init__(self, cap: GpuCap, usage: Usage) -> None:
        self._cap, self._usage = cap, usage
        self._tickets: dict[GpuClaim, Ticket] = {}
        self._present: set[str] | None = set() if cap.is_set else None
        """The jobs that have been taken up, until all that the last operator left are back."""
        self._arriving: dict[Owner, datetime] = {}
        self._strays: Counter[Holder] = Counter()
        self._changed = asyncio.Event()
        self._admitter: asyncio.Task[None] | None = None
        self._last_update = 0.0

    def length(self) -> int:
        return sum(claim.in_line for claim in self._tickets)

    def gpus_held(self) -> int:
        return ordering.holdings(self._tickets).total()

    @contextmanager
    def arrival(self, owner: Owner) -> Iterator[datetime]:
        """Gives the time. Reading the job takes a few requests, during which no later job may pass it."""
        self._arriving[owner] = datetime.now(UTC)
        try:
            yield self._arriving[owner]
        finally:
            self._arriving.pop(owner, None)

    def note_present(self, owner: Owner) -> None:
        """The job has been taken up. If it wants GPUs, it enters before its task awaits anything."""
        self._arriving.pop(owner, None)
        if self._present is not None:
            self._present.add(owner.uid)

    @contextmanager
    def enter(self, claim: GpuClaim) -> Iterator[Ticket]:
        """The job's place is kept from now on, although its searches ask for their turns later."""
        holds_up_others = partial(ordering.holds_up_others, claim, self._tickets, self._cap)
        ticket = Ticket(claim, self._cap, changed=self._changed.set, holds_up_others=holds_up_others)
        if not ticket.fits or not ticket.capped:
            claim.wanted = 0
        self._tickets[claim] = ticket
        self._changed.set()
        if self._cap.is_set and (self._admitter is None or self._admitter.done()):
            # In a context of its own, or its log lines would name this job.
            self._admitter = asyncio.create_task(self._serve(), context=Context())
        try:
            yield ticket
        finally:
            del self._tickets[claim]
            self._changed.set()

    async def _serve(self) -> None:
        look_at: float | None = None
        while self._tickets:
            if self._changed.is_set() or (look_at and clock() >= look_at):
                self._changed.clear()
                look_at = None if await self._admit() else clock() + LOOK_AGAIN_SECONDS
            self._update_positions()
            with suppress(TimeoutError):
                async with asyncio.timeout(1 / UPDATES_A_SECOND):
                    await self._changed.wait()

    async def _admit(self) -> bool:
        """Returns whether only a change among the tickets could admit more."""
        if all(claim.granted == claim.wanted for claim in self._tickets):
            return True
        before = ordering.holdings(self._tickets)
        try:
            await self._await_recovery()
            in_use = await self._usage.gpus_in_use()
        except Exception as error:  # whatever it was, no turn is granted blind, and the line keeps its order
            logger.warning("The GPUs in use could not be counted, so no job is admitted: %r", error)
            return False
        await _wait_while(self._an_earlier_job_is_arriving, ARRIVAL_SECONDS)
        granted = {claim: claim.granted for claim in self._tickets}
        # A job that left during the listing may have made a pod that is not in it.
        ordering.grant(self._tickets, in_use | before, self._cap)
        for claim, ticket in self._tickets.items():
            if claim.granted != granted[claim]:
                ticket.tell(None)
        strays = in_use - ordering.holdings(self._tickets)
        for (namespace, uid), gpus in (strays - self._strays).items():
            logger.info("Pods in %s of the job with uid %s still hold %s GPUs of the cap", namespace, uid, gpus)
        self._strays = strays
        return not strays

    async def _await_recovery(self) -> None:
        """After a restart jobs come in any order, so none is admitted until all are here."""
        if self._present is None:
            return
        expected, present = await self._usage.unsettled_jobs(), self._present
        await _wait_while(lambda: not expected <= present, RECOVERY_SECONDS)
        self._present = None

    def _an_earlier_job_is_arriving(self) -> bool:
        first = min(self._arriving.values(), default=None)
        return first is not None and any(claim.in_line and first < claim.since for claim in self._tickets)

    def _update_positions(self) -> None:
        if self._changed.is_set():  # a newcomer may yet get a turn
            return
        outdated: list[tuple[float, int, Ticket]] = []
        for claim, position in ordering.positions(self._tickets, self._cap).items():
            ticket = self._tickets[claim]
            if (told := ticket.place and ticket.place.position) == position:
                continue
            if not told or position <= FRONT:
                ticket.tell(position)
            else:
                outdated.append((abs(told - position) / position, position, ticket))
        if outdated and clock() - self._last_update >= 1 / UPDATES_A_SECOND:
            self._last_update = clock()
            _, position, ticket = max(outdated, key=lambda entry: entry[0])
            ticket.tell(position)


async def _wait_while(condition: Callable[[], bool], seconds: float) -> None:
    give_up = clock() + seconds
    while condition() and clock() < give_up:
        await asyncio.sleep(0.05)
