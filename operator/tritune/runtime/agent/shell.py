"""Running perf_analyzer in a container that has nothing else but a shell.

It shares a folder and the process namespace with the agent. So its processes are watched and killed like children.
"""

import asyncio
import os
import shlex
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import psutil

from tritune.runtime.processes import family_of

_PIPE, _PID, _EXIT = "scripts", "pid", "exit"
_LOOK_SECONDS = 0.01
LOOP = f"""\
trap 'exit 143' TERM
until [ -p {_PIPE} ]; do sleep 0.1; done
{{ echo $$ >{_PID}; while read -r script; do . "$script" </dev/null & done; }} <{_PIPE}
"""
"""That container's script, run in the shared folder. It ends with the agent, whose pipe then closes."""


@dataclass(frozen=True)
class Started:
    pid: int
    folder: Path

    @property
    def returncode(self) -> int | None:
        return _number_in(self.folder / _EXIT)


@dataclass(frozen=True)
class Shell:
    pipe: int
    process: psutil.Process

    @classmethod
    async def meet(cls, folder: Path) -> Self:
        """Waits for as long as the other container takes to start."""
        os.mkfifo(folder / _PIPE)
        pipe = os.open(folder / _PIPE, os.O_RDWR)
        return cls(pipe, psutil.Process(await _written(folder / _PID)))

    @property
    def root(self) -> Path:
        return Path(f"/proc/{self.process.pid}/root")

    def has_ended(self) -> bool:
        return not _is_alive(self.process)

    @asynccontextmanager
    async def running(self, argv: Sequence[str], *, log: Path) -> AsyncIterator[Started]:
        """As `processes.running`."""
        folder, script = log.parent, log.with_name("script")
        script.write_text(
            f"cd {shlex.quote(str(folder))} || exit\n{shlex.join(argv)} >{log.name} 2>&1 &\n"
            f"echo $! >{_PID}\nwait $!\necho $? >{_EXIT}\n",
            encoding="utf-8",
        )
        os.write(self.pipe, f"{script}\n".encode())
        try:
            yield Started(await _written(folder / _PID), folder)
        finally:
            await self._end(folder)

    async def _end(self, folder: Path) -> None:
        family: set[psutil.Process] = set()
        while not self.has_ended() and (_number_in(folder / _EXIT) is None or any(map(_is_alive, family))):
            with suppress(psutil.Error):
                if pid := _number_in(folder / _PID):
                    family.update(family_of(pid))
            for process in family:
                with suppress(psutil.Error):
                    process.kill()
            await asyncio.sleep(_LOOK_SECONDS)


def _is_alive(process: psutil.Process) -> bool:
    with suppress(psutil.Error):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def _number_in(file: Path) -> int | None:
    with suppress(FileNotFoundError, ValueError):
        return int(file.read_bytes())
    return None


async def _written(file: Path) -> int:
    while (number := _number_in(file)) is None:
        await asyncio.sleep(_LOOK_SECONDS)
    return number
