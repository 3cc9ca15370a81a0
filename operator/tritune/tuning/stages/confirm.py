"""Measure the winner and the baseline again, until the search has its verdict."""

from tritune.api.reasons import Reason
from tritune.search.steps import Confirm, Verdict
from tritune.tuning.context import Context, Next
from tritune.tuning.measurement.windows import Effort


async def confirm(context: Context) -> Next:
    message = f"Measuring the winner and the baseline of {context.progress.label} again."
    while isinstance(step := await context.next_step(), Confirm):
        await context.announce(Reason.CONFIRMING, message)
        await context.measure(step.point, "Confirm", Effort.to_confirm(step.point))
    if not isinstance(step, Verdict):
        return Next.SEARCH
    context.verdict = step
    return Next.STAGE
