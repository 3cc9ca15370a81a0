"""Measure what sharing a server does to its models, if the job asks for it."""

from tritune.api.metrics import Metric, to_readings
from tritune.api.reasons import Reason
from tritune.api.status import BesideOverload, LoadFigures, Outcome, SharingResult
from tritune.api.trial import Measurement
from tritune.search.problem import Point, Problem
from tritune.search.ranking import bounds
from tritune.tuning.context import Context
from tritune.tuning.measurement.windows import Effort
from tritune.tuning.records.observations import load_of, readings_of
from tritune.tuning.verification.loads import overloaded
from tritune.tuning.verification.soak import soak_seconds
from tritune.tuning.wording import against_limit

OVERLOADED_IN_TURN = 2
"""The models whose full batches take longest. With two, each model is seen beside an overload."""


async def share(context: Context) -> None:
    if (asked := context.job.spec.verification.sharing) is None:
        return
    problem, winner, label = context.workload.problem, context.winner.point, context.progress.label
    await context.announce(Reason.VERIFYING, f"Measuring {label} with every batch full.")
    crowded = await context.ensure(context.measurer.sender.fitted(overloaded(problem, winner)), "Sharing")
    if crowded.failure:
        message = f"With every batch full, it fails. {crowded.failure.message}"
        context.findings = context.findings.withheld(Outcome.FAILED, crowded.failure.reason, message)
        return
    others = []
    for other in asked.other_loads or ():
        await context.announce(Reason.VERIFYING, f"Measuring {label} at other rates.")
        load = tuple(traffic.at(rate) for traffic, rate in zip(winner.load, other.request_rates, strict=True))
        point = Point(winner.candidate, load)
        others.append(await context.ensure(point, "Sharing", Effort.SETTLE, soak_seconds(context)))
        if breach := _breach(problem, others[-1]):
            rates, unmet = ", ".join(f"{each.in_words} to {each.name}" for each in load), Outcome.CONSTRAINTS_NOT_MET
            context.findings = context.findings.withheld(unmet, unmet, f"At {rates}: {breach}")
            return
    overloads = await _overloads(context, winner, crowded) if len(winner.load) > 1 else {}

    def result(place: int) -> SharingResult:
        loads = (entry.models[place] for entry in others)
        return SharingResult(
            full_batches=crowded.models[place].metrics or {},
            other_loads=tuple(LoadFigures(**own.model_dump(include=set(LoadFigures.model_fields))) for own in loads),
            beside_overload=tuple(
                BesideOverload(of=name, metrics=entry.models[place].metrics, failure=entry.failure)
                for name, entry in overloads.items()
                if name != winner.load[place].name
            ),
        )

    context.findings = context.findings.updated({"sharing": result(place)} for place in range(len(winner.load)))


async def _overloads(context: Context, winner: Point, crowded: Measurement) -> dict[str, Measurement]:
    """By the model that had full batches and a queue, while the others had their usual load."""
    found = {}
    slowest = sorted(crowded.models, key=lambda model: -to_readings(model.metrics or {}).get(Metric.COMPUTE_TIME, 0))
    for name in (model.name for model in slowest[:OVERLOADED_IN_TURN]):
        await context.announce(Reason.VERIFYING, f"Measuring what an overload of {name} does to the other models.")
        pairs = zip(load_of(crowded), winner.load, strict=True)
        load = tuple(full if full.name == name else usual for full, usual in pairs)
        found[name] = await context.ensure(Point(winner.candidate, load), "Sharing")
    return found


def _breach(problem: Problem, entry: Measurement) -> str:
    if entry.failure:
        return entry.failure.message
    readings = readings_of(entry)
    broken = (bound for bound in bounds(problem) if bound.is_upper and bound.violation(readings) > 0)
    return " ".join(f"{against_limit(problem, bound, readings)}." for bound in broken)
