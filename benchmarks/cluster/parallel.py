"""How much sooner a job of two models ends with two GPUs than with one. The models sleep, so cores are no limit."""

import sys
import time

from benchmarks.cluster import sleeper
from benchmarks.cluster.access import advertise_gpus, items, kubectl, scratch_namespace
from benchmarks.cluster.holdings import watching_servers

MIN_SPEEDUP = 1.7
MODELS = ("first", "second")
SPACE = sleeper.listed(maxBatchSize=[1, 4], instanceCount=[1], concurrency=[2, 8])


def run_with(gpus: int, namespace: str) -> tuple[float, int]:
    """The seconds from creating the job to its end, and its measurements."""
    advertise_gpus(gpus)
    manifest = sleeper.job("job", SPACE, names=MODELS, server={}, search={"strategy": "Brute"})
    with watching_servers() as servers:
        began = time.monotonic()
        sleeper.run_to_the_end(namespace, manifest)
        seconds = time.monotonic() - began
    status = items(namespace, "profilejobs")[0]["status"]
    if status["phase"] != "Succeeded":
        sys.exit(f"the job ended as {status['phase']}: {status['message']}")
    kubectl(namespace, "delete", "profilejob/job")
    measurements = status["spent"]["measurements"]
    print(f"{gpus} advertised: {seconds:.0f} s for {measurements} measurements on {len(servers.jobs())} servers")
    return seconds, measurements


def main() -> int:
    with scratch_namespace("parallel") as namespace:
        sleeper.Sleeper(per_call=0.05, per_item=0.002).store(namespace)
        try:
            # Two first, so that cold caches count against the speedup.
            (with_two, measured), (with_one, measured_alone) = run_with(2, namespace), run_with(1, namespace)
        finally:
            advertise_gpus(None)
    if measured != measured_alone:
        sys.exit("the two jobs did different work, so their times cannot be compared")
    speedup = with_one / with_two
    print(f"{speedup:.2f}x sooner with two; target ({MIN_SPEEDUP}x): {'met' if speedup >= MIN_SPEEDUP else 'MISSED'}")
    return 0 if speedup >= MIN_SPEEDUP else 1


if __name__ == "__main__":
    sys.exit(main())
