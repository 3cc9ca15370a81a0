"""A model whose batch takes a known time, and jobs that tune it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from benchmarks.cluster.access import Json, kubectl

_CONFIG = """
backend: "python"
max_batch_size: 1
input [{ name: "x" data_type: TYPE_FP32 dims: [4] }]
output [{ name: "y" data_type: TYPE_FP32 dims: [4] }]
instance_group [{ kind: KIND_CPU }]
"""
_MODEL = """
import time

import triton_python_backend_utils as pb


class TritonPythonModel:
    def execute(self, requests):
        time.sleep({per_call} + {per_item} * len(requests))
        xs = [pb.get_input_tensor_by_name(request, "x").as_numpy() for request in requests]
        return [pb.InferenceResponse([pb.Tensor("y", x)]) for x in xs]
"""
_FILES = {"config": "config.pbtxt", "model": "1/model.py"}


@dataclass(frozen=True)
class Sleeper:
    per_call: float
    per_item: float

    def throughput(self, batch: int, instances: int) -> float:
        return instances * batch / (self.per_call + self.per_item * batch)

    def store(self, namespace: str) -> None:
        model = _MODEL.format(per_call=self.per_call, per_item=self.per_item)
        files = (f"--from-literal=config={_CONFIG}", f"--from-literal=model={model}")
        kubectl(namespace, "create", "configmap", "models", *files)


def job(name: str, space: Json, *, names: Sequence[str] = ("sleeper",), **spec: Any) -> Json:
    items = [{"key": key, "path": f"{model}/{path}"} for model in names for key, path in _FILES.items()]
    usual = {
        "repository": {"configMap": {"name": "models", "items": items}},
        "models": [{"name": model, "space": space} for model in names],
        "server": {"resources": {"limits": {"nvidia.com/gpu": 0}}},
        # These benchmarks are of the operator, and a soak only waits.
        "verify": {"soakSeconds": 0},
    }
    return {
        "apiVersion": "tritune.dev/v1alpha1",
        "kind": "ProfileJob",
        "metadata": {"name": name},
        "spec": usual | spec,
    }


def listed(**knobs: list[int]) -> Json:
    return {knob: {"values": values} for knob, values in knobs.items()}


def run_to_the_end(namespace: str, manifest: Json) -> None:
    kubectl(namespace, "create", "--filename=-", given=manifest)
    kubectl(
        namespace, "wait", "--for=condition=Finished", f"profilejob/{manifest['metadata']['name']}", "--timeout=15m"
    )
