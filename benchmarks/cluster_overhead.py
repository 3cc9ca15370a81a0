"""What the cluster adds to perf_analyzer's own time, and how much memory the operator takes.

Run `make cluster-up`, then `python -m benchmarks.cluster_overhead`. It exits 1 if a target is missed.
"""

import json
import os
import secrets
import statistics
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

from tritune.api.trial import ProfileTrial

ROOT = Path(__file__).parents[1]
MAX_ADDED_SECONDS = 4
MAX_RESIDENT_MB = 200

CONFIG = """
backend: "python"
max_batch_size: 1
input [{ name: "x" data_type: TYPE_FP32 dims: [4] }]
output [{ name: "y" data_type: TYPE_FP32 dims: [4] }]
instance_group [{ kind: KIND_CPU }]
"""
MODEL = """
import time

import triton_python_backend_utils as pb


class TritonPythonModel:
    def execute(self, requests):
        time.sleep(0.02 + 0.001 * len(requests))
        xs = [pb.get_input_tensor_by_name(request, "x").as_numpy() for request in requests]
        return [pb.InferenceResponse([pb.Tensor("y", x)]) for x in xs]
"""
ITEMS = [{"key": "config", "path": "sleeper/config.pbtxt"}, {"key": "model", "path": "sleeper/1/model.py"}]
SPACE = {"maxBatchSize": [2, 4, 8], "instanceCount": [1], "concurrency": [4, 8, 16]}
SPEC = {
    "repository": {"configMap": {"name": "models", "items": ITEMS}},
    "models": [{"name": "sleeper", "space": {knob: {"values": values} for knob, values in SPACE.items()}}],
    "search": {"strategy": "Brute"},
    "server": {"resources": {"limits": {"nvidia.com/gpu": 0}}},
}


def kubectl(namespace: str, *words: str, given: Any = None) -> str:
    command = [str(ROOT / ".tools/bin/kubectl"), "--namespace", namespace, *words]
    files = {"KUBECONFIG": str(ROOT / ".cluster/kubeconfig"), "KUBECACHEDIR": str(ROOT / ".cluster/kubectl-cache")}
    return subprocess.check_output(command, input=json.dumps(given), env=os.environ | files, text=True)


def run_job(namespace: str) -> tuple[float, list[ProfileTrial]]:
    """The seconds from creating the job to its end, and its trials."""
    kubectl(
        namespace, "create", "configmap", "models", f"--from-literal=config={CONFIG}", f"--from-literal=model={MODEL}"
    )
    job = {"apiVersion": "tritune.dev/v1alpha1", "kind": "ProfileJob", "metadata": {"name": "job"}, "spec": SPEC}
    began = time.monotonic()
    kubectl(namespace, "create", "--filename=-", given=job)
    kubectl(namespace, "wait", "--for=condition=Finished", "profilejob/job", "--timeout=20m")
    seconds = time.monotonic() - began
    status = json.loads(kubectl(namespace, "get", "profilejob/job", "--output=json"))["status"]
    if status["phase"] != "Succeeded":
        sys.exit(f"the job ended as {status['phase']}: {status['message']}")
    trials = json.loads(kubectl(namespace, "get", "profiletrials", "--output=json"))["items"]
    return seconds, [ProfileTrial.model_validate(trial) for trial in trials]


def operator_peak_mb() -> float:
    """Since its pod started."""
    line = kubectl("tritune-system", "exec", "deployment/tritune", "--", "grep", "VmHWM", "/proc/1/status")
    return int(line.split()[1]) * 1024 / 1e6


def main() -> int:
    namespace = f"overhead-{secrets.token_hex(3)}"
    kubectl(namespace, "create", "namespace", namespace)
    try:
        seconds, trials = run_job(namespace)
    finally:
        kubectl(namespace, "delete", "namespace", namespace, "--wait=false")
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
    met = statistics.mean(added) <= MAX_ADDED_SECONDS and peak < MAX_RESIDENT_MB
    print(f"targets (mean {MAX_ADDED_SECONDS} s added, {MAX_RESIDENT_MB} MB): {'met' if met else 'MISSED'}")
    return 0 if met else 1


if __name__ == "__main__":
    sys.exit(main())
