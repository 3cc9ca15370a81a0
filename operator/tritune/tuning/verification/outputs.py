"""The Outputs check: what follows from comparing the winner's answers with those of the user's own config."""

from tritune.api.reasons import Reason
from tritune.search.problem import Point
from tritune.tuning.context import Context
from tritune.tuning.verification.finding import Finding, RuledOut, skipped


async def check_outputs(context: Context, winner: Point) -> Finding:
    mode = context.job.spec.verification.outputs
    if mode == "Off":
        return skipped("spec.verify.outputs is Off.")
    found = await context.runner.attempt(winner, "Verify", "Outputs", lambda: context.outputs.compare(winner.candidate))
    if found is None:
        if context.is_ruled_out(winner.candidate):
            raise RuledOut
        return skipped("Its requests failed, as they do under your own config.")
    if found.check.result != "Failed":
        return Finding(
            found.check.result, found.check.message, Reason(found.check.reason) if found.check.reason else None
        )
    if mode == "Warn":
        return Finding("Failed", f"{found.check.message} spec.verify.outputs is Warn.", Reason.OUTPUT_MISMATCH)
    fix = "To accept the difference, raise spec.verify.outputTolerancePercent, or set spec.verify.outputs to Warn."
    return Finding("Failed", f"{found.check.message} {fix}", Reason.OUTPUT_MISMATCH, True, found.from_batch_size)
