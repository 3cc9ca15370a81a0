"""What one model did under one load, in one run of the generator or in several after one another."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from statistics import fmean

from tritune.api.metrics import Metric, to_figures
from tritune.api.results import Traffic
from tritune.loadgen import merging
from tritune.loadgen.generator import MERGED_WINDOWS, LoadCall, LoadOutput, Report, Windows
from tritune.triton.figures import Activity, gpu_means
from tritune.triton.samples import Sample
from tritune.tuning.measurement.windows import Timing, without_the_start

_MAY_LEAK: set[Metric] = {Metric.HOST_MEMORY, Metric.GPU_MEMORY}


@dataclass(frozen=True)
class Run:
    call: LoadCall
    output: LoadOutput
    report: Report
    samples: Sequence[Sample]
    windows: Windows
    began: float
    ended: float
    """Of its load, as far as that is known, in seconds since the epoch."""

    @property
    def seconds(self) -> float:
        return self.ended - self.began if self.call.tally else self.windows.seconds

    @cached_property
    def activity(self) -> Activity:
        return Activity(self.samples, self.began, self.ended)


@dataclass(frozen=True)
class Reading:
    traffic: Traffic
    runs: Sequence[Run]
    """Only counted ones come in numbers."""

    @property
    def seconds(self) -> float:
        return sum(run.seconds for run in self.runs)

    @cached_property
    def windows(self) -> Windows:
        """As if it had been one run."""
        first = self.runs[0]
        return first.windows.lasting(self.seconds) if first.call.tally else first.windows

    @property
    def generator_seconds(self) -> float:
        return sum(run.output.ended - run.output.started for run in self.runs)

    @cached_property
    def timing(self) -> Timing:
        return Timing.seen(self._whole, self.runs[0].output, self.traffic, self.windows)

    @cached_property
    def report(self) -> Report:
        """The figures to keep."""
        return without_the_start(self._whole, self.windows, self.timing) if self._whole.readings else self._whole

    @cached_property
    def _whole(self) -> Report:
        reports, seconds = [run.report for run in self.runs], [run.seconds for run in self.runs]
        return merging.merged(reports, seconds, self.windows.percentile)

    @cached_property
    def activity(self) -> Activity:
        """For counts. Its rates and means would take in the pauses between runs."""
        return Activity(self._samples, self.runs[0].output.started, self.runs[-1].output.ended)

    def of_server(self) -> dict[Metric, float]:
        """A run may be too short for a GPU's means, so those are taken over the loads of all."""
        means = gpu_means([run.activity for run in self.runs]) if len(self.runs) > 1 else {}
        return _combined(run.activity.of_server() for run in self.runs) | means

    def of_model(self, name: str) -> dict[Metric, float]:
        return _combined(run.activity.of_model(name) for run in self.runs)

    def gaps(self) -> dict[Metric, str]:
        present = self.of_server()
        return {
            metric: why for run in self.runs for metric, why in run.activity.gaps().items() if metric not in present
        }

    def by_window(self) -> tuple[dict[str, float], ...]:
        """Memory is absent from a window in which it was not sampled."""
        started = self.runs[0].output.started
        figures, seconds = [], (self.runs[-1].output.ended - started) / MERGED_WINDOWS
        for place, window in enumerate(self.report.windows):
            start = started + place * seconds
            gauges = Activity(sample for sample in self._samples if start < sample.time <= start + seconds).of_server()
            own = {metric: value for metric, value in gauges.items() if metric in _MAY_LEAK}
            own[Metric.LATENCY_P99 if self.windows.percentile else Metric.LATENCY_MEAN] = window.latency_ms
            figures.append(to_figures({Metric.THROUGHPUT: window.throughput, **own}))
        return tuple(figures)

    @cached_property
    def _samples(self) -> list[Sample]:
        return [sample for run in self.runs for sample in run.samples]


def _combined(figures: Iterable[Mapping[Metric, float]]) -> dict[Metric, float]:
    values: dict[Metric, list[float]] = {}
    for metric, value in (entry for own in figures for entry in own.items()):
        values.setdefault(metric, []).append(value)
    return {
        metric: max(own) if metric in _MAY_LEAK else min(own) if metric is Metric.GPU_FREE_MEMORY else fmean(own)
        for metric, own in values.items()
    }
