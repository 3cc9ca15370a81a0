"""Figures from the raw samples either side of a load."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import cached_property

from tritune.api.metrics import MEBIBYTE, Metric
from tritune.triton.gpu_figures import GAUGES, MEANS, Span, of_gpus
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
        figures = {metric: value for metric, value in self._of_gpus.items() if not isinstance(value, str)}
        for series in self._series[HOST_MEMORY].values():
            # If no sample fell inside the load, the one after it is the nearest.
            inside = [sample for sample in series if self._started < sample.time <= self._ended] or series[-1:]
            peak = max(sample.value for sample in inside) / MEBIBYTE
            figures[Metric.HOST_MEMORY] = max(peak, figures.get(Metric.HOST_MEMORY, 0))
        return figures

    def gaps(self) -> dict[Metric, str]:
        """Why figures are absent whose series Triton does publish."""
        return {metric: value for metric, value in self._of_gpus.items() if isinstance(value, str)}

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

    def gauges_under_load(self) -> Iterator[Sample]:
        first, last = self._steady()
        own = (sample for name in GAUGES for series in self._series[name].values() for sample in series)
        return (sample for sample in own if first <= sample.time <= last)

    def _increase(self, model: str, *names: str) -> float:
        """Summed over versions, GPUs and failure reasons."""
        return sum(
            series[-1].value - series[0].value
            for name in names
            for series in self._series[name].values()
            if series[0].labels.get("model") == model
        )

    @cached_property
    def _of_gpus(self) -> dict[Metric, float | str]:
        samples = [sample for named in self._series.values() for series in named.values() for sample in series]
        steady = self._steady() if math.isfinite(self._started) else None
        return of_gpus(samples, (self._started, self._ended), steady)

    def _steady(self) -> Span:
        """The load without the generator's own start and end: from the first answers to just before the last."""
        first, last = math.inf, -math.inf
        for series in self._series["nv_inference_count"].values():
            if series[-1].value > series[0].value:
                first = min(first, next(sample.time for sample in series if sample.value > series[0].value))
                last = max(last, *(sample.time for sample in series if sample.value < series[-1].value))
        if math.isinf(first):
            return self._started, self._ended
        return max(first, self._started), min(last, self._ended)


def gpu_means(loads: Iterable[Activity]) -> dict[Metric, float]:
    """Over several loads, without the pauses between them."""
    always = -math.inf, math.inf
    figures = of_gpus((sample for load in loads for sample in load.gauges_under_load()), always, always)
    return {metric: value for metric, value in figures.items() if metric in MEANS and not isinstance(value, str)}
