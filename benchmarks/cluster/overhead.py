"""What the cluster adds to perf_analyzer's own time, and what a busy server costs the operator and the API server."""

import statistics
import sys
import time

from benchmarks.cluster import sleeper
from benchmarks.cluster.access import api_writes, items, operator_metric, operator_peak_mb, scratch_namespace
from tritune.api.trial import ProfileTrial

MAX_ADDED_SECONDS = 0.3
MAX_RESIDENT_MB = 200
CPU = "process_cpu_seconds_total"
SPACE = sleeper.listed(maxBatchSize=[2, 4, 8], instanceCount=[1], concurrency=[4, 8, 16])


def run_job(namespace: str) -> tuple[float, list[ProfileTrial]]:
    """The seconds from creating the job to its end, and its trials."""
    began = time.monotonic()
    sleeper.run_to_the_end(namespace, sleeper.job("job", SPACE, search={"strategy": "Brute"}))
    seconds = time.monotonic() - began
    status = items(namespace, "profilejobs")[0]["status"]
    if status["phase"] != "Succeeded":
        sys.exit(f"the job ended as {status['phase']}: {status['message']}")
    return seconds, [ProfileTrial.model_validate(trial) for trial in items(namespace, "profiletrials")]


def main() -> int:
    with scratch_namespace("overhead") as namespace:
        sleeper.Sleeper(per_call=0.02, per_item=0.001).store(namespace)
        cpu, writes = operator_metric(CPU), api_writes()
        seconds, trials = run_job(namespace)
        cpu, writes = operator_metric(CPU) - cpu, api_writes() - writes
    times = [
        (entry.wall_seconds, entry.generator_seconds)
        for trial in trials
        for entry in trial.status.measurements
        if entry.wall_seconds is not None and entry.generator_seconds is not None
    ]
    added, own, peak = [wall - own for wall, own in times], sum(own for _, own in times), operator_peak_mb()
    print(f"{len(times)} measurements of {len(trials)} configs in {seconds:.0f} s")
    print(f"perf_analyzer's own time: {own / len(times):.2f} s a measurement")
    print(f"added to a measurement:   mean {statistics.mean(added):.2f} s, worst {max(added):.2f} s")
    print(f"with server starts, model loads and warm-ups spread over them: {(seconds - own) / len(times):.2f} s")
    print(f"operator's peak memory:   {peak:.0f} MB resident")
    print(f"while the job ran:        {cpu / seconds:.1%} of a core, and {writes / seconds:.1f} API writes a second")
    met = statistics.mean(added) <= MAX_ADDED_SECONDS and peak < MAX_RESIDENT_MB
    print(f"targets (mean {MAX_ADDED_SECONDS} s added, {MAX_RESIDENT_MB} MB): {'met' if met else 'MISSED'}")
    return 0 if met else 1


if __name__ == "__main__":
    sys.exit(main())
