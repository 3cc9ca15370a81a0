"""Each pair's row, with its cost and why it cannot win, and the comparison's status from those rows."""

import math
from collections.abc import Iterator, Mapping, Sequence
from datetime import datetime

from tritune.api.comparison import ComparisonSpec, ComparisonStatus, ProfileComparison, Row
from tritune.api.job import ProfileJob
from tritune.api.metrics import Metric, to_readings
from tritune.api.reasons import Reason
from tritune.api.results import Note
from tritune.api.status import Phase
from tritune.fleet.comparison import answers
from tritune.fleet.comparison.answers import KeptAnswers, KeptConfig
from tritune.fleet.comparison.pairs import Jobs, Pair, given_up, has_ended, is_done, is_seen, stuck_since
from tritune.report.comparison import cost_of, name_of
from tritune.tuning.capacity import HOURS_A_MONTH, cost_per_million, four_digits
from tritune.tuning.outputs import words
from tritune.tuning.records.progress import MAX_WARNINGS, total_spent
from tritune.tuning.records.status import with_state

_MOST_CHARACTERS = 1000

Fields = dict[str, object]


def rows_of(
    comparison: ProfileComparison, pairs: Sequence[Pair], jobs: Jobs, kept: Mapping[str, KeptAnswers], now: datetime
) -> list[Row]:
    """In the order of `pairs`. `kept` has the answers of each job that has ended."""
    spec, last = comparison.spec, {row.job: row for row in comparison.status.ranking or ()}
    first = [pair for pair in pairs if pair.variant == spec.variants[0]]
    heard = (kept.get(pair.job, KeptAnswers()).baseline for pair in first if has_ended(pair.current(jobs)))
    reference = max(heard, key=lambda side: (bool(side.excerpt), bool(side.config)), default=KeptConfig())
    is_locked = any(kept.get(pair.job, KeptAnswers()).is_locked for pair in pairs)
    has_reference = bool(reference.excerpt if _is_checked(spec) else reference.config)
    awaits_reference = not has_reference and not all(is_done(pair, jobs) for pair in first)
    rows = []
    for pair in pairs:
        job, fields = pair.current(jobs), Fields(hardware=pair.hardware.name, variant=pair.variant.name, job=pair.job)
        if not (job and has_ended(job)):
            fields |= _unfinished(job) | {"stuck_since": job and stuck_since(job, jobs, last.get(pair.job), now)}
        elif job.status.phase is not Phase.SUCCEEDED:
            fields |= _said(str(job.status.reason), job.status.message or "")
        elif (costs := _costs(spec, pair, job)) is None:
            fields |= _without_a_capacity(job)
        elif awaits_reference and pair not in first:
            fields |= costs | _said(Reason.AWAITING_REFERENCE, f"It waits for the answers of {spec.variants[0].name}.")
        elif is_locked and (was := last.get(pair.job)) and was.sustained_rate and all(is_done(p, jobs) for p in pairs):
            # The answers can no longer be opened, so the earlier verdict stands.
            fields |= costs | was.model_dump(include={"reason", "message", "output_error_percent"})
        else:
            winner = kept.get(pair.job, KeptAnswers()).winner
            fields |= costs | _answers(spec, pair, job, reference, winner) | _refusals(spec, pair, reference, winner)
        rows.append(Row.model_validate(fields))
    return rows


def _said(reason: str | None, message: str) -> Fields:
    is_long = len(message) > _MOST_CHARACTERS
    return {"reason": reason, "message": f"{message[:_MOST_CHARACTERS]}..." if is_long else message}


def _unfinished(job: ProfileJob | None) -> Fields:
    """A running job's message is left out, since it changes with every step."""
    if job is None:
        return _said(Reason.QUEUED, "It waits for its turn among the pairs.")
    if note := given_up(job):
        return _said(note.reason, f"{note.message} To try it again, delete the job {job.metadata.name}.")
    if not is_seen(job) or job.status.phase is Phase.RUNNING:
        return {"reason": job.status.reason if is_seen(job) else Reason.STARTING}
    return _said(job.status.reason, job.status.message or "")


def _without_a_capacity(job: ProfileJob) -> Fields:
    """A search that settled nothing does not rule its pair out."""
    if doubt := next((note for note in job.status.warnings or () if note.reason == Reason.UNKNOWN_CAPACITY), None):
        return _said(doubt.reason, doubt.message)
    return _said(Reason.NO_CAPACITY, "No rate of random arrivals keeps the latency limits.")


