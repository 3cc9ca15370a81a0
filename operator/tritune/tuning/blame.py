"""Whose fault a failure is, and what follows from it. All other code only reports what happened."""

from dataclasses import dataclass
from enum import Enum, auto

from tritune.api.reasons import Failure, Reason
from tritune.api.results import Note


class Step(Enum):
    """What a server was doing."""

    LOADING = auto()
    WARMING = auto()
    MEASURING = auto()


class StepFailure(Failure):
    """A server failed at a step, which the config on it may have caused. Any other Failure is not the config's."""

    def __init__(self, reason: Reason, message: str, step: Step, warnings: tuple[Note, ...] = ()) -> None:
        super().__init__(reason, message)
        self.step, self.warnings = step, warnings


class Interrupted(Failure):
    """A pod was evicted, preempted or deleted."""

    def __init__(self, message: str) -> None:
        super().__init__(Reason.INTERRUPTED, message)


class Evicted(Interrupted):
    """The kubelet evicted the server's pod for what it used."""


class Blame(Enum):
    CLUSTER = auto()
    """Wait, and start again from preflight. Nothing is recorded."""
    SERVER = auto()
    """An earlier config may have left it short of memory. Try again on a new one."""
    LOAD = auto()
    """The config is not tried under this load again, nor under a higher one."""
    CONFIG = auto()
    """The config is not tried again, and the search avoids larger ones."""
    INPUTS = auto()
    """The run ends, with advice on the job's inputs."""
    JOB = auto()
    """The run ends."""


@dataclass(frozen=True)
class Circumstances:
    in_preflight: bool = False
    is_baseline: bool = False
    server_was_reused: bool = False


_OUT_OF_MEMORY = (Reason.GPU_OUT_OF_MEMORY, Reason.HOST_OUT_OF_MEMORY)


def blame(failure: Failure, circumstances: Circumstances) -> Blame:
    if isinstance(failure, Interrupted):
        return Blame.CLUSTER
    if not isinstance(failure, StepFailure):
        return Blame.JOB
    if circumstances.in_preflight:
        # The user's own config failed its first requests, so what was sent is the likely cause.
        return Blame.INPUTS if failure.reason is Reason.INFERENCE_FAILED else Blame.JOB
    if failure.reason is Reason.RATE_NOT_ACHIEVED:
        return Blame.LOAD
    if circumstances.server_was_reused and failure.reason is not Reason.TOO_MANY_ATTEMPTS:
        return Blame.SERVER
    # A config that runs out of memory under load is not fit to publish. The baseline is still the yardstick.
    if failure.step is not Step.MEASURING or (failure.reason in _OUT_OF_MEMORY and not circumstances.is_baseline):
        return Blame.CONFIG
    return Blame.LOAD
