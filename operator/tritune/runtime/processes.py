"""Child processes that cannot outlive the run."""

import asyncio
import ctypes
import errno
import os
import shutil
import signal
import sys
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from tritune.runtime import sweeper

_PR_SET_PDEATHSIG = 1
_LIBC = ctypes.CDLL(None)
LOG_TAIL_BYTES = 256_000
LOOPBACK = "127.0.0.1"
SHARED_MEMORY = Path("/dev/shm")


@dataclass(frozen=True)
class Program:
    """The start of an argv, and the variables to set over os.environ when running it."""

    command: tuple[str, ...]
    env: Mapping[str, str]


@asynccontextmanager
async def running(
    program: Program, args: Sequence[str], *, log: Path, env: Mapping[str, str], inherited: Sequence[int] = ()
) -> AsyncIterator[asyncio.subprocess.Process]:
    """Runs in the log's folder. On leaving, the process and all that it started are killed."""
    with log.open("wb") as output:
        process = await asyncio.create_subprocess_exec(
            *program.command,
            *args,
            cwd=log.parent,
            env={**os.environ, **program.env, **env},
            stdin=asyncio.subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            pass_fds=inherited,
            start_new_session=True,
            preexec_fn=_die_with_parent,
        )
    with sweeper.guarding_group(process.pid):
        try:
            yield process
        finally:
            # Nothing here has state to save, and a polite exit takes Triton a second for each instance.
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            await process.wait()


def family_of(pid: int) -> list[psutil.Process]:
    """A process and its descendants. Raises psutil.Error."""
    root = psutil.Process(pid)
    return [root, *root.children(recursive=True)]


def tree_memory(pid: int) -> float | None:
    """Bytes held by a process and its descendants, with the pages that they share counted once."""
    try:
        return float(sum(process.memory_full_info().pss for process in family_of(pid)))
    except psutil.Error:
        return None


def tail(log: Path) -> str:
    """Raises OSError on a full disk, where a log is cut short and a failure would be blamed on the candidate."""
    if shutil.disk_usage(log).free < LOG_TAIL_BYTES:
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), str(log.parent))
    with log.open("rb") as file:
        file.seek(max(0, log.stat().st_size - LOG_TAIL_BYTES))
        return file.read().decode(errors="replace")


def _die_with_parent() -> None:
    signal.signal(signal.SIGPIPE, signal.SIG_IGN)  # the sweeper may be gone
    sweeper.guard_this_group()
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    # This frees a GPU even if the sweeper is killed too. It does not reach what the process starts.
    if sys.platform == "linux":
        _LIBC.prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
