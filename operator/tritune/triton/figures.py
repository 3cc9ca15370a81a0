"""Figures from the raw samples either side of a load."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable
from statistics import fmean

from tritune.api.metrics import MEBIBYTE, Metric
from tritune.triton.samples import HOST_MEMORY, Sample

_COMPUTE = tuple(f"nv_inference_compute_{part}_duration_us" for part in ("input", "infer", "output"))
# Of Triton's counters. Anything past it, or NaN, is no reading.
_LARGEST = 2**64


class Activity:
    """What a server's metrics show of the time from `started` to `ended`."""

    def __init__(self, samples: Iterable[Sample], started: float = -math.inf, ended: float = math.inf) -> None:
        self._started, self._ended = started, ended
        self._series: dict[str, dict[frozenset[tuple[str, str]], list[Sample]]] = defaultdict(dict)
        for sample in sorted(samples, key=lambda sample: sample.time):
            if abs(sample.value) <= _LARGEST:
                self._series[sample.name].setdefault(frozenset(sample.labels.items()), []).append(sample)

    def of_server(self) -> dict[Metric, float]:
        used = self._gauges("nv_gpu_memory_used_bytes", max)
        total = self._gauges("nv_gpu_memory_total_bytes", max)
        utilization = self._gauges("nv_gpu_utilization", fmean)
        power = self._gauges("nv_gpu_power_usage", fmean)
        host = self._gauges(HOST_MEMORY, max)
        figures = {
            Metric.GPU_MEMORY: sum(used) / MEBIBYTE if used else None,
            Metric.GPU_FREE_MEMORY: (sum(total) - sum(used)) / MEBIBYTE if used and total else None,
            Metric.GPU_UTILIZATION: 100 * fmean(utilization) if utilization else None,
            Metric.GPU_POWER: sum(power) if power else None,
            Metric.HOST_MEMORY: max(host) / MEBIBYTE if host else None,
        }
        return {metric: value for metric, value in figures.items() if value is not None}

    def of_model(self, model: str) -> dict[Metric, float]:
        inferences = self._increase(model, "nv_inference_count")
        executions = self._increase(model, "nv_inference_exec_count")
        requests = self._increase(model, "nv_inference_request_success")
        if not (inferences and executions and requests and self._ended > self._started):
            return {}
        return {
            Metric.THROUGHPUT: inferences / (self._ended - self._started),
            Metric.MEAN_BATCH_SIZE: inferences / executions,
            Metric.QUEUE_TIME: self._increase(model, "nv_inference_queue_duration_us") / requests / 1000,
            Metric.COMPUTE_TIME: self._increase(model, *_COMPUTE) / requests / 1000,
        }

    def failures(self, model: str) -> int:
        return round(self._increase(model, "nv_inference_request_failure"))

    def cache_hits(self, model: str) -> int:
        return round(self._increase(model, "nv_cache_num_hits_per_model"))

    def _increase(self, model: str, *names: str) -> float:
        """Summed over versions, GPUs and failure reasons."""
        return sum(
            series[-1].value - series[0].value
            for name in names
            for series in self._series[name].values()
            if series[0].labels.get("model") == model
        )

    def _gauges(self, name: str, summary: Callable[[list[float]], float]) -> list[float]:
        """One value for each device. If no sample fell inside the load, the one after it is the nearest."""
        return [
            summary([s.value for s in series if self._started < s.time <= self._ended] or [series[-1].value])
            for series in self._series[name].values()
        ]
