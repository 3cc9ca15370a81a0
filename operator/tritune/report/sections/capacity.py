"""The table of what the winner and the baseline sustain."""

from tritune.api.knobs import ARRIVALS
from tritune.api.metrics import Metric, to_readings
from tritune.api.spec import Spec
from tritune.api.status import CapacityResult
from tritune.report import formatting
from tritune.report.analysis.study import BASELINE, WINNER, Study
from tritune.report.sections.tables import Table

_HEADINGS = ("Sustains (/s)", "p99 (ms)", "Replicas", "Scale at (/s)", "Or in flight", "Cost per million")


def table(study: Study) -> Table | None:
    roles = {WINNER: study.results, BASELINE: study.baselines}
    if study.lead is study.baseline:
        roles = {f"{WINNER}, {BASELINE}": study.results}
    plans = [result.capacity for results in roles.values() for result in results if result.capacity]
    if not plans:
        return None
    colocated = len(study.models) > 1
    shown = len(_HEADINGS) - all(plan.cost_per_million is None for plan in plans)
    headings = [*_HEADINGS]
    if study.is_llm:
        headings[0], headings[-1] = "Sustains (requests/s)", "Cost per million tokens"
    rows = [
        [role, *[result.name] * colocated, *_figures(result.capacity)[:shown]]
        for role, results in roles.items()
        for result in results
    ]
    return Table(["Config", *["Model"] * colocated, *headings[:shown]], rows, 1 + colocated)


def caption(spec: Spec, study: Study) -> str:
    asked = filter(None, map(spec.capacity_of, study.models))
    rates = " + ".join(f"{own.target_rate:,.10g}/s" for own in asked if own.target_rate)
    arrivals = " and ".join(dict.fromkeys(ARRIVALS[spec.load_settings(m).random_arrivals] for m in study.models))
    replicas = f", and the replicas for {rates}" * bool(rates)
    return f"What one replica sustains under {arrivals} within the latency limits{replicas}."


def _figures(plan: CapacityResult | None) -> list[str]:
    if plan is None:
        return [formatting.ABSENT] * len(_HEADINGS)
    return [
        formatting.number(plan.sustained_rate),
        formatting.number(to_readings(plan.metrics).get(Metric.LATENCY_P99)),
        formatting.ABSENT if plan.replicas is None else f"{plan.replicas:,}",
        formatting.number(plan.autoscaler_target.rate),
        formatting.number(plan.autoscaler_target.requests_in_flight),
        formatting.ABSENT
        if plan.cost_per_million is None
        else f"{plan.cost_per_million_tokens or plan.cost_per_million:,.10g}",
    ]
