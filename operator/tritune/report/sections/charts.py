"""A job's charts: the trade-offs of every config, and how the winner and the baseline behave under load."""

import math
from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby
from statistics import median

from tritune.api.metrics import FIRST_TOKEN, PACE, RATES, Metric
from tritune.report import formatting
from tritune.report.blocks import Chart, ChartAxis, ChartPoint, ChartSeries, Limit
from tritune.report.sections import tables
from tritune.report.study import ConfigRecord, Study
from tritune.search.ranking import bounds, meets_constraints, memory_of
from tritune.search.steps import Observation

_LATENCIES = (Metric.LATENCY_P99, Metric.LATENCY_P95, Metric.LATENCY_P90, Metric.LATENCY_P50, Metric.LATENCY_MEAN)
# A limit or a prediction that is more than this factor above every point would squeeze them into a corner.
_FARTHEST = 10
_BREAKS = "breaks a constraint"


def trade_offs(study: Study, target: int) -> list[Chart]:
    """Throughput and memory of one of the study's models, or an LLM's tokens, as far as they were measured."""
    if study.is_llm:
        times = (
            _limited(study, target, FIRST_TOKEN, Metric.FIRST_TOKEN_P99),
            _limited(study, target, PACE, Metric.INTER_TOKEN_P99),
        )
        plots = [(time, Metric.TOKEN_THROUGHPUT, 500) for time in times]
    else:
        latency = _limited(study, target, _LATENCIES, Metric.LATENCY_P99)
        memory = memory_of([seen.readings[target] for config in study.configs for seen in config.loads])
        plots = [(latency, Metric.THROUGHPUT, 600), (latency, memory, 400)]
    return [_trade_off(study, target, *plot)._replace(legend=not index) for index, plot in enumerate(plots)]


def _limited(study: Study, target: int, kinds: Sequence[Metric], default: Metric) -> Metric:
    """The one of `kinds` that the goal names, or else the default."""
    own = study.goal.targets[target]
    readings = [seen.readings[target] for config in study.configs for seen in config.loads]
    named = [*(each.metric for each in own.constraints), *(aim.metric for aim in own.objectives)]
    return next((metric for metric in tables.present(named, readings) if metric in kinds), default)


def _trade_off(study: Study, target: int, across: Metric, up: Metric, width: int) -> Chart:
    configs = sorted(study.configs, key=lambda config: (bool(config.roles), -config.number))
    series = [each for config in configs for each in _measured(study, config, target, across, up)]
    points = [point for each in series for point in each.points]
    if up in RATES and len(front := list(_front(points))) > 1:
        series.insert(0, ChartSeries("trade-off curve", front, shape="band"))
    kind = (dict.fromkeys(PACE, "inter-token ") | dict.fromkeys(FIRST_TOKEN, "first-token ")).get(across, "")
    axes = ChartAxis(f"{formatting.title(across)} (ms)", "fitting"), ChartAxis(formatting.heading(up))
    limits = _limits(study, target, across, up, points)
    return Chart(f"{formatting.name(up)} against {kind}latency", *axes, series, limits, (width, 350), _BREAKS)


def _measured(study: Study, config: ConfigRecord, target: int, across: Metric, up: Metric) -> Iterator[ChartSeries]:
    """A line for each client batch size. Its best load has the confirmed figures, as the verdict has."""

    def point(seen: Observation) -> ChartPoint:
        x, y = (seen.readings[target][metric] for metric in (across, up))
        text = f"Config {config.label} at {formatting.named_loads(seen.point.load)}: "
        text += f"{formatting.quantity(up, y)}, {formatting.quantity(across, x)}"
        label = ", ".join(config.roles) if seen is config.best else ""
        return ChartPoint(x, y, text, not meets_constraints(study.goal, seen.readings), label)

    loads = (config.best if config.best and seen.point == config.best.point else seen for seen in config.loads)
    drawable = (seen for seen in loads if {across, up} <= seen.readings[target].keys())
    name, link = ", ".join(config.roles) or "other configs", study.anchor(config)
    for _, own in groupby(drawable, key=lambda seen: seen.point.load[0].client_batch_size):
        # Where several loads change at once, a line through the points would say nothing.
        yield ChartSeries(
            name, list(map(point, own)), config.tone, "joined" if len(study.models) == 1 else "dots", link
        )


