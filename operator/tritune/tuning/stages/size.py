"""Turn the rates that the winner and the baseline sustain into replicas and a cost, if the job asks for a capacity."""

from collections.abc import Sequence
from dataclasses import replace

from tritune.api.goals import Capacity, Objective
from tritune.api.knobs import ARRIVALS, RateKnob
from tritune.api.metrics import Metric
from tritune.api.reasons import Reason
from tritune.api.results import Note
from tritune.api.status import CapacityResult, ModelResult, Outcome
from tritune.search.problem import Point, Target
from tritune.search.ranking import meets_constraints
from tritune.search.steps import Estimate, Verdict
from tritune.tuning import capacity
from tritune.tuning.context import Context
from tritune.tuning.preflight import axes
from tritune.tuning.records import results
from tritune.tuning.records.results import Findings
from tritune.tuning.stages.search import best_load, load_problem


async def size(context: Context) -> None:
    asked = list(filter(None, map(context.job.spec.capacity_of, context.models.values())))
    if not asked:
        return
    winner = context.winner
    workload, findings, own = context.workload, context.findings, context.workload.problem.baseline
    plans = {winner.point.candidate: await _plans(context, winner.point, winner, asked)}
    if own not in plans and not context.job.spec.result_only:
        # A baseline that did not achieve a fixed rate has no figures, yet sustains a lower one.
        confirmed = context.verdict.baseline
        point = confirmed.point if confirmed else context.baseline_under(winner.point.load)
        plans[own] = await _plans(context, point, confirmed, asked)
    ours = plans[winner.point.candidate]
    await context.progress.warn([ours] if isinstance(ours, Note) else [], first=True)
    gap = next((each.message for each in plans.values() if isinstance(each, Note)), "")
    baseline = _with(findings.baseline or results.of_configs(own, workload, context.trials), plans.get(own))
    best, winners = [], _with(findings.best, ours)
    for after, before, wanted, target in zip(winners, baseline, asked, workload.problem.targets, strict=True):
        words = capacity.in_words(after, before if len(plans) > 1 else None, wanted, target.random_arrivals)
        best.append(after.model_copy(update={"message": " ".join(filter(None, (after.message, words, gap)))}))
    context.findings = Findings(tuple(best), baseline)
    context.record_spending()


async def _plans(
    context: Context, point: Point, confirmed: Estimate | None, asked: Sequence[Capacity]
) -> list[CapacityResult] | Note:
    """Or why there are none. Nothing is measured if the job has already confirmed the config at its highest rate."""
    problem = context.workload.problem
    is_at_its_highest = problem.seeks_a_rate and all(map(_takes_any_rate, problem.targets))
    if not (is_at_its_highest and confirmed and meets_constraints(problem, confirmed.readings)):
        sizing = load_problem(problem, point, map(_for_a_capacity, problem.targets))
        message = f"Measuring the rate that {context.progress.label} sustains."
        verdict = await best_load(context, sizing, "Capacity", Reason.SIZING, message)
        if verdict.outcome is not Outcome.KEPT_BASELINE or (confirmed := verdict.best) is None:
            return _why_none(context, point, verdict)
        entries = context.trials.at(confirmed.point)
        await context.progress.warn(note for entry in entries for note in entry.warnings or ())
    limit = results.limit_of_the_generator(confirmed.point, context.trials)
    await context.progress.warn([limit] if limit else [])
    return capacity.plan(confirmed, asked, gpus=max(1, problem.gpus), at_least=bool(limit))


def _why_none(context: Context, point: Point, verdict: Verdict) -> Note:
    config = "this config" if point.candidate == context.winner.point.candidate else "the baseline"
    arrivals = ARRIVALS[context.workload.problem.targets[0].random_arrivals]
    if verdict.outcome is Outcome.CONSTRAINTS_NOT_MET:
        message = f"With {config}, no rate of {arrivals} keeps the latency limits of {context.progress.label}."
        return Note(reason=Reason.NO_CAPACITY, message=message)
    message = f"The rate that {context.progress.label} sustains with {config} is not known. {verdict.message}"
    return Note(reason=Reason.UNKNOWN_CAPACITY, message=message)


def _for_a_capacity(target: Target) -> Target:
    return replace(
        target,
        objectives=(Objective(metric=Metric.THROUGHPUT),),
        constraints=tuple(bound for bound in target.constraints if bound.limits_latency),
        rates=axes.rates(RateKnob(), target.random_arrivals),
    )


def _takes_any_rate(target: Target) -> bool:
    """Whether it gets random arrivals, with no cap on their rate."""
    rates, any_rate = target.rates, _for_a_capacity(target)
    is_free = rates and not rates.axis.listed and rates.axis.values[-1] == any_rate.levels.values[-1]
    return bool(is_free and target.arrivals == any_rate.arrivals)


def _with(models: Sequence[ModelResult], plans: list[CapacityResult] | Note | None) -> tuple[ModelResult, ...]:
    if not isinstance(plans, list):
        return tuple(models)
    return tuple(model.model_copy(update={"capacity": plan}) for model, plan in zip(models, plans, strict=True))
