"""Compare the result with the last good one, if the job has a gate."""

from tritune.tuning.context import Context, Next
from tritune.tuning.records import results


async def gate(context: Context) -> Next:
    best, reference = context.verdict.best, context.reference
    result = reference.judge(context.workload.problem, best.readings) if reference and best else None
    context.progress.record(gate=result)
    if result is None or result.passed:
        return Next.STAGE
    context.findings = results.regressed(context.findings, result)
    return Next.END
