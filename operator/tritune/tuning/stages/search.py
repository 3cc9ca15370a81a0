"""Measure the points that the search asks for."""

from tritune.api.reasons import Reason
from tritune.search.steps import Measure
from tritune.tuning.context import Context, Next
from tritune.tuning.measurement.windows import Effort


async def search(context: Context) -> Next:
    while isinstance(step := await context.next_step(), Measure):
        await context.announce(Reason.SEARCHING, f"Trying other configs for {context.progress.label}.")
        await context.runner.run(step.point, "Search", Effort.SEARCH, context.trials.history())
    # Confirming needs a server that the search has not used.
    context.session.retire()
    return Next.STAGE