def _costs(spec: ComparisonSpec, pair: Pair, job: ProfileJob) -> Fields | None:
    best = job.status.best
    if best is None or (capacity := best.models[0].capacity) is None:
        return None
    server = next((search.server for search in job.status.searches or () if search.server), None)
    hourly, target = pair.hardware.gpu_hour_price * max(server.gpus if server else 0, 1), spec.capacity.target_rate
    replicas = math.ceil(target / capacity.sustained_rate) if target else None
    per_million = cost_per_million(hourly * (replicas or 1), target or capacity.sustained_rate)
    tokens = to_readings(capacity.metrics).get(Metric.OUTPUT_TOKENS)
    return {
        "cost_per_million": four_digits(per_million),
        "cost_per_million_tokens": tokens and four_digits(per_million / tokens),
        "replicas": replicas,
        "monthly_cost": replicas and round(hourly * replicas * HOURS_A_MONTH, 2),
        "sustained_rate": capacity.sustained_rate,
        "metrics": capacity.metrics,
        "config_map": best.config_map,
    }


def _is_checked(spec: ComparisonSpec) -> bool:
    return spec.template.spec.verification.outputs != "Off"


def _answers(spec: ComparisonSpec, pair: Pair, job: ProfileJob, reference: KeptConfig, own: KeptConfig) -> Fields:
    """The winner's are held against those of the first variant's own config, so that two small errors cannot add up."""
    verify, first, error = spec.template.spec.verification, spec.variants[0], Fields()
    if not _is_checked(spec):
        return {}
    reason, fix = Reason.NO_REFERENCE, "To accept that, set verify.outputs to Warn."
    said = f"Its answers could not be compared with those of {first.name}."
    if reference.excerpt and own.excerpt:
        is_llm = bool(pair.spec.models[0].llm)
        verdict = answers.compare(reference.excerpt, own.excerpt, verify.output_tolerance_percent, of_an_llm=is_llm)
        made = (check for model in (job.status.best.models if job.status.best else ()) for check in model.checks or ())
        failed = next((check for check in made if (check.name, check.result) == ("Outputs", "Failed")), None)
        if verdict.faults:
            reason, fix = Reason.OUTPUT_MISMATCH, words.remedy([verdict], "verify")
            said = f"Its answers differ from those of {first.name}. {words.faults(verdict, where=False)}"
        elif failed and pair.variant != first:
            reason, said = Reason.OUTPUT_MISMATCH, failed.message
        elif verdict.is_blind or not verdict.answers:
            said += f" {words.unseen(verdict)}"
        else:
            said = ""
        if verdict.answers and not verdict.is_blind:
            error = {"output_error_percent": four_digits(100 * verdict.error)}
    else:
        said += f" {'Its winner' if reference.excerpt else first.name} gave none to compare."
    if not said or (reason is Reason.NO_REFERENCE and pair.variant == first):
        return error
    if verify.outputs == "Warn":
        return error | _said(None, f"{said} verify.outputs is Warn.")
    return error | _said(reason, f"{said} {fix}")


def _refusals(spec: ComparisonSpec, pair: Pair, reference: KeptConfig, own: KeptConfig) -> Fields:
    """The first variant is left out, since its own job makes the Requests check."""
    if pair.variant == spec.variants[0] or not (reference.config and own.config):
        return {}
    found = " ".join(answers.refused(reference.config, own.config))
    return _said(Reason.REFUSES_REQUESTS, f"It cannot replace {spec.variants[0].name}. {found}") if found else {}


_MISSES = (Reason.CONSTRAINTS_NOT_MET, Reason.NO_CAPACITY, Reason.OUTPUT_MISMATCH, Reason.REFUSES_REQUESTS)
"""These pairs were measured and ruled out. A pair with any other reason was not judged, and may be cheaper."""
_AS_CHEAP = 1.07
"""A sustained rate, and so a cost, is known to about this factor."""
_DOUBTS = (Reason.BUDGET_SPENT, Reason.CLIENT_LIMITED, Reason.SHARED_GPU, Reason.BUSY_NODE, Reason.THROTTLED)
"""A job's warnings that may have made its pair look more expensive than it is."""


