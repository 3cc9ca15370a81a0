"""The operator among 100, then 1,000, finished jobs, with more waiting and running. It takes other counts too."""

import asyncio
import statistics
import sys
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import Any

from benchmarks.cluster import sleeper
from benchmarks.cluster.access import (
    OPERATOR,
    OPERATOR_NAMESPACE,
    RELEASE,
    Refusal,
    api_writes,
    eventually,
    items,
    kubectl,
    operator_metric,
    operator_peak_mb,
    scratch_namespace,
)
from benchmarks.cluster.population import populate

WAITING, RUNNING, JOBS_IN_A_NAMESPACE = 20, 3, 100
IDLE_SECONDS = 30
TARGETS = {"peak MB": 300, "ready s": 30, "new job s": 2, "idle writes": 0, "freed s": 30}
SPACE = sleeper.listed(maxBatchSize=[2, 4], instanceCount=[1], concurrency=[4, 8])
BRUTE = {"strategy": "Brute"}
NOWHERE = {"nodeSelector": {"pool": "absent"}}


def timed(act: Callable[[], Any], look: Callable[[], Any]) -> float:
    """kubectl's own time, twice, is in the figure."""
    began = time.monotonic()
    act()
    eventually(look, "the operator", pause=0.05)
    return time.monotonic() - began


def scale_operator(replicas: int) -> None:
    kubectl(OPERATOR_NAMESPACE, "scale", f"deployment/{RELEASE}", f"--replicas={replicas}")
    eventually(lambda: len(items(OPERATOR_NAMESPACE, "pods", OPERATOR)) == replicas, "the operator's pod")


def knows_of(count: int) -> bool:
    with suppress(Refusal):
        return operator_metric("tritune_jobs", phase="Succeeded") >= count
    return False


def idle_cost() -> dict[str, float]:
    def look() -> tuple[float, float, str]:
        lease = items(OPERATOR_NAMESPACE, "leases")[0]["metadata"]["resourceVersion"]
        return api_writes(), operator_metric("process_cpu_seconds_total"), lease

    time.sleep(10)
    before = look()
    time.sleep(IDLE_SECONDS)
    after = look()
    return {
        "idle writes": after[0] - before[0] + (after[2] != before[2]),
        "idle CPU %": 100 * (after[1] - before[1]) / IDLE_SECONDS,
    }


def measure(namespace: str, finished: int) -> dict[str, float]:
    def create(name: str, **spec: Any) -> None:
        kubectl(namespace, "create", "--filename=-", given=sleeper.job(name, SPACE, search=BRUTE, **spec))

    def pods(name: str) -> str:
        return kubectl(namespace, "get", "pods", f"--selector=tritune.dev/job={name}", "--output=name")

    def start(name: str) -> float:
        return timed(lambda: create(name, server=NOWHERE), lambda: pods(name))

    def measuring() -> bool:
        return [job["status"].get("reason") for job in items(namespace, "profilejobs")].count("Baseline") == RUNNING

    scale_operator(1)
    eventually(lambda: knows_of(finished), "the listing")
    figures = idle_cost() | {"idle MB": operator_peak_mb()}
    for index in range(WAITING):
        create(f"waiting-{index}", server=NOWHERE)
    for index in range(RUNNING):
        create(f"running-{index}", load={"windowMilliseconds": 120_000})
    eventually(measuring, "the measurements")
    peak = operator_peak_mb()
    restart = ("delete", "pod", f"--selector={OPERATOR}")
    figures["ready s"] = timed(lambda: kubectl(OPERATOR_NAMESPACE, *restart), lambda: knows_of(finished))
    eventually(lambda: len(items(namespace, "pods", "app.kubernetes.io/component=load")) == RUNNING, "the resumption")
    eventually(measuring, "the measurements")
    starts = [start(f"new-{index}") for index in range(5)]
    figures |= {"new job s": max(starts), "median": statistics.median(starts), "peak MB": max(peak, operator_peak_mb())}
    suspend = ("patch", "profilejob/running-0", "--type=merge", '--patch={"spec": {"suspend": true}}')
    figures["freed s"] = max(
        timed(lambda: kubectl(namespace, *suspend), lambda: not pods("running-0")),
        timed(lambda: kubectl(namespace, "delete", "profilejob/running-1"), lambda: not pods("running-1")),
    )
    kubectl(namespace, "delete", "profilejobs", "--all")
    eventually(lambda: not items(namespace, "pods"), "the pods to go")
    return figures


def main(counts: list[int]) -> int:
    met, held = True, 0
    with ExitStack() as clean_up:
        clean_up.callback(scale_operator, 1)
        namespace = clean_up.enter_context(scratch_namespace("scale"))
        sleeper.Sleeper(per_call=0.05, per_item=0.001).store(namespace)
        sleeper.run_to_the_end(namespace, sleeper.job("original", SPACE, search=BRUTE))
        (job,), trials = items(namespace, "profilejobs"), items(namespace, "profiletrials")
        for count in counts:
            scale_operator(0)
            for first in range(held, count, JOBS_IN_A_NAMESPACE):
                names = [f"finished-{index}" for index in range(first, min(count, first + JOBS_IN_A_NAMESPACE))]
                asyncio.run(populate(clean_up.enter_context(scratch_namespace("scale")), names, job, trials))
            held, figures = count, measure(namespace, count)
            print(f"{count} finished:", ", ".join(f"{name} {value:.3g}" for name, value in figures.items()), flush=True)
            met &= all(figures[name] <= most for name, most in TARGETS.items())
    print(f"targets {TARGETS}: {'met' if met else 'MISSED'}")
    return 0 if met else 1


if __name__ == "__main__":
    sys.exit(main([int(count) for count in sys.argv[1:]] or [100, 1000]))
