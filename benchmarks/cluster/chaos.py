"""Random faults at random moments, while jobs tune a model with a known optimum. It takes a seed."""

import json
import random
import sys
import time
from collections import Counter
from contextlib import suppress

from benchmarks.cluster import node, sleeper
from benchmarks.cluster.access import (
    OPERATOR,
    OPERATOR_NAMESPACE,
    PROMETHEUS,
    Json,
    Refusal,
    eventually,
    is_running,
    items,
    kubectl,
    running_pod,
    scratch_namespace,
)

JOBS_AT_ONCE = 2
SECONDS_BETWEEN = (1, 16)
LEAST_SHARE = 0.9
MODEL = sleeper.Sleeper(per_call=0.1, per_item=0.005)
SPACE = {"maxBatchSize": {"min": 1, "max": 16}, "instanceCount": {"min": 1, "max": 2}}
OPTIMUM = MODEL.throughput(batch=16, instances=2)


class Chaos:
    def __init__(self, namespace: str, seed: int) -> None:
        self._namespace, self._random = namespace, random.Random(seed)
        self._started = 0

    def run(self) -> Counter[str]:
        kills = [self.kill_operator] * 8 + [self.delete_operator] * 8
        others = [self.delete_server, self.evict_server, self.delete_load, self.suspend] * 3
        faults = kills + others + [self.delete_prometheus, self.pause_api_server] * 2
        self._random.shuffle(faults)
        for fault in faults:
            # A fault counts only if it hits work, so the last one must have been got over.
            while True:
                self._await_work()
                time.sleep(self._random.uniform(*SECONDS_BETWEEN))
                with suppress(Refusal, IndexError):  # its victim has ended by itself
                    fault()
                    break
            print(time.strftime("%X"), fault.__name__, file=sys.stderr)
        return Counter(fault.__name__ for fault in faults)

    def kill_operator(self) -> None:
        # The kubelet waits ever longer to restart a container, which would only make the run long.
        if running_pod(OPERATOR)["status"]["containerStatuses"][0]["restartCount"] > 1:
            self.delete_operator()
            self._await_work()
        node.signal_container(running_pod(OPERATOR), "KILL")

    def delete_operator(self) -> None:
        kubectl(OPERATOR_NAMESPACE, "delete", "pod", f"--selector={OPERATOR}")

    def delete_prometheus(self) -> None:
        kubectl(OPERATOR_NAMESPACE, "delete", "pod", f"--selector={PROMETHEUS}", "--wait=false")

    def pause_api_server(self) -> None:
        node.pause_api_server(seconds := self._random.randint(5, 15))
        time.sleep(seconds + 1)

    def delete_server(self) -> None:
        kubectl(self._namespace, "delete", "pod", self._victim("server"), "--wait=false")

    def delete_load(self) -> None:
        kubectl(self._namespace, "delete", "pod", self._victim("load"), "--wait=false")

    def evict_server(self) -> None:
        name = self._victim("server")
        eviction = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": name}}
        path = f"/api/v1/namespaces/{self._namespace}/pods/{name}/eviction"
        kubectl(self._namespace, "create", f"--raw={path}", "--filename=-", given=eviction)

    def suspend(self) -> None:
        name = self._random.choice(self.unfinished())["metadata"]["name"]
        for suspend in (True, False):
            patch = json.dumps({"spec": {"suspend": suspend}})
            kubectl(self._namespace, "patch", f"profilejob/{name}", "--type=merge", f"--patch={patch}")
            time.sleep(self._random.uniform(0, 3))

    def unfinished(self) -> list[Json]:
        return [
            job for job in items(self._namespace, "profilejobs") if "completionTime" not in job["status"].get("run", {})
        ]

    def _await_work(self) -> None:
        """Until a load agent has started or a measurement has ended."""
        before = self._signs_of_work()

        def look() -> set[str]:
            for _ in range(JOBS_AT_ONCE - len(self.unfinished())):
                self._started += 1
                manifest = sleeper.job(f"job-{self._started}", SPACE, search={"seed": self._started})
                kubectl(self._namespace, "create", "--filename=-", given=manifest)
            return self._signs_of_work() - before if self._running("load") else set()

        eventually(look, "the jobs to go on", pause=1)

    def _signs_of_work(self) -> set[str]:
        counts = (
            f"{job['metadata']['name']} {job['status'].get('spent', {}).get('measurements')}"
            for job in self.unfinished()
        )
        return {*self._running("load"), *counts}

    def _victim(self, component: str) -> str:
        return self._random.choice(self._running(component))

    def _running(self, component: str) -> list[str]:
        pods = items(self._namespace, "pods", f"app.kubernetes.io/component={component}")
        return [pod["metadata"]["name"] for pod in pods if is_running(pod)]


def share_of_optimum(job: Json) -> float:
    """By the published figure or by the published config's true speed, whichever is further off."""
    if job["status"]["phase"] != "Succeeded":
        return 0
    (best,) = job["status"]["best"]["models"]
    rates = (best["metrics"]["throughput"], MODEL.throughput(best["maxBatchSize"], best["instanceCount"]))
    return float(max((rate / OPTIMUM for rate in rates), key=lambda share: abs(share - 1)))


def main(seed: int) -> int:
    with scratch_namespace("chaos") as namespace:
        MODEL.store(namespace)
        faults = Chaos(namespace, seed).run()
        kubectl(namespace, "wait", "--for=condition=Finished", "profilejobs", "--all", "--timeout=15m")
        time.sleep(10)  # a key's Secret goes after its pod
        jobs, left = items(namespace, "profilejobs"), items(namespace, "pods,jobs,secrets")
        blamed = [trial for trial in items(namespace, "profiletrials") if '"failure"' in json.dumps(trial["status"])]
    print(f"seed {seed}, {faults.total()} faults: {dict(faults)}")
    for job in jobs:
        status = job["status"]
        share = f"{share_of_optimum(job):.1%} of the optimum"
        print(f"{job['metadata']['name']}: {status['phase']}, {status['progress']}, {share}")
    for trial in blamed:
        print("blamed:", [entry["failure"] for entry in trial["status"]["measurements"] if "failure" in entry])
    print(f"pods, Jobs and Secrets left over: {len(left)}; candidates blamed for a fault: {len(blamed)}")
    met = all(abs(share_of_optimum(job) - 1) <= 1 - LEAST_SHARE for job in jobs) and not left and not blamed
    print(f"targets: {'met' if met else 'MISSED'}")
    return 0 if met else 1


if __name__ == "__main__":
    sys.exit(main(int(sys.argv[1]) if sys.argv[1:] else 0))
