"""What the page shows of each config: where its time goes at each load, its measurements, and what was not measured."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

from tritune.api.metrics import Metric, Readings, to_readings
from tritune.api.results import Note
from tritune.api.trial import Measurement, PrunedLoads
from tritune.report import formatting
from tritune.report.analysis import history
from tritune.report.analysis.study import ConfigRecord, Study
from tritune.report.sections import tables
from tritune.report.sections.tables import Table
from tritune.search.ranking import meets_constraints, memory_of

PARTS = (
    *(Metric.CLIENT_TIME, Metric.NETWORK_TIME, Metric.QUEUE_TIME),
    *(Metric.COMPUTE_INPUT_TIME, Metric.COMPUTE_INFER_TIME, Metric.COMPUTE_OUTPUT_TIME),
)
_MEMBER_PARTS = (Metric.QUEUE_TIME, Metric.COMPUTE_TIME)
_RESOURCES = (Metric.GPU_UTILIZATION, Metric.GPU_POWER)
_MEASURED = (
    *(Metric.THROUGHPUT, Metric.LATENCY_MEAN, Metric.LATENCY_P50, Metric.LATENCY_P95, Metric.LATENCY_P99),
    *(Metric.QUEUE_TIME, Metric.COMPUTE_TIME, Metric.MEAN_BATCH_SIZE),
)
_OF_TOKENS = (*tables.OF_AN_LLM, Metric.TOKEN_GAP_P99, Metric.THROUGHPUT, Metric.INPUT_TOKENS, Metric.OUTPUT_TOKENS)
_LISTED_LOADS = 8


class LatencySegment(NamedTuple):
    """A stretch of a request's time."""

    metric: Metric
    milliseconds: float
    share: float


class LoadRow(NamedTuple):
    """One model under one load, or one member."""

    name: str
    load: str | None
    """None for a member."""
    figures: Readings
    parts: list[LatencySegment]
    is_best: bool = False
    keeps_constraints: bool = True


class UnmeasuredGroup(NamedTuple):
    """Configs and loads that failed or were pruned for the same cause."""

    failed: bool
    cause: Note
    where: list[tuple[ConfigRecord, str]]
    """Each with its loads in words; empty if it is the config as a whole."""


def largest(study: Study) -> dict[Metric, float]:
    """The figures that are drawn as bars, each with the one that fills its bar. All configs share these."""
    readings = [figures for config in study.configs for seen in config.loads for figures in seen.readings]
    metrics = tables.present(
        (Metric.TOKEN_THROUGHPUT if study.is_llm else Metric.THROUGHPUT, memory_of(readings), *_RESOURCES), readings
    )
    most = {metric: max(figures.get(metric, 0) for figures in readings) for metric in metrics}
    return {metric: 100 if metric is Metric.GPU_UTILIZATION else value or 1 for metric, value in most.items()}


def by_load(study: Study, config: ConfigRecord) -> Iterator[LoadRow]:
    for seen in config.loads:
        is_best = config.best is not None and seen.point == config.best.point
        keeps = meets_constraints(study.goal, seen.readings)
        for index, traffic in enumerate(seen.point.load):
            members = config.members(seen, index)
            figures = history.with_members_queue(seen, index, members.values())
            whole = _total(figures, PARTS)
            yield LoadRow(
                traffic.name, formatting.load(traffic), figures, _parts(figures, PARTS, whole), is_best, keeps
            )
            for name, own in members.items():
                yield LoadRow(name, None, {}, _parts(own, _MEMBER_PARTS, max(whole, _total(own, _MEMBER_PARTS))))


def measurements(study: Study, config: ConfigRecord) -> Table:
    """With a line for each colocated model and each member."""
    lines = [_lines(entry) for entry in config.measurements]
    readings = [figures for entry in lines for _, _, figures in entry]
    metrics = tables.present((*(_OF_TOKENS if study.is_llm else _MEASURED), *study.goal.metrics), readings)
    named = any(len(entry) > 1 for entry in lines)
    rows = [
        [
            f"{entry.index} {entry.check or entry.stage.lower()}",
            *["\n".join(name for name, _, _ in own)] * named,
            "\n".join(load for _, load, _ in own),
            *("\n".join(formatting.number(figures.get(metric)) for _, _, figures in own) for metric in metrics),
            "\n".join(formatting.ABSENT if model.requests is None else f"{model.requests:,}" for model in entry.models),
            "\n".join(dict.fromkeys(note.reason for note in (entry.failure, *(entry.warnings or ())) if note)),
        ]
        for entry, own in zip(config.measurements, lines, strict=True)
    ]
    kind = formatting.load_kind(model for entry in config.measurements for model in entry.models).capitalize()
    headings = ["Measurement", *["Model"] * named, kind, *map(formatting.heading, metrics), "Requests", "Notes"]
    return Table(headings, rows, 1 + named)


def quality_warnings(config: ConfigRecord) -> Mapping[str, str]:
    """The latest message for each reason."""
    return {note.reason: note.message for entry in config.measurements for note in entry.warnings or ()}


def unmeasured(study: Study) -> list[UnmeasuredGroup]:
    """The failures first."""
    found: dict[tuple[bool, Note], list[tuple[ConfigRecord, str]]] = {}
    for config in study.configs:
        for failed, cause, loads in _unmeasured(config):
            found.setdefault((failed, Note(reason=cause.reason, message=cause.message)), []).append((config, loads))
    return sorted((UnmeasuredGroup(*key, where) for key, where in found.items()), key=lambda each: not each.failed)


def _unmeasured(config: ConfigRecord) -> Iterator[tuple[bool, Note, str]]:
    if config.trial is None:
        return
    status = config.trial.status
    for entry in history.of_the_search(config.trial):
        if entry.failure:
            yield True, entry.failure, formatting.named_loads(entry.models) if entry.failure_scope == "Load" else ""
    for pruned in status.pruned or ():
        yield False, pruned, _listed(pruned) if status.measurements else ""
    if status.reason and not (status.measurements or status.pruned):
        yield status.phase == "Failed", Note(reason=status.reason, message=status.message or ""), ""


def _listed(pruned: PrunedLoads) -> str:
    shown = pruned.loads[:_LISTED_LOADS]
    more = f" and {pruned.count - len(shown)} more" * (pruned.count > len(shown))
    return f"{formatting.load_kind(shown[0])} {', '.join(map(formatting.loads, shown))}{more}" if shown else ""


def _total(figures: Readings, metrics: tuple[Metric, ...]) -> float:
    return sum(figures.get(metric, 0) for metric in metrics)


def _parts(figures: Readings, metrics: tuple[Metric, ...], whole: float) -> list[LatencySegment]:
    return [LatencySegment(m, figures[m], figures[m] / whole) for m in metrics if figures.get(m)]


def _lines(entry: Measurement) -> list[tuple[str, str, Readings]]:
    models = [(model.name, formatting.load(model), to_readings(model.metrics or {})) for model in entry.models]
    members = history.members_of(entry.models)
    return [*models, *((f"\u21b3 {name}", "", _of_member(figures)) for name, figures in members.items())]


def _of_member(figures: Readings) -> Readings:
    """Its throughput is counted over perf_analyzer's whole run, start-up too, and would read as a loss."""
    return {metric: value for metric, value in figures.items() if metric is not Metric.THROUGHPUT}
