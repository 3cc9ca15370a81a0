"""Running a job to its end on a simulated runtime."""

from contextlib import suppress
from typing import Any

from benchmarks.simulated.clock import in_virtual_time
from benchmarks.simulated.faults import StoreUnavailable
from benchmarks.simulated.server import SimulatedRuntime
from benchmarks.simulated.store import MemoryStore
from tritune.api.job import ProfileJob
from tritune.api.status import Status
from tritune.tuning.records.status import run_for
from tritune.tuning.run import run_job


def config(name: str, max_batch_size: int = 1, instances: int = 1, extra: str = "") -> str:
    return (
        f'name: "{name}"\nbackend: "python"\nmax_batch_size: {max_batch_size}\n'
        'input [{ name: "x" data_type: TYPE_FP32 dims: [4] }]\noutput [{ name: "y" data_type: TYPE_FP32 dims: [4] }]\n'
        f"instance_group [{{ count: {instances} kind: KIND_CPU }}]\n{extra}\n"
    )


async def finish(runtime: SimulatedRuntime, store: MemoryStore, **spec: Any) -> Status:
    """Starts the run again whenever the store fails, as the operator does."""
    while True:
        body = {"metadata": {"name": "job"}, "spec": {"repository": {"path": "models"}, **spec}, "status": store.status}
        job = ProfileJob.model_validate({"apiVersion": "tritune.dev/v1alpha1", "kind": "ProfileJob", **body})
        run = run_for(job, None)
        job = job.model_copy(update={"metadata": job.metadata.model_copy(update={"generation": run.number})})
        with suppress(StoreUnavailable):
            return await run_job(job, runtime, store, run=run)


def tune(runtime: SimulatedRuntime, store: MemoryStore | None = None, **spec: Any) -> Status:
    return in_virtual_time(finish(runtime, store or MemoryStore(runtime.faults), **spec))
