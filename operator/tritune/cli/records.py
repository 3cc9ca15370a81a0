"""A job with its trials, from wherever it is."""

import asyncio
import shlex
from collections.abc import AsyncGenerator
from contextlib import aclosing

from tritune.api.comparison import ProfileComparison
from tritune.cli import comparisons
from tritune.cli.address import Address, IsAComparison, OnCluster, OnDisk
from tritune.cli.comparison_file import comparison_in
from tritune.cli.exits import Exit, Stop
from tritune.cli.job_file import job_in
from tritune.cli.output import say
from tritune.cli.yaml_file import read_documents
from tritune.report.record import Record
from tritune.runtime.local.store import CheckpointError, is_in_use, read_record

_POLL_SECONDS = 1


def read(address: Address) -> Record:
    """Of a comparison, its winner's."""
    found = read_either(address)
    return found if isinstance(found, Record) else read(comparisons.winner_of(found, address))


def read_either(address: Address) -> Record | ProfileComparison:
    async def first() -> Record:
        async with aclosing(follow(address)) as changes:
            return await anext(changes)

    try:
        return asyncio.run(first())
    except IsAComparison:
        return comparisons.read(address)


def follow(address: Address) -> AsyncGenerator[Record]:
    """The job now, and again at each change. Raises IsAComparison."""
    if isinstance(address, OnCluster):
        # The Kubernetes client takes a second to import.
        from tritune.cli import cluster

        return cluster.records(address)
    return _on_disk(address)


async def _on_disk(address: OnDisk) -> AsyncGenerator[Record]:
    if comparison_in(address.file, documents := read_documents(address.file)):
        raise IsAComparison
    file = job_in(address.file, documents)
    folder, last = file.checkpoint(address.checkpoint), None
    command = f"`tritune run {shlex.quote(str(address.file))}`"
    while True:
        # Asked first, so that a run which ends just now is not taken for one that was cut off.
        running = last is None or is_in_use(folder)
        try:
            record = read_record(folder)
        except CheckpointError as error:
            raise Stop(str(error)) from error
        if record is None:
            other = f"For the job on a cluster, give its name: {file.job.metadata.name}."
            message = f"{address.file} has no run in {folder}. Start one with {command}, or set --checkpoint-dir."
            raise Stop(f"{message} {other}", Exit.NO_RESULT)
        if last is None and record.job.spec.to_json() != file.job.spec.to_json():
            say(f"{address.file} has changed since this run. {command} brings the result up to date.", warning=True)
        if record != last:
            yield (last := record)
        if not running:
            raise Stop(f"The run was cut off before its end. Resume it with {command}.", Exit.NO_RESULT)
        await asyncio.sleep(_POLL_SECONDS)
