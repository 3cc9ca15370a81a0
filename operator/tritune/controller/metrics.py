"""The operator's own Prometheus metrics."""

import time
from collections.abc import Callable, Sequence
from functools import partial

from prometheus_client import Counter, Gauge, Histogram

from tritune.api.status import Phase, Status
from tritune.api.trial import ProfileTrial
from tritune.runtime.kubernetes.api.children import Owner
from tritune.runtime.kubernetes.api.client import KubeClient
from tritune.runtime.kubernetes.store import KubernetesStore

JOBS = Gauge("tritune_jobs", "ProfileJobs, by phase.", ["phase"])
MEASUREMENTS = Counter("tritune_measurements", "Measurements, failed ones too.", ["namespace"])
FAILURES = Counter("tritune_failures", "Failed jobs and candidates, by reason.", ["namespace", "of", "reason"])
GPU_SECONDS = Counter("tritune_gpu_seconds", "GPU time spent on tuning.", ["namespace"])
QUEUE_WAIT = Histogram(
    "tritune_queue_wait_seconds",
    "How long a job was Pending before it ran.",
    buckets=(5, 15, 60, 300, 900, 3600, 4 * 3600, 24 * 3600),
)
QUEUE_LENGTH = Gauge("tritune_queue_length", "ProfileJobs in line for GPUs.")
GPUS_HELD = Gauge("tritune_gpus_held", "GPUs that jobs have been granted.")


def count_jobs_with(count: Callable[[Phase], int]) -> None:
    for phase in Phase:
        JOBS.labels(phase).set_function(partial(count, phase))


class MeteredStore(KubernetesStore):
    """Counts what each write adds to the job's records."""

    def __init__(self, client: KubeClient, owner: Owner, status: Status) -> None:
        super().__init__(client, owner)
        self._last = status
        self._pending_since: float | None = None
        self._counts: dict[str, int] = {}

    async def trials(self) -> Sequence[ProfileTrial]:
        trials = await super().trials()
        self._counts = {trial.metadata.name: len(trial.status.measurements) for trial in trials} | self._counts
        return trials

    async def save_trial(self, trial: ProfileTrial) -> None:
        await super().save_trial(trial)
        name, measurements = trial.metadata.name, trial.status.measurements
        for entry in measurements[self._counts.get(name, 0) :]:
            MEASUREMENTS.labels(self._owner.namespace).inc()
            if entry.failure:
                FAILURES.labels(self._owner.namespace, "candidate", entry.failure.reason).inc()
        self._counts[name] = len(measurements)

    async def save_status(self, status: Status) -> None:
        await super().save_status(status)
        last, self._last = self._last, status
        same_run = (last.run and last.run.number) == (status.run and status.run.number)
        before = last.spent.gpu_seconds if same_run and last.spent else 0
        GPU_SECONDS.labels(self._owner.namespace).inc(max(0, status.spent.gpu_seconds - before) if status.spent else 0)
        if status.phase is Phase.FAILED and not (same_run and last.phase is Phase.FAILED):
            FAILURES.labels(self._owner.namespace, "job", status.reason).inc()
        if status.phase is Phase.PENDING:
            self._pending_since = self._pending_since or time.monotonic()
        elif status.phase is Phase.RUNNING and self._pending_since:
            QUEUE_WAIT.observe(time.monotonic() - self._pending_since)
            self._pending_since = None
