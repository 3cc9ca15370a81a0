"""A repository in object storage, downloaded once for all the servers of a run."""

import asyncio
import shutil
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from tritune.api.results import Note
from tritune.api.spec import Spec
from tritune.runtime import processes
from tritune.runtime.processes import Program
from tritune.triton.storage import wanted
from tritune.tuning.records.steps import doing

_LOOK_SECONDS = 4


class Download:
    def __init__(self, spec: Spec, scratch: Path, env: Mapping[str, str]) -> None:
        self._spec, self._scratch, self._env = spec, scratch, env
        self._folder: Path | None = None
        self.warnings: Sequence[Note] = ()

    async def folder(self) -> Path | None:
        """None if Triton is to read the repository where it is."""
        if self._spec.repository.uri and not self._folder and not self.warnings:
            folder, log = self._scratch / "download", self._scratch / "download.log"
            program = Program((sys.executable, "-m", wanted.MODULE), {})
            arguments = wanted.arguments(self._spec, str(folder))
            async with processes.running(program, arguments, log=log, env=self._env) as process:
                with doing("Downloading the repository") as step:
                    while process.returncode is None:
                        with suppress(TimeoutError):
                            await asyncio.wait_for(process.wait(), _LOOK_SECONDS)
                        step.why = f"{await asyncio.to_thread(_bytes_in, folder) / 1e6:.0f} MB have come"
            if process.returncode == 0:
                self._folder = folder
            else:
                shutil.rmtree(folder, ignore_errors=True)
                self.warnings = [wanted.not_downloaded(processes.tail(log))]
        return self._folder


def _bytes_in(folder: Path) -> int:
    total = 0
    for path in folder.rglob("*"):
        with suppress(OSError):  # a file is renamed once it is whole
            total += path.stat().st_size if path.is_file() else 0
    return total
