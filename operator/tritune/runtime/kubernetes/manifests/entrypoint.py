"""How Triton is started in an image, whose ENTRYPOINT the operator cannot see. The first server finds out."""

import re
from enum import Enum, auto

from tritune.runtime.kubernetes.api.client import Json
from tritune.runtime.kubernetes.manifests import pod
from tritune.triton.server_flags import unknown_flag
from tritune.tuning.runtime import Ending

# Triton logs it in its table of options, which shows that our flags have reached it.
MARK = "--id=tritune"
# NVIDIA's script sets up what CUDA needs under an older driver.
WITHOUT_ENTRYPOINT = (
    "sh",
    "-c",
    'export PATH="$PATH:/opt/tritonserver/bin"; script=/opt/nvidia/nvidia_entrypoint.sh\n'
    'if [ -x "$script" ]; then exec "$script" "$@"; fi; exec "$@"',
    "sh",
)
_ID = re.compile(r"^\| server_id +\| (\S*)", re.MULTILINE)
_OWN_MODELS = re.compile(r"^\| (model_repository_path\[1\]|startup_models_0) ", re.MULTILINE)


class Entry(Enum):
    """In the order in which they are tried."""

    PROGRAM = auto()
    """The image has no entrypoint, or one that runs its arguments, as NVIDIA's does."""
    FLAGS = auto()
    """Its entrypoint is tritonserver, or hands its arguments to it."""
    SKIPPED = auto()
    """Its entrypoint starts a Triton of its own, or none."""


def start_fields(entry: Entry, command: tuple[str, ...] | None, flags: list[str]) -> Json:
    """A container's `command` and `args`."""
    if command:
        return {"command": pod.command(command), "args": flags}
    if entry is Entry.FLAGS:
        return {"args": flags}
    skip = {"command": pod.command(WITHOUT_ENTRYPOINT)} if entry is Entry.SKIPPED else {}
    return skip | {"args": ["tritonserver", *flags]}


def strays(log: str) -> str | None:
    """How the Triton of this log is not the one that was asked for."""
    if (found := _ID.search(log)) and f"--id={found[1]}" != MARK:
        return "starts Triton without the flags that it is given"
    return "gives Triton a repository or models of its own" if _OWN_MODELS.search(log) else None


def is_from_triton(log: str) -> bool:
    return bool(_ID.search(log) or unknown_flag(log))


def after_ending(entry: Entry, ending: Ending, log: str) -> Entry | None:
    """What to try after a server that ended before it listened. None if the entrypoint is not to blame."""
    if entry is Entry.PROGRAM and "Unexpected argument: tritonserver" in log:
        return Entry.FLAGS
    was_killed = ending.out_of_memory or (ending.exit_code or 0) > 128
    if entry is Entry.SKIPPED or was_killed or (is_from_triton(log) and not strays(log)):
        return None
    return Entry.SKIPPED
