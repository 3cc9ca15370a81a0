"""A job with its trials, from wherever it is."""

import asyncio
from collections.abc import AsyncGenerator
from contextlib import aclosing

from tritune.api.comparison import ProfileComparison
from tritune.cli import checkpoints, comparisons
from tritune.cli.address import Address, IsAComparison, OnCluster, OnDisk
from tritune.cli.comparison_file import comparison_in
from tritune.cli.job_file import job_in
from tritune.cli.yaml_file import read_documents
from tritune.report.record import Record
from tritune.runtime.local.store import read_record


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


def _on_disk(address: OnDisk) -> AsyncGenerator[Record]:
    if comparison_in(address.file, documents := read_documents(address.file)):
        raise IsAComparison
    file = job_in(address.file, documents)
    folder = file.checkpoint(address.checkpoint)
    return checkpoints.follow(address.file, file.job, folder, read_record, lambda record: record.job.spec)
