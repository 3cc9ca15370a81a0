"""Find the rates that the winner and the baseline sustain, if the job asks for a capacity."""

from collections.abc import Sequence

from tritune.api.goals import Capacity
from tritune.api.knobs import ARRIVALS
from tritune.api.reasons import Reason
from tritune.api.results import Note
from tritune.api.status import CapacityResult, ModelResult
from tritune.search.capacity.sizing import Size, Sizing
from tritune.search.problem import Candidate, Point
from tritune.tuning import capacity
from tritune.tuning.context import Context, Next
from tritune.tuning.measurement.windows import Effort
from tritune.tuning.records import results
from tritune.tuning.records.results import Findings


async def size(context: Context) -> Next:
    asked = list(filter(None, map(context.job.spec.capacity_of, context.models.values())))
    if not asked or context.verdict.best is None:
        return Next.STAGE
    context.session.start_afresh()
    workload, findings = context.workload, context.findings
    winner, own = context.verdict.best.point.candidate, workload.problem.baseline
    sized = (winner,) if context.job.spec.result_only else dict.fromkeys((winner, own))
    plans = {candidate: await _plans(context, candidate, asked) for candidate in sized}
    if plans[winner] is None:
        arrivals = ARRIVALS[workload.problem.targets[0].random_arrivals]
        message = f"No rate of {arrivals} keeps the latency limits of {', '.join(workload.clients)}."
        await context.progress.warn([Note(reason=Reason.NO_CAPACITY, message=message)])
    # A baseline that did not achieve a fixed rate has no figures, yet sustains a lower one.
    baseline = _with(findings.baseline or results.of_configs(own, workload, context.trials), plans.get(own))
    best = []
    parts = zip(_with(findings.best, plans[winner]), baseline, asked, workload.problem.targets, strict=True)
    for after, before, wanted, target in parts:
        words = capacity.in_words(after, before if len(plans) > 1 else None, wanted, target.random_arrivals)
        best.append(after.model_copy(update={"message": f"{after.message} {words}"}))
    context.findings = Findings(tuple(best), baseline)
    context.record_spending()
    return Next.STAGE


async def _plans(context: Context, candidate: Candidate, asked: Sequence[Capacity]) -> list[CapacityResult] | None:
    problem, history = context.workload.problem, context.trials.history()
    sizing = Sizing(problem, candidate, [own.target_rate or 1 for own in asked], history)
    while isinstance(step := sizing.next_step(sizings := context.trials.of_stage(candidate, "Capacity")), Size):
        await context.announce(Reason.SIZING, f"Measuring the rate that {context.progress.label} sustains.")
        effort = Effort.SETTLE if step.long else Effort.SEARCH
        await context.measure(step.point, "Capacity", effort, also_known=sizings)
    # The server may sustain more than perf_analyzer could send.
    if step.above and step.above.failed:
        await _pass_on_doubts(context, step.above.point)
    if step.sustained is None:
        return None
    await _pass_on_doubts(context, step.sustained.point)
    return capacity.plan(step.sustained, asked, gpus=max(1, problem.gpus))


async def _pass_on_doubts(context: Context, point: Point) -> None:
    """Those of its last reading."""
    rates = [traffic.request_rate for traffic in point.load]
    *_, last = (
        entry
        for candidate, entry in context.trials.of_this_run()
        if candidate == point.candidate and [model.request_rate for model in entry.models] == rates
    )
    await context.progress.warn(last.warnings or ())


def _with(models: Sequence[ModelResult], plans: Sequence[CapacityResult] | None) -> tuple[ModelResult, ...]:
    if plans is None:
        return tuple(models)
    return tuple(model.model_copy(update={"capacity": plan}) for model, plan in zip(models, plans, strict=True))
