"""A model whose batch takes a known time, and jobs that tune it."""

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
_ITEMS = [{"key": "config", "path": "sleeper/config.pbtxt"}, {"key": "model", "path": "sleeper/1/model.py"}]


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


def job(name: str, space: Json, **spec: Any) -> Json:
    usual = {
        "repository": {"configMap": {"name": "models", "items": _ITEMS}},
        "models": [{"name": "sleeper", "space": space}],
        "server": {"resources": {"limits": {"nvidia.com/gpu": 0}}},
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
