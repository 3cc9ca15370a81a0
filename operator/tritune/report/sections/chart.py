"""A figure against latency for every config, as coordinates that the page draws."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import NamedTuple

from tritune.api.metrics import FIRST_TOKEN, PACE, RATES, Metric
from tritune.report import formatting
from tritune.report.analysis.study import ConfigRecord, Study
from tritune.report.sections import tables
from tritune.report.sections.scale import Scale
from tritune.search.ranking import Bound, bounds, meets_constraints, memory_of
from tritune.search.steps import Observation

_LATENCIES = (Metric.LATENCY_P99, Metric.LATENCY_P95, Metric.LATENCY_P90, Metric.LATENCY_P50, Metric.LATENCY_MEAN)
# A limit that is more than this factor above every point would squeeze them into a corner.
_FARTHEST_LIMIT = 10


@dataclass(frozen=True)
class Frame:
    """The picture's size, and the edges of the plot inside it."""

    width: int
    height: int
    left: int = 58
    top: int = 20

    @property
    def right(self) -> int:
        return self.width - 14

    @property
    def bottom(self) -> int:
        return self.height - 44


class Dot(NamedTuple):
    x: float
    y: float
    keeps_constraints: bool
    text: str


class ChartSeries(NamedTuple):
    config: ConfigRecord
    dots: list[Dot]
    lines: list[list[Dot]]
    best: Dot | None


class LimitLine(NamedTuple):
    """With the side of the plot that it rules out."""

    place: float
    vertical: bool
    is_upper: bool
    text: str


class ChartAxis(NamedTuple):
    title: str
    ticks: list[tuple[float, str]]


@dataclass(frozen=True)
class Chart:
    title: str
    frame: Frame
    x: ChartAxis
    y: ChartAxis
    series: list[ChartSeries]
    """In the order of drawing, so the best is last."""
    limits: list[LimitLine]
    curve: list[Dot]
    """The points that no other beats on both throughput and latency."""


def charts(study: Study, target: int) -> list[Chart]:
    """Throughput and memory of one of the study's models, or an LLM's tokens, as far as they were measured."""
    readings = [seen.readings[target] for config in study.configs for seen in config.loads]
    wanted = [bound.metric for bound in bounds(study.goal) if bound.target == target]
    wanted += (aim.metric for aim in study.goal.targets[target].objectives)

    def chosen(kinds: Sequence[Metric], default: Metric) -> Metric:
        return next((metric for metric in tables.present(wanted, readings) if metric in kinds), default)

    latency = chosen(_LATENCIES, Metric.LATENCY_P99)
    plots = [(latency, Metric.THROUGHPUT, Frame(600, 350)), (latency, memory_of(readings), Frame(400, 350))]
    if study.is_llm:
        times = chosen(FIRST_TOKEN, Metric.FIRST_TOKEN_P99), chosen(PACE, Metric.INTER_TOKEN_P99)
        plots = [(time, Metric.TOKEN_THROUGHPUT, Frame(500, 350)) for time in times]
    return [
        _Plot(study, target, across, up, frame).chart()
        for across, up, frame in plots
        if any(across in figures and up in figures for figures in readings)
    ]


class _Plot:
    def __init__(self, study: Study, target: int, across: Metric, up: Metric, frame: Frame) -> None:
        self._study, self._target, self._across, self._up, self._frame = study, target, across, up, frame
        self._x, self._y = Scale.fitting(self._span(across)), Scale.linear(self._span(up))

    def chart(self) -> Chart:
        series = [self._series(config) for config in reversed(self._study.configs) if self._drawable(config.loads)]
        series.sort(key=lambda each: bool(each.config.roles))
        across = f"{formatting.title(self._across)} (ms{', log scale' * self._x.logarithmic})"
        kind = "first-token " if self._across in FIRST_TOKEN else "inter-token " * (self._across in PACE)
        return Chart(
            title=f"{formatting.name(self._up)} against {kind}latency",
            frame=self._frame,
            x=ChartAxis(across, [(self._place_x(t), f"{t:,.10g}") for t in self._x.ticks]),
            y=ChartAxis(formatting.heading(self._up), [(self._place_y(t), f"{t:,.10g}") for t in self._y.ticks]),
            series=series,
            limits=[self._limit(bound) for metric in (self._across, self._up) for bound in self._bounds(metric)],
            curve=list(_front(dot for each in series for dot in each.dots)) if self._up in RATES else [],
        )

    def _span(self, metric: Metric) -> list[float]:
        return self._values(metric) + [bound.limit for bound in self._bounds(metric)]

    def _values(self, metric: Metric) -> list[float]:
        points = (seen for config in self._study.configs for seen in self._drawable(_points(config)))
        return [seen.readings[self._target][metric] for seen in points]

    def _bounds(self, metric: Metric) -> list[Bound]:
        own = (bound for bound in bounds(self._study.goal) if (bound.target, bound.metric) == (self._target, metric))
        return [bound for bound in own if 0 < bound.limit <= max(self._values(metric)) * _FARTHEST_LIMIT]

    def _drawable(self, points: Iterable[Observation]) -> list[Observation]:
        return [seen for seen in points if {self._across, self._up} <= seen.readings[self._target].keys()]

    def _series(self, config: ConfigRecord) -> ChartSeries:
        dots = {seen.point: self._dot(config, seen) for seen in self._drawable(_points(config))}
        # Where several loads change at once, a line through the points would say nothing.
        joined = dots if len(self._study.goal.targets) == 1 else {}
        by_batch = groupby(joined, key=lambda point: point.load[0].client_batch_size)
        lines = [line for _, points in by_batch if len(line := [dots[point] for point in points]) > 1]
        return ChartSeries(config, list(dots.values()), lines, dots.get(config.best.point) if config.best else None)

    def _dot(self, config: ConfigRecord, seen: Observation) -> Dot:
        figures = seen.readings[self._target]
        across, up = figures[self._across], figures[self._up]
        text = (
            f"Config {tables.label(config)} at {formatting.named_loads(seen.point.load)}: "
            f"{formatting.quantity(self._up, up)}, {formatting.quantity(self._across, across)}"
        )
        return Dot(self._place_x(across), self._place_y(up), meets_constraints(self._study.goal, seen.readings), text)

    def _limit(self, bound: Bound) -> LimitLine:
        vertical = bound.metric is self._across
        place = self._place_x(bound.limit) if vertical else self._place_y(bound.limit)
        return LimitLine(place, vertical, bound.is_upper, formatting.limit(bound))

    def _place_x(self, value: float) -> float:
        return round(self._frame.left + self._x.share(value) * (self._frame.right - self._frame.left), 1)

    def _place_y(self, value: float) -> float:
        return round(self._frame.bottom - self._y.share(value) * (self._frame.bottom - self._frame.top), 1)


def _points(config: ConfigRecord) -> Sequence[Observation]:
    """With the confirmed figures for its best load, so that the chart agrees with the verdict."""
    return [config.best if config.best and seen.point == config.best.point else seen for seen in config.loads]


def _front(dots: Iterable[Dot]) -> Iterator[Dot]:
    highest = None
    for dot in sorted(dots):
        if highest is None or dot.y < highest:
            highest = dot.y
            yield dot
