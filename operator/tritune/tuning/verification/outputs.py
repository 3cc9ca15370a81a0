"""The Outputs check: what follows from comparing the winner's answers with those of the user's own config."""

from dataclasses import replace

from tritune.api.reasons import Reason
from tritune.search import space
from tritune.search.problem import Point
from tritune.tuning.context import Context
from tritune.tuning.outputs.checker import OutputComparison
from tritune.tuning.verification.finding import Finding, RuledOut, skipped


async def check_outputs(context: Context, winner: Point) -> Finding:
    mode = context.job.spec.verification.outputs
    if mode == "Off":
        return skipped("spec.verify.outputs is Off.")
    found = await context.runner.attempt(winner, "Verify", "Outputs", lambda: context.outputs.compare(winner.candidate))
    if found is None and context.is_ruled_out(winner.candidate):
        raise RuledOut
    await context.keep_answers(winner.candidate)
    if found is None or found.check.result != "Failed":
        finding = _as_found(found) if found else skipped("Its requests failed, as they do under your own config.")
        return finding if mode == "Warn" else _guarded(context, winner, finding, mixed=bool(found and found.mixed))
    if mode == "Warn":
        return Finding("Failed", f"{found.check.message} spec.verify.outputs is Warn.", Reason.OUTPUT_MISMATCH)
    fix = "To accept the difference, raise spec.verify.outputTolerancePercent, or set spec.verify.outputs to Warn."
    return Finding("Failed", f"{found.check.message} {fix}", Reason.OUTPUT_MISMATCH, True, found.from_batch_size)


def _as_found(found: OutputComparison) -> Finding:
    return Finding(found.check.result, found.check.message, Reason(found.check.reason) if found.check.reason else None)


def _guarded(context: Context, winner: Point, finding: Finding, *, mixed: bool) -> Finding:
    """A change that is known to alter the answers of some models needs evidence that it does not alter these."""
    problem, is_skipped = context.workload.problem, finding.result == "Skipped"
    lowers_precision = bool(space.options_set(problem, winner.candidate, "Precision"))
    if engine := context.workload.engine:
        return _of_an_llm(
            finding,
            [key for key in context.workload.engine_changes(winner.candidate) if not engine.engine.keeps_answers(key)],
        )
    fix = "Give real, varied requests in inputData, or set spec.verify.outputs to Warn to accept it unchecked."
    if lowers_precision and is_skipped:
        message = f"It lowers the precision, and its answers could not be compared. {finding.message} {fix}"
        return Finding("Failed", message, Reason.OUTPUT_MISMATCH, True)
    if space.declares_a_batch_dimension(problem, winner.candidate) and (is_skipped or not mixed):
        message = f"It declares a batch dimension, and nothing showed that rows stay apart. {finding.message} {fix}"
        return Finding("Failed", message, Reason.OUTPUT_MISMATCH, True, from_batch_size=2)
    plans = [client.inputs for client in context.workload.clients.values()]
    if lowers_precision and not all(plan.needs_files or any(entry.text for entry in plan.inputs) for plan in plans):
        doubt = (
            "It lowers the precision, and the requests were made up: real ones may differ more. Give some in inputData."
        )
        return replace(finding, message=f"{finding.message} {doubt}", reason=Reason.OUTPUT_MISMATCH)
    return finding


def _of_an_llm(finding: Finding, other_keys: list[str]) -> Finding:
    """`other_keys` are those of the winner's that are not known to keep the answers."""
    said = finding.message.replace(
        "No requests shared a batch.", "Each is the first few tokens, sent alone and in bursts."
    )
    if not other_keys:
        return replace(finding, message=said)
    keys = ", ".join(other_keys)
    if finding.result == "Skipped":
        fix = "Set spec.verify.outputs to Warn to accept it unchecked."
        message = f"It changes {keys}, and its answers could not be compared. {said} {fix}"
        return Finding("Failed", message, Reason.OUTPUT_MISMATCH, True)
    doubt = f"It changes {keys}, which may change longer answers. Run your own evaluation before you deploy it."
    return replace(finding, message=f"{said} {doubt}", reason=Reason.OUTPUT_MISMATCH)
