"""Plain lines for a terminal."""

from contextlib import suppress

from tritune.api.comparison import ProfileComparison
from tritune.api.metrics import Metric, show, to_readings
from tritune.api.status import Outcome
from tritune.api.trial import Measurement, ModelMeasurement, ProfileTrial
from tritune.report import formatting
from tritune.report.analysis.study import has_own_result, state, studies
from tritune.report.record import NothingToReport, Record
from tritune.report.sections import capacity, checks, diff, ranking, summary, tables


def measurement_line(trial: ProfileTrial, entry: Measurement) -> str:
    settings = trial.spec.settings
    config = "; ".join(f"{part.name}: " * (len(settings) > 1) + formatting.settings(part) for part in settings)
    result = "; ".join(map(_result, entry.models))
    failure = f": {entry.failure.reason}: {entry.failure.message}".partition("\n")[0] if entry.failure else ""
    check = f" | {entry.check} check" if entry.check else ""
    return f"{entry.index:4}  {'baseline' if trial.spec.baseline else config} | {result}{check}{failure}"


def ending(record: Record) -> str:
    """The outcome, each gain with its interval, and what this run changed in the configs."""
    job = record.job
    found = studies(record)
    improved = [study for study in found if study.results and study.results[0].outcome is Outcome.IMPROVED]
    lines = [state(job), *(f"{study.search.model}: {summary.verdict(job, study)}" for study in improved)]
    for study in found:
        lines += [f"{study.search.model}: {said}"] if (said := summary.passed_gate(study)) else []
        lines += [f"{name}: Sent: {words}" for name, words in summary.sent(study)]
        lines += [f"{study.search.model}: Checks: {made}."] if (made := checks.in_a_line(study)) else []
        lines += ["", tables.plain(table)] if (table := capacity.table(study)) else []
    with suppress(NothingToReport):
        if has_own_result(job) and (changes := diff.config_diff(record)):
            lines += ["", changes.removesuffix("\n")]
    return formatting.printable("\n".join(lines)) + "\n"


def comparison_ending(comparison: ProfileComparison) -> str:
    notes = (f"{name}: {text}" for name, text in (*ranking.setbacks(comparison), *ranking.doubts(comparison)))
    lead = f"{ranking.verdict(comparison)} {ranking.saving(comparison)}".strip()
    blocks = (lead, tables.plain(ranking.table(comparison)) if comparison.status.ranking else "", "\n".join(notes))
    return formatting.printable("\n\n".join(filter(None, blocks))) + "\n"


def _result(model: ModelMeasurement) -> str:
    load, readings = formatting.named_loads([model]), to_readings(model.metrics or {})
    if not readings:
        return load
    if Metric.TOKEN_THROUGHPUT in readings:
        shown = (metric for metric in tables.OF_AN_LLM if metric in readings)
        return f"{load} | " + ", ".join(f"{formatting.name(m).lower()} {show(m, readings[m])}" for m in shown)
    throughput, p99 = (show(metric, readings[metric]) for metric in (Metric.THROUGHPUT, Metric.LATENCY_P99))
    return f"{load} | {throughput}, p99 {p99}"
