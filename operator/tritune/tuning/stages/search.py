"""Measure the points that the search asks for."""

from tritune.api.reasons import Reason
from tritune.search.steps import Measure
from tritune.tuning.context import Context, Next
from tritune.tuning.measurement.windows import Effort


async def search(context: Context) -> Next:
    has_used_the_server = not any(seen.confirming for seen in context.trials.history())
    while isinstance(step := await context.next_step(), Measure):
        await context.announce(Reason.SEARCHING, f"Trying other configs for {context.progress.label}.")
        await context.measure(step.point, "Search", Effort.SEARCH)
        has_used_the_server = True
    if has_used_the_server:  # confirming needs a new one
        context.session.start_afresh()
    return Next.STAGE