def _limits(study: Study, target: int, across: Metric, up: Metric, points: Sequence[ChartPoint]) -> list[Limit]:
    most = {across: max((p.x for p in points), default=0), up: max((p.y or 0 for p in points), default=0)}
    limits = []
    for bound in bounds(study.goal):
        if bound.target == target and 0 < bound.limit <= most.get(bound.metric, 0) * _FARTHEST:
            line = Limit("x" if bound.metric is across else "y", bound.limit, formatting.limit(bound))
            limits.append(line if bound.is_upper else line._replace(rules_out="below"))
    return limits


def _front(points: Iterable[ChartPoint]) -> Iterator[ChartPoint]:
    """The Pareto front: the points that no other beats on both axes."""
    highest = -math.inf
    for x, y in sorted(((point.x, point.y or 0) for point in points), key=lambda each: (each[0], -each[1])):
        if y > highest:
            highest = y
            yield ChartPoint(x, y)


def under_load(study: Study) -> list[Chart]:
    """Of the lead and the baseline: latency against rate for each model, and the batch times of each that has any."""
    configs = [config for config in reversed(study.configs) if config.roles]
    targets = range(len(study.goal.targets)) if study.goal.is_open_loop else ()
    timed = dict.fromkeys(name for config in configs for name in _batch_times(config))
    return [*(_latency(study, configs, target) for target in targets), *(_curve(configs, name) for name in timed)]


def _latency(study: Study, configs: Sequence[ConfigRecord], target: int) -> Chart:
    if study.is_llm:
        metric = _limited(study, target, (*FIRST_TOKEN, *PACE), Metric.FIRST_TOKEN_P99)
    else:
        metric = _limited(study, target, _LATENCIES, Metric.LATENCY_P99)
    measured = [
        series._replace(name=f"{series.name}, measured", shape="dots")
        for config in configs
        for series in _measured(study, config, target, Metric.THROUGHPUT, metric)
    ]
    points = [point for series in measured for point in series.points]
    limits = _limits(study, target, Metric.THROUGHPUT, metric, points)
    heights = [*(point.y or 0 for point in points), *(each.value for each in limits if each.axis == "y")]
    highest, predicted = 3 * max(heights, default=0), []
    for config, curve in _predicted(study, configs, target, metric):
        if own := [ChartPoint(rate, ms) for rate, ms in curve if ms <= highest]:
            predicted.append(ChartSeries(f"{', '.join(config.roles)}, predicted", own, config.tone, "dashed"))
    title = "Latency against rate" + (f" for {study.goal.targets[target].name}" if len(study.models) > 1 else "")
    axes = ChartAxis("Rate (/s)", "fitting"), ChartAxis(f"{formatting.title(metric)} (ms)", "fitting")
    return Chart(title, *axes, [*predicted, *measured], limits, hollow=_BREAKS)


def _predicted(
    study: Study, configs: Sequence[ConfigRecord], target: int, metric: Metric
) -> Iterator[tuple[ConfigRecord, list[tuple[float, float]]]]:
    """By the search's own model, in inferences a second."""
    # Only the page needs SciPy.
    from tritune.search.planner import predicted_latencies

    if study.trials:
        curves = predicted_latencies(study.goal, study.history, [each.settings for each in configs], target, metric)
        for config, curve in zip(configs, curves, strict=True):
            if config.best:
                yield config, [(rate * config.best.point.load[target].rows, ms) for rate, ms in curve]


def _batch_times(config: ConfigRecord) -> dict[str, dict[int, float]]:
    """Milliseconds by model and size: the median of the servers that timed it."""
    seen: dict[str, dict[int, list[float]]] = {}
    for times in (times for entry in config.measurements for times in entry.batch_times or ()):
        for size, time in times.milliseconds.items():
            seen.setdefault(times.name, {}).setdefault(size, []).append(time)
    return {name: {size: median(own[size]) for size in sorted(own)} for name, own in seen.items()}


def _curve(configs: Sequence[ConfigRecord], name: str) -> Chart:
    series = []
    for config in configs:
        if times := _batch_times(config).get(name):
            points = [ChartPoint(n, ms, f"A batch of {n}: {formatting.number(ms)} ms") for n, ms in times.items()]
            series.append(ChartSeries(f"{', '.join(config.roles)}, measured", points, config.tone))
    axes = ChartAxis("Batch size"), ChartAxis("Time of one batch (ms)")
    return Chart(f"Batch time of {name}", *axes, series, size=(400, 350))