def status_of(
    comparison: ProfileComparison, pairs: Sequence[Pair], jobs: Jobs, rows: Sequence[Row]
) -> ComparisonStatus:
    generation = comparison.metadata.generation
    # Of two that cost the same, the one with more room to grow is first.
    ranking = sorted(rows, key=lambda row: (row.reason is not None, cost_of(row), -(row.sustained_rate or 0)))
    last = comparison.status
    if last.phase and last.phase.finished and (last.observed_generation, last.ranking) == (generation, tuple(ranking)):
        return last  # an upgrade rewrites no result
    done = sum(is_done(pair, jobs) for pair in pairs)
    ended = [job for pair in pairs if (job := pair.current(jobs)) and has_ended(job)]
    if done == len(pairs):
        phase, note = _ending(comparison.spec, ranking)
    else:
        phase, note = _under_way(comparison.spec, pairs, jobs, rows)
    status = ComparisonStatus(
        conditions=comparison.status.conditions,
        progress=f"{done}/{len(pairs)} pairs",
        spent=total_spent([job.status.spent for job in ended if job.status.spent]),
        warnings=tuple(_warnings(comparison.spec, ranking, jobs))[:MAX_WARNINGS] or None if phase.finished else None,
        best=ranking[0] if phase is Phase.SUCCEEDED else None,
        ranking=tuple(ranking),
    )
    return with_state(status, generation=generation, phase=phase, reason=note.reason, message=note.message)


def _under_way(spec: ComparisonSpec, pairs: Sequence[Pair], jobs: Jobs, rows: Sequence[Row]) -> tuple[Phase, Note]:
    if spec.is_suspended:
        message = "The pairs are paused. Set spec.suspend to false to go on."
        return Phase.SUSPENDED, Note(reason=Reason.SUSPENDED, message=message)
    left = [(pair.current(jobs), row) for pair, row in zip(pairs, rows, strict=True) if not is_done(pair, jobs)]
    if running := [name_of(row) for job, row in left if job and job.status.phase is Phase.RUNNING]:
        return Phase.RUNNING, Note(reason=Reason.COMPARING, message=f"Tuning {', '.join(running)}.")
    row = next((row for job, row in left if job), left[0][1])
    message = f"{name_of(row)}: {row.message or 'Its job is starting.'}"
    return Phase.PENDING, Note(reason=row.reason or Reason.STARTING, message=message)


def _ending(spec: ComparisonSpec, ranking: Sequence[Row]) -> tuple[Phase, Note]:
    best, unknown = ranking[0], [row for row in ranking if row.reason and row.reason not in _MISSES]
    if best.reason:
        row = (unknown or ranking)[0]
        message = f"No pair can win. {name_of(row)}: {row.message}"
        phase = Phase.FAILED if unknown else Phase.CONSTRAINTS_NOT_MET
        return phase, Note(reason=str(row.reason) if unknown else Reason.CONSTRAINTS_NOT_MET, message=message)
    unit = "tokens" if best.cost_per_million_tokens else "inferences"
    message = f"The cheapest is {name_of(best)}, at {cost_of(best):.3g} for a million {unit}."
    if best.replicas:
        replicas = f"{best.replicas} replicas" if best.replicas > 1 else "1 replica"
        message += f" {spec.capacity.target_rate:.10g}/s needs {replicas}, for {best.monthly_cost:,.0f} a month."
    if close := [name_of(row) for row in ranking[1:] if not row.reason and cost_of(row) <= _AS_CHEAP * cost_of(best)]:
        message += f" Within what the measurements can tell, {' and '.join(close[:3])} may cost as little."
    if unknown:
        message += f" {len(unknown)} of the {len(ranking)} pairs could not be judged, and may be cheaper."
    return Phase.SUCCEEDED, Note(reason=Reason.RANKED, message=message)


def _warnings(spec: ComparisonSpec, ranking: Sequence[Row], jobs: Jobs) -> Iterator[Note]:
    """The winner's own come first, so that no limit cuts them off."""
    winner = ranking[0]
    for note in (jobs[winner.job].status.warnings or ()) if winner.job in jobs else ():
        yield Note(reason=note.reason, message=f"{name_of(winner)}: {note.message}")
    if spec.template.spec.verification.outputs == "Off" and len(spec.variants) > 1:
        yield Note(reason=Reason.IGNORED, message="verify.outputs is Off, so the variants' answers were not compared.")
    for row in ranking:
        if row.message and row.reason not in _MISSES:
            yield Note(reason=row.reason or Reason.OUTPUT_MISMATCH, message=f"{name_of(row)}: {row.message}")
    for row in (row for row in ranking[1:] if row.job in jobs):
        for note in jobs[row.job].status.warnings or ():
            if note.reason in (*_DOUBTS, Reason.DEGRADES):
                yield Note(reason=note.reason, message=f"{name_of(row)}: {note.message}")
    results = (best.models for row in ranking if row.job in jobs and (best := jobs[row.job].status.best))
    if sent := next((each.sent for own in results for each in own if each.sent and each.sent.made_up), None):
        doubt = "Real inputs may give other costs, and other errors between the variants. Give some in the template."
        yield Note(reason=Reason.MADE_UP_INPUTS, message=f"{sent.description} {doubt}")
