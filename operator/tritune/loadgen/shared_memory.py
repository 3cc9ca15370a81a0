"""Which jobs can send their tensors through system shared memory."""

from tritune.api.reasons import Failure, Reason
from tritune.api.spec import Spec


def users_of(spec: Spec) -> list[str]:
    """The models whose load does."""
    return [model.name for model in spec.models if spec.load_settings(model).uses_shared_memory]


def is_for_all(spec: Spec) -> bool:
    return len(users_of(spec)) == len(spec.models)


def check(spec: Spec) -> None:
    if spec.colocate and len(users := users_of(spec)) > 1:
        raise Failure(
            Reason.INVALID_SPEC,
            f"{users[0]!r} and {users[1]!r} are colocated, and only one of them can have load.sharedMemory: each "
            "perf_analyzer unregisters all of the server's regions. Keep it for one, or remove spec.colocate.",
        )


def refuse_for_a_running_server(spec: Spec) -> None:
    if users_of(spec):
        raise Failure(
            Reason.INVALID_SPEC,
            "load.sharedMemory needs a server of the job's own, since perf_analyzer unregisters the regions of every "
            "other client. Remove it, or let tritune start Triton.",
        )
