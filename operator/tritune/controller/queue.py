"""The queue for GPUs. It stores nothing: the order is in the jobs' status, and the pods tell what is held."""

import asyncio
import logging
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import Context
from typing import Protocol

from tritune.controller import line
from tritune.controller.line import Claim, Holder
from tritune.controller.settings import GpuCap
from tritune.controller.ticket import Ticket
from tritune.runtime.kubernetes.children import Owner

# A job that was deleted as the operator started never comes.
ROLL_CALL_SECONDS = 30
# Nothing tells when a pod of no running job goes.
LOOK_AGAIN_SECONDS = 2
# When the line moves, its front hears at once. Each of the others costs a write, so they hear by and by.
FRONT = 5
TELLINGS_A_SECOND = 2

logger = logging.getLogger(__name__)


class Facts(Protocol):
    async def gpus_in_use(self) -> Counter[Holder]: ...

    async def unsettled_jobs(self) -> set[str]: ...


class Queue:
    """For use under the Lease only."""

    def __init__(self, cap: GpuCap, facts: Facts) -> None:
        self._cap, self._facts = cap, facts
        self._tickets: dict[Claim, Ticket] = {}
        self._present: set[str] | None = set() if cap.is_set else None
        """The jobs that have been taken up, until the roll call is over."""
        self._strays: Counter[Holder] = Counter()
        self._changed = asyncio.Event()
        self._usher: asyncio.Task[None] | None = None
        self._last_telling = 0.0

    def length(self) -> int:
        return sum(claim.in_line for claim in self._tickets)

    def gpus_held(self) -> int:
        return line.holdings(self._tickets).total()

    def note_present(self, owner: Owner) -> None:
        """The job has been taken up. If it wants GPUs, it enters before its task awaits anything."""
        if self._present is not None:
            self._present.add(owner.uid)

    @contextmanager
    def enter(self, claim: Claim) -> Iterator[Ticket]:
        """The job's place is kept from now on, although its searches ask for their turns later."""
        ticket = Ticket(claim, self._cap, changed=self._changed.set, holds_up_others=lambda: self._is_waited_for(claim))
        if not ticket.fits or not ticket.capped:
            claim.wanted = 0
        self._tickets[claim] = ticket
        self._changed.set()
        if self._cap.is_set and (self._usher is None or self._usher.done()):
            # In a context of its own, or its log lines would name this job.
            self._usher = asyncio.create_task(self._serve(), context=Context())
        try:
            yield ticket
        finally:
            del self._tickets[claim]
            self._changed.set()

    def _is_waited_for(self, claim: Claim) -> bool:
        own = line.line_of(claim, self._cap)
        return any(other.in_line and line.line_of(other, self._cap) == own for other in self._tickets)

    async def _serve(self) -> None:
        look_at: float | None = None
        while self._tickets:
            if self._changed.is_set() or (look_at and time.monotonic() >= look_at):
                self._changed.clear()
                look_at = None if await self._admit() else time.monotonic() + LOOK_AGAIN_SECONDS
            self._tell_places()
            with suppress(TimeoutError):
                async with asyncio.timeout(1 / TELLINGS_A_SECOND):
                    await self._changed.wait()

    async def _admit(self) -> bool:
        """Returns whether only a change among the tickets could admit more."""
        for claim in self._tickets:
            claim.granted = min(claim.granted, claim.wanted)
        if all(claim.granted == claim.wanted for claim in self._tickets):
            return True
        before = line.holdings(self._tickets)
        try:
            await self._call_the_roll()
            in_use = await self._facts.gpus_in_use()
        except Exception as error:  # whatever it was, no turn is granted blind, and the jobs say why
            logger.warning("The GPUs in use could not be counted: %r", error)
            for claim, ticket in self._tickets.items():
                if claim.in_line:
                    ticket.fail(error)
            return False
        granted = {claim: claim.granted for claim in self._tickets}
        # A job that left during the listing may have made a pod that is not in it.
        line.grant(self._tickets, in_use | before, self._cap)
        for claim, ticket in self._tickets.items():
            if claim.granted != granted[claim]:
                ticket.tell(None)
        strays = in_use - line.holdings(self._tickets)
        for (namespace, uid), gpus in (strays - self._strays).items():
            logger.info("Pods in %s of the job with uid %s still hold %s GPUs of the cap", namespace, uid, gpus)
        self._strays = strays
        return not strays

    async def _call_the_roll(self) -> None:
        """After a restart jobs come in any order, so none is admitted until all are here."""
        if self._present is None:
            return
        expected = await self._facts.unsettled_jobs()
        give_up = time.monotonic() + ROLL_CALL_SECONDS
        while expected - self._present and time.monotonic() < give_up:
            await asyncio.sleep(0.1)
        self._present = None

    def _tell_places(self) -> None:
        if self._changed.is_set():  # a newcomer may yet get a turn
            return
        outdated: list[tuple[float, int, Ticket]] = []
        for claim, position in line.places(self._tickets, self._cap).items():
            ticket = self._tickets[claim]
            if (told := ticket.place and ticket.place.position) == position:
                continue
            if not told or position <= FRONT:
                ticket.tell(position)
            else:
                outdated.append((abs(told - position) / position, position, ticket))
        if outdated and time.monotonic() - self._last_telling >= 1 / TELLINGS_A_SECOND:
            self._last_telling = time.monotonic()
            _, position, ticket = max(outdated, key=lambda entry: entry[0])
            ticket.tell(position)
