"""The baseline and the winner side by side, and what each change contributed."""

from tritune.api.metrics import Metric, Readings, to_readings
from tritune.report import formatting
from tritune.report.analysis import history
from tritune.report.analysis.study import BASELINE, WINNER, ConfigRecord, Study
from tritune.report.sections.tables import OF_AN_LLM, Table, present
from tritune.search.steps import Observation

_SIDE_BY_SIDE = (
    *(Metric.THROUGHPUT, Metric.LATENCY_P50, Metric.LATENCY_P99),
    *(Metric.QUEUE_TIME, Metric.COMPUTE_TIME, Metric.MEAN_BATCH_SIZE),
)
_OF_A_STEP = (Metric.THROUGHPUT, Metric.LATENCY_P99)


def before_and_after(study: Study) -> Table | None:
    """The winner twice, since its own load is heavier, and would make it seem the slower one."""
    lead, own = study.lead, study.baseline
    if not (lead and lead.best and own and own.best and lead is not own):
        return None
    columns = {BASELINE.capitalize(): (own, own.best)}
    same = [result.same_traffic for result in study.results if result.same_traffic]
    if same and own.best.point.load != lead.best.point.load:
        columns[f"{WINNER.capitalize()}, same traffic"] = lead, history.summarised(lead.settings, same)
    columns[f"{lead.roles[0].capitalize()}, at its best"] = lead, lead.best
    kind, rows = formatting.load_kind(own.best.point.load).capitalize(), []
    for index, target in enumerate(study.goal.targets):
        whose = f"{target.name}: " * (len(study.goal.targets) > 1)
        figures = [_with_queue(config, seen, index) for config, seen in columns.values()]
        rows.append([whose + kind, *(formatting.load(seen.point.load[index]) for _, seen in columns.values())])
        for metric in present((*OF_AN_LLM, Metric.TOKEN_GAP_P99, Metric.GOODPUT, *_SIDE_BY_SIDE), figures):
            rows.append(
                [whose + formatting.heading(metric), *(formatting.number(each.get(metric)) for each in figures)]
            )
    return Table(["", *columns], rows, 1)


def _with_queue(config: ConfigRecord, seen: Observation, target: int) -> Readings:
    measured = next((load for load in config.loads if load.point == seen.point), None)
    entries = (
        entry for entry in config.measurements if history.summarised(config.settings, entry.models).point == seen.point
    )
    members = config.members(measured, target) if measured else history.members_of(e.models[target] for e in entries)
    return history.with_members_queue(seen, target, members.values())


def contributions(study: Study) -> Table | None:
    if not (study.results and (steps := study.search.contributions)):
        return None
    shown = OF_AN_LLM if study.is_llm else _OF_A_STEP
    rows = [
        [
            step.change.replace("; ", "\n") + "\n(breaks a constraint)" * (not step.meets_constraints),
            f"{step.gain:.2f}x",
            "\n".join(map(formatting.load, step.models)),
            *(
                "\n".join(formatting.number(to_readings(m.metrics).get(metric)) for m in step.models)
                for metric in shown
            ),
        ]
        for step in steps
    ]
    kind = formatting.load_kind(steps[0].models).capitalize()
    return Table(["Change", "Gain", kind, *map(formatting.heading, shown)], rows, 1)


def caption(study: Study) -> str:
    said = "Each change is made on top of those above it, and shown at the best load at which it was measured."
    closed = " These were measured at a concurrency, so their product is not the gain at a request rate."
    return said + closed * study.goal.has_several_rates
