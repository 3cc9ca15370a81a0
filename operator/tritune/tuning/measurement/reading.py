"""What one model did under one load, in one run of the generator or in several after one another."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from statistics import fmean

from tritune.api.metrics import Metric, to_figures
from tritune.api.results import Traffic
from tritune.loadgen import merging
from tritune.loadgen.generator import MERGED_WINDOWS, LoadCall, LoadOutput, Report, Windows
from tritune.triton.figures import Activity
from tritune.triton.samples import Sample
from tritune.tuning.measurement.windows import Timing, without_the_start

_MAY_LEAK: set[Metric] = {Metric.HOST_MEMORY, Metric.GPU_MEMORY}


@dataclass(frozen=True)
class Run:
    call: LoadCall
    output: LoadOutput
    report: Report
    samples: Sequence[Sample]

    @cached_property
    def activity(self) -> Activity:
        return Activity(self.samples, self.output.started, self.output.ended)


@dataclass(frozen=True)
class Reading:
    traffic: Traffic
    windows: Windows
    """Of each run."""
    runs: Sequence[Run]
    """One that has no readings stands alone."""

    @property
    def seconds(self) -> float:
        return len(self.runs) * self.windows.seconds

    @property
    def generator_seconds(self) -> float:
        return sum(run.output.ended - run.output.started for run in self.runs)

    @cached_property
    def timing(self) -> Timing:
        return Timing.seen(self.mean_run, self.runs[0].output, self.traffic, self.windows)

    @cached_property
    def mean_run(self) -> Report:
        reports = [run.report for run in self.runs]
        if len(reports) == 1:
            return reports[0]
        return replace(merging.merged(reports, None), windows=merging.windows_of_a_mean_run(reports))

    @cached_property
    def report(self) -> Report:
        """The figures to keep."""
        reports = [without_the_start(run.report, self.windows, self.timing) for run in self.runs]
        return merging.merged(reports, self.windows.percentile)

    @cached_property
    def activity(self) -> Activity:
        """For counts. Its rates and means would take in the pauses between runs."""
        return Activity(self._samples, self.runs[0].output.started, self.runs[-1].output.ended)

    def of_server(self) -> dict[Metric, float]:
        return _combined(run.activity.of_server() for run in self.runs)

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
