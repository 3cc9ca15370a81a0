"""Turn the verdict into the result that the status shows, with its warnings."""

from tritune.api.reasons import Failure, Reason
from tritune.api.results import Note
from tritune.api.status import Outcome
from tritune.tuning.context import Context, Next
from tritune.tuning.records import results


async def conclude(context: Context) -> Next:
    verdict, trials = context.verdict, context.trials
    await trials.close(verdict.pruned)
    cap = context.meter.reached(context.searched) if verdict.stopped.reason == Reason.BUDGET_SPENT else None
    pruned = sum(len(entry.loads) for entry in verdict.pruned) or None
    context.progress.record(stopped=cap or verdict.stopped, pruned=pruned)
    if verdict.best is None:
        failure = trials.last_failure() or Note(reason=Reason.INTERNAL_ERROR, message=verdict.message)
        raise Failure(Reason(failure.reason), f"Nothing could be measured. {failure.message}")
    published = [estimate.point.candidate for estimate in (verdict.best, verdict.baseline) if estimate]
    doubts = {
        note.reason: note
        for candidate, entry in trials.of_this_run()
        if entry.stage == "Confirm" and candidate in published
        for note in entry.warnings or ()
    }
    await context.progress.warn([*([cap] if cap else []), *verdict.warnings, *doubts.values()])
    context.findings = results.of_verdict(verdict, verdict.best, context.workload, trials)
    return Next.END if verdict.outcome is Outcome.CONSTRAINTS_NOT_MET else Next.STAGE
