"""The report as one HTML file, with no script and nothing to fetch."""

from collections.abc import Iterator
from functools import cache
from typing import NamedTuple

from jinja2 import Environment, PackageLoader, StrictUndefined

from tritune.api.comparison import ProfileComparison
from tritune.api.metrics import LATENCIES, Metric, to_readings
from tritune.report import formatting
from tritune.report.analysis.bottlenecks import bottlenecks
from tritune.report.analysis.study import BASELINE, NEAREST_MISS, Study, studies
from tritune.report.record import Record
from tritune.report.sections import capacity, changes, chart, checks, detail, diff, ranking, rollout, summary, tables

MOST_CARDS = 4
FULL_LOGS = 20
"""A message may hold 4,000 characters of a log. Past this many in a search, only their starts are shown."""


class Card(NamedTuple):
    """One of the lead's figures."""

    metric: Metric
    value: float
    interval: str | None
    baseline: float | None
    same_traffic: float | None
    """Its own figure under the baseline's load."""


def page(record: Record) -> str:
    found = studies(record)
    return formatting.printable(_environment().get_template("page.html").render(job=record.job, studies=found)) + "\n"


def comparison_page(comparison: ProfileComparison) -> str:
    return formatting.printable(_environment().get_template("comparison.html").render(comparison=comparison)) + "\n"


def _cards(study: Study, target: int) -> Iterator[Card]:
    lead, baseline = study.lead, study.baseline
    if not (lead and lead.best):
        return
    figures = lead.best.readings[target]
    before = baseline.best.readings[target] if baseline and baseline.best and baseline is not lead else {}
    known = study.results[target].intervals if study.results else None
    intervals = {Metric.THROUGHPUT: known.throughput, Metric.LATENCY_P99: known.latency_p99_ms} if known else {}
    same = study.results[target].same_traffic if study.results else None
    is_lighter = same and baseline and baseline.best and baseline.best.point.load != lead.best.point.load
    lighter = to_readings(same.metrics) if same and is_lighter else {}
    for metric in tables.key_metrics(study.goal, [figures])[:MOST_CARDS]:
        ends = intervals.get(metric)
        fair = lighter.get(metric) if metric in LATENCIES else None
        yield Card(metric, figures[metric], formatting.interval(ends) if ends else None, before.get(metric), fair)


@cache
def _environment() -> Environment:
    environment = Environment(
        loader=PackageLoader("tritune.report.formats"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    modules = (capacity, changes, chart, checks, detail, diff, ranking, rollout, summary, tables, formatting)
    environment.globals |= {module.__name__.rpartition(".")[2]: module for module in modules}
    environment.globals |= {"bottlenecks": bottlenecks, "cards": _cards, "Metric": Metric}
    environment.globals |= {"BASELINE": BASELINE, "NEAREST_MISS": NEAREST_MISS, "FULL_LOGS": FULL_LOGS}
    return environment
