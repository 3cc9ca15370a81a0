"""The one writer of a running job's status."""

import asyncio
import math
from collections.abc import AsyncIterator, Iterable, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass, field

from tritune.api.job import ProfileJob
from tritune.api.reasons import Reason, shorten
from tritune.api.results import Note
from tritune.api.status import Phase, Result, Run, SearchStatus, Spent, Status
from tritune.tuning.records.status import now, summary_of, with_state
from tritune.tuning.runtime import Place, Store

MAX_WARNINGS = 20
SLOW_SECONDS = 10
"""Above an ordinary measurement with its pod, which thus costs no write."""
_REMINDER_SECONDS = 30
# Their figure differs from one measurement to the next.
_SAID_ONCE = (Reason.BUSY_NODE, Reason.THROTTLED)


@dataclass
class SearchProgress:
    """One search's part of the status. It is changed only on the event loop."""

    _job: "Progress"
    status: SearchStatus
    stage: Note | None = None
    waiting: Note | None = None
    delay: str | None = None
    """What takes long just now. It stands in for the stage's message."""
    done: bool = False
    warnings: list[Note] = field(default_factory=list)

    @property
    def label(self) -> str:
        return self.status.model

    def record(self, **changes: object) -> None:
        """Changes fields of the search's status. They are written with the next save."""
        self.status = self.status.model_copy(update=changes)

    async def enter(self, stage: Reason, message: str) -> None:
        if self.stage is None or self.stage.reason != stage:
            self.stage = Note(reason=stage, message=message)
            await self._job.announce(stage, message)
        await self._job.save()

    async def wait(self, note: Note | None) -> None:
        before, self.waiting = self.waiting, note
        if isinstance(note, Place):
            news = self._job.is_joining_the_line()
        else:
            news = before is None or note is None or before.reason != note.reason
        if note and news and note.reason != Reason.POD_STARTING:
            await self._job.announce(Reason(note.reason), note.message, warning=note.reason != Reason.QUEUED)
        await self._job.save()

    @asynccontextmanager
    async def slow(
        self, what: str, why: str, *, seconds: float = 0, at_once: bool = False, late: str = ""
    ) -> AsyncIterator[None]:
        """Says what the block does, once that is known to be slow.

        `why` explains the `seconds` that it is expected to take, if any, and `late` what it waits for past them.
        """
        clock = asyncio.get_running_loop().time
        began, over, outer = clock(), asyncio.get_running_loop().create_future(), self.delay

        async def say(how_long: str, cause: str) -> None:
            self.delay = shorten(f"{what}{how_long}: {cause}.")
            await self._job.save()

        async def remind() -> None:
            pause = seconds + SLOW_SECONDS
            while not (await asyncio.wait([over], timeout=pause))[0]:
                taken = clock() - began
                await say(
                    f", for {taken:.0f} s so far" + f" where {math.ceil(seconds)} s were expected" * (seconds > 0),
                    late or why,
                )
                pause = max(_REMINDER_SECONDS, taken / 2)

        reminders = asyncio.create_task(remind())
        try:
            if at_once or seconds > SLOW_SECONDS:
                await say(f", for about {math.ceil(seconds)} s", why)
            yield
            # Not cancelled, which would leave it unknown whether a write was made.
            over.set_result(None)
            await reminders
        finally:
            reminders.cancel()
            was_said, self.delay = self.delay != outer, outer
        if was_said and clock() - began > SLOW_SECONDS:  # else the next save will do
            await self._job.save()

    async def warn(self, notes: Iterable[Note]) -> None:
        for note in notes:
            if note.reason in _SAID_ONCE and any(said.reason == note.reason for said in self.warnings):
                continue
            if note not in self.warnings and len(self.warnings) < MAX_WARNINGS:
                self.warnings.append(note)
                await self._job.announce(Reason(note.reason), note.message, warning=True)


class Progress:
    """Merges the searches of one run, which may go on at the same time, into the job's status."""

    def __init__(self, job: ProfileJob, run: Run, store: Store, labels: Iterable[str]) -> None:
        resumed = job.status.run is not None and job.status.run.number == run.number
        earlier = {search.model: search for search in job.status.searches or ()} if resumed else {}
        self.searches = {
            label: SearchProgress(self, earlier.get(label) or SearchStatus(model=label)) for label in labels
        }
        if resumed and (position := job.status.queue_position):
            # It still waits, so a restart of the operator need not write to every job in line.
            for search in self.searches.values():
                search.waiting = Place(reason=Reason.QUEUED, message=job.status.message or "", position=position)
        self._store, self.announce = store, store.announce
        self._generation = job.metadata.generation
        self._run = run.model_copy(update={"completion_time": None, "trials_dropped": None})
        self._saved = job.status
        self._lock = asyncio.Lock()

    def is_joining_the_line(self) -> bool:
        return self._saved.queue_position is None and self._place() is not None

    async def save(self) -> None:
        live = [search for search in self.searches.values() if not search.done]
        working = [
            Note(reason=search.stage.reason, message=search.delay or search.stage.message)
            for search in sorted(live, key=lambda search: search.delay is None)
            if search.stage and not search.waiting
        ]
        waiting = [search.waiting for search in live if search.waiting and not isinstance(search.waiting, Place)]
        if working:
            await self._write(Phase.RUNNING, working[0])
        elif place := self._place():
            await self._write(Phase.PENDING, place)
        elif waiting or self._saved.phase is not Phase.RUNNING or self._saved.run != self._run:
            await self._write(Phase.PENDING, (*waiting, Note(reason=Reason.STARTING, message="Starting Triton."))[0])

    async def finish(self, phase: Phase, note: Note, results: tuple[Result | None, Result] | None) -> Status:
        """Ends the run. `results` are the baseline and the best, if they replace those in the status."""
        self._run = self._run.model_copy(update={"completion_time": now()})
        new = {"baseline": results[0], "best": results[1], "summary": summary_of(results[1])} if results else {}
        await self._write(phase, note, **new)
        await self.announce(Reason(note.reason), shorten(note.message), warning=phase is not Phase.SUCCEEDED)
        return self._saved

    def _place(self) -> Place | None:
        """The job is in line only while none of its searches has a turn."""
        notes = [search.waiting for search in self.searches.values() if not search.done]
        places = [note for note in notes if isinstance(note, Place) and note.position]
        return places[0] if places and len(places) == len(notes) else None

    async def _write(self, phase: Phase, note: Note, **results: object) -> None:
        async with self._lock:
            searches = tuple(search.status for search in self.searches.values())
            spent = total_spent([search.spent for search in searches])
            warnings = dict.fromkeys(note for search in self.searches.values() for note in search.warnings)
            summary = {
                "run": self._run,
                "searches": searches,
                "spent": spent,
                "progress": f"{spent.measurements} measured",
                "queue_position": note.position if isinstance(note, Place) else None,
                "warnings": tuple(warnings)[:MAX_WARNINGS] or None,
            }
            status = with_state(
                self._saved.model_copy(update=summary | results),
                generation=self._generation,
                phase=phase,
                reason=note.reason,
                message=note.message,
            )
            if status != self._saved:
                await self._store.save_status(status)
                self._saved = status


def total_spent(parts: Sequence[Spent]) -> Spent:
    return Spent(
        measurements=sum(part.measurements for part in parts),
        seconds=round(sum(part.seconds for part in parts), 1),
        gpu_seconds=round(sum(part.gpu_seconds for part in parts), 1),
    )
