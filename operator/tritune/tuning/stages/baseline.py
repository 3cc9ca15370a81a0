"""Measure the user's own config, until the search first turns to another."""

from tritune.api.reasons import Reason
from tritune.search.steps import Measure
from tritune.tuning.context import Context, Next
from tritune.tuning.measurement.windows import Effort


async def baseline(context: Context) -> Next:
    while isinstance(step := await context.next_step(), Measure):
        history = context.trials.history()
        if {step.point.candidate, *(seen.point.candidate for seen in history)} != {context.workload.problem.baseline}:
            break
        await context.announce(Reason.BASELINE, f"Measuring {context.progress.label} with its own config.")
        await context.measure(step.point, "Search", Effort.SEARCH)
    return Next.STAGE
