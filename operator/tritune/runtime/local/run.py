"""One job on this machine, resumed from its checkpoint."""

from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory

from filelock import FileLock, Timeout

from tritune.api.job import ProfileJob, digest
from tritune.api.status import Phase, Status
from tritune.api.trial import ProfileTrial
from tritune.runtime.local.folders import Folders
from tritune.runtime.local.runtime import LocalRuntime
from tritune.runtime.local.store import CheckpointError, FileStore, Listener
from tritune.runtime.local.toolchain import Toolchain
from tritune.tuning.run import run_job
from tritune.tuning.status import is_finished, run_for


async def run_locally(
    job: ProfileJob,
    folders: Folders,
    toolchain: Toolchain,
    *,
    checkpoint: Path,
    say: Listener,
    measured: Callable[[ProfileTrial], None],
) -> Status:
    """Raises CheckpointError, OSError, and Failure if the job's files cannot be read."""
    checkpoint.mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(checkpoint / "lock").acquire(blocking=False)
    except Timeout as error:
        raise CheckpointError(f"Another `tritune run` is using {checkpoint}. Wait for it, or end it.") from error
    with lock, TemporaryDirectory(prefix="tritune-") as scratch:
        runtime = LocalRuntime(job.spec, folders, toolchain, Path(scratch))
        # On a cluster the user changes the revision when the files change. Here they can be hashed.
        revision = digest([job.spec.revision, folders.content_hash(job.spec), runtime.facts.to_json()])
        store = FileStore(checkpoint, job, say, measured)
        last = store.last_job()
        spec = job.spec.model_copy(update={"revision": revision})
        job = job.model_copy(update={"spec": spec, "status": last.status if last else Status()})
        run = run_for(job, None)
        # A failed run is tried again, since its cause may have been mended outside the job.
        if is_finished(job, run) and job.status.phase is not Phase.FAILED:
            say(f"Nothing has changed since this result. To measure again, delete {checkpoint}.", False)
            return job.status
        metadata = job.metadata.model_copy(update={"generation": run.number})
        return await run_job(job.model_copy(update={"metadata": metadata}), runtime, store, run=run)
