"""Following the checkpoint of a local run."""

import asyncio
import shlex
from collections.abc import AsyncGenerator, Callable
from pathlib import Path
from typing import TypeVar

from tritune.api.comparison import ProfileComparison
from tritune.api.job import ProfileJob
from tritune.api.part import Part
from tritune.cli.exits import Exit, Stop
from tritune.cli.output import say
from tritune.runtime.local.store import CheckpointError, is_in_use

_POLL_SECONDS = 1

Stored = TypeVar("Stored")


async def follow(
    file: Path,
    given: ProfileJob | ProfileComparison,
    folder: Path,
    read: Callable[[Path], Stored | None],
    spec_of: Callable[[Stored], Part],
) -> AsyncGenerator[Stored]:
    """What the folder holds now, and again at each change. `given` is what the file holds."""
    command, last = f"`tritune run {shlex.quote(str(file))}`", None
    while True:
        # Asked first, so that a run which ends just now is not taken for one that was cut off.
        running = last is None or is_in_use(folder)
        try:
            stored = read(folder)
        except CheckpointError as error:
            raise Stop(str(error)) from error
        if stored is None:
            other = f"For the job on a cluster, give its name: {given.metadata.name}."
            message = f"{file} has no run in {folder}. Start one with {command}, or set --checkpoint-dir."
            raise Stop(f"{message} {other}", Exit.NO_RESULT)
        if last is None and spec_of(stored).to_json() != given.spec.to_json():
            say(f"{file} has changed since this run. {command} brings the result up to date.", warning=True)
        if stored != last:
            yield (last := stored)
        if not running:
            raise Stop(f"The run was cut off before its end. Resume it with {command}.", Exit.NO_RESULT)
        await asyncio.sleep(_POLL_SECONDS)
