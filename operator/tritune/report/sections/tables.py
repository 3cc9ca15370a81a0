"""The tables that the page, the Markdown and the terminal share."""

import io
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from rich.console import Console
from rich.table import Column
from rich.table import Table as RichTable
from rich.text import Text

from tritune.api.metrics import Metric, Readings
from tritune.report import formatting
from tritune.report.analysis.rivals import why_it_lost
from tritune.report.analysis.study import ConfigRecord, Study
from tritune.search.problem import Problem
from tritune.search.ranking import meets_constraints, memory_of
from tritune.search.steps import Observation

TOP_CONFIGS = 5
OF_AN_LLM = (Metric.TOKEN_THROUGHPUT, Metric.FIRST_TOKEN_P99, Metric.INTER_TOKEN_P99)


@dataclass(frozen=True)
class Table:
    """A cell has a line for each member or colocated model."""

    headings: Sequence[str]
    rows: Sequence[Sequence[str]]
    text_columns: int
    """How many columns, from the left, hold words and not figures."""


def present(metrics: Iterable[Metric], readings: Sequence[Readings]) -> list[Metric]:
    return [metric for metric in dict.fromkeys(metrics) if any(metric in figures for figures in readings)]


def key_metrics(goal: Problem, readings: Sequence[Readings]) -> list[Metric]:
    if goal.has_engine:  # which takes its memory when it loads
        return present((*OF_AN_LLM, *goal.metrics), readings)
    return present((Metric.THROUGHPUT, Metric.LATENCY_P99, *goal.metrics, memory_of(readings)), readings)


def top_configs(study: Study) -> list[ConfigRecord]:
    """The best few, and the baseline wherever it stands."""
    return [config for config in study.configs if config.best and (config.number <= TOP_CONFIGS or config.roles)]


def label(config: ConfigRecord) -> str:
    return f"{config.number} ({', '.join(config.roles)})" if config.roles else str(config.number)


def top(study: Study) -> Table:
    configs = top_configs(study)
    table = ranked(study.goal, [(label(config), config.best) for config in configs if config.best])
    remarks = (why_it_lost(study, config) for config in configs)
    rows = [
        [name, f"{settings}\n({remark})" if remark else settings, *rest]
        for (name, settings, *rest), remark in zip(table.rows, remarks, strict=True)
    ]
    return replace(table, rows=rows)


def ranked(goal: Problem, entries: Sequence[tuple[str, Observation]]) -> Table:
    metrics = key_metrics(goal, [figures for _, seen in entries for figures in seen.readings])
    colocated, bounded = len(goal.targets) > 1, any(target.constraints for target in goal.targets)
    rows = [
        [
            name,
            "\n".join(formatting.candidate(seen.point.candidate, goal)),
            *["\n".join(target.name for target in goal.targets)] * colocated,
            "\n".join(map(formatting.load, seen.point.load)),
            *("\n".join(formatting.number(figures.get(metric)) for figures in seen.readings) for metric in metrics),
            *["kept" if meets_constraints(goal, seen.readings) else "broken"] * bounded,
        ]
        for name, seen in entries
    ]
    kind = formatting.load_kind(traffic for _, seen in entries for traffic in seen.point.load).capitalize()
    figures = [kind, *map(formatting.heading, metrics), *["Constraints"] * bounded]
    return Table(["Config", "Settings", *["Model"] * colocated, *figures], rows, 2 + colocated)


def members_at_best(config: ConfigRecord) -> Table | None:
    """What each member of an ensemble or a BLS model did under the config's best load."""
    members = next((seen.members for seen in config.loads if config.best and seen.point == config.best.point), None)
    if not members:
        return None
    metrics = (Metric.MEAN_BATCH_SIZE, Metric.QUEUE_TIME, Metric.COMPUTE_TIME)
    rows = [
        [name, *(formatting.number(figures.get(metric)) for metric in metrics)] for name, figures in members.items()
    ]
    return Table(["Model", *map(formatting.heading, metrics)], rows, 1)


def plain(table: Table) -> str:
    """Aligned with spaces, and never wrapped."""
    columns = (
        Column(Text(heading), justify="left" if index < table.text_columns else "right")
        for index, heading in enumerate(table.headings)
    )
    grid = RichTable(*columns, box=None, pad_edge=False)
    for row in table.rows:
        grid.add_row(*(Text(formatting.printable(cell)) for cell in row))
    Console(file=(out := io.StringIO()), width=100_000, color_system=None).print(grid)
    return "\n".join(line.rstrip() for line in out.getvalue().splitlines())
