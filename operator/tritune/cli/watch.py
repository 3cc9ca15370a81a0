"""`tritune watch`."""

import asyncio
from contextlib import aclosing

from tritune.api.results import Note
from tritune.cli import comparisons, records
from tritune.cli.address import Address, IsAComparison
from tritune.cli.display import Display, conclude
from tritune.cli.exits import Exit
from tritune.report.record import Record

_UNSEEN = "The operator has not picked up this spec yet."


def watch(address: Address, form: str) -> Exit:
    try:
        return conclude(asyncio.run(_until_finished(address)), form)
    except IsAComparison:
        return comparisons.conclude(asyncio.run(comparisons.until_finished(address)), form)


async def _until_finished(address: Address) -> Record:
    stage, warned = "", set[Note]()
    with Display() as display:
        async with aclosing(records.follow(address)) as changes:
            while True:
                record = await anext(changes)
                status = record.job.status
                # Just after an edit, the status still tells how the last run ended.
                current = status.observed_generation >= record.job.metadata.generation
                display.show(record)
                for note in (note for note in status.warnings or () if current and note not in warned):
                    warned.add(note)
                    display.say(f"{note.reason}: {note.message}", warning=True)
                if current and status.phase and status.phase.finished:
                    return record
                if stage != (stage := f"{status.reason}: {status.message}" if current else _UNSEEN):
                    display.say(stage)
