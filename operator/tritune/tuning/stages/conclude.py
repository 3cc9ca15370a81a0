"""Turn the verdict into the result that the status shows, with its warnings."""

from collections.abc import Iterable, Iterator, Sequence

from tritune.api.metrics import Metric
from tritune.api.reasons import Failure, Reason
from tritune.api.results import Note
from tritune.api.trial import Measurement
from tritune.search.problem import Candidate, Problem
from tritune.search.steps import Observation
from tritune.triton import backends
from tritune.triton import config as configs
from tritune.triton.config import ModelConfig
from tritune.tuning.context import Context
from tritune.tuning.records import results
from tritune.tuning.records.trial_history import TrialHistory
from tritune.tuning.workload import Workload

_FAILURES = (Reason.INFERENCE_FAILED, Reason.SERVER_CRASHED, Reason.GPU_OUT_OF_MEMORY, Reason.HOST_OUT_OF_MEMORY)
_LOWER_THE_RATE = "space.requestRate is the rate of one replica: lower it, or leave it out to find the highest."
STANDING_QUEUE = 1.5
"""A request that waits this many batch times was left behind by a batch."""
SMALL = 0.5
"""A batch is small under this share of its limit, or if requests have the same shape less often than this."""


async def conclude(context: Context) -> None:
    verdict, trials = context.verdict, context.trials
    await trials.close(verdict.pruned)
    cap = context.meter.reached(context.searched) if verdict.stopped.reason == Reason.BUDGET_SPENT else None
    pruned = sum(len(entry.loads) for entry in verdict.pruned) or None
    context.progress.record(stopped=cap or verdict.stopped, pruned=pruned)
    if verdict.best is None:
        failure = trials.last_failure() or Note(reason=Reason.INTERNAL_ERROR, message=verdict.message)
        message = f"Nothing could be measured. {failure.message}"
        if [seen.fell_behind for seen in trials.history() if seen.failed][-1:] == [True]:
            message = f"No config kept up. In the last try, {failure.message} {_LOWER_THE_RATE}"
        raise Failure(Reason(failure.reason), message)
    workload, winner = context.workload, verdict.best.point.candidate
    checks = trials.checks(winner).values()
    shapes = dict(unequal_shapes(workload, trials.history(), workload.configs(winner)))
    context.progress.record(safer_under_overload=verdict.is_safer or None, unequal_shapes=shapes or None)
    await context.progress.warn(
        [
            *(Note(reason=check.reason, message=check.message) for check in checks if check.reason),
            *results.rejection_warnings(results.rejections(trials)),
            *([cap] if cap else []),
            *verdict.warnings,
            *filter(None, [results.limit_of_the_generator(verdict.best.point, trials)]),
            *_server_wide(workload.problem, winner),
            *(Note(reason=Reason.UNEQUAL_SHAPES, message=message) for message in shapes.values()),
            *_doubts(trials, [each.point.candidate for each in (verdict.best, verdict.baseline) if each]),
        ]
    )
    context.findings = results.of_verdict(verdict, verdict.best, context.workload, trials)
    if context.published:
        context.findings = context.published.marked(context.findings)


def _server_wide(problem: Problem, winner: Candidate) -> Iterable[Note]:
    for config, settings in zip(problem.configs, winner, strict=True):
        for field in (field for field in settings.fields if field.path in config.server_wide_fields):
            message = (
                f"{field.path} of {settings.name!r} holds for every model of that backend on the server, and the first "
                "value holds until Triton restarts. Deploy it with a restart, and check the server's other models."
            )
            yield Note(reason=Reason.SERVER_WIDE, message=message)


def _doubts(trials: TrialHistory, published: Sequence[Candidate]) -> Iterable[Note]:
    """One warning for each reason, from the published measurements and from failures. The winner is the first."""
    notes = {
        note.reason: note
        for candidate in published
        for entry in trials.of(candidate)
        for note in entry.warnings or ()
        if _is_published(entry) or note.reason in _FAILURES or (entry.failure and note.reason == entry.failure.reason)
    }
    # The winner has a figure if any of its readings has.
    readings = (entry for entry in trials.of(published[0]) if _is_published(entry) and not entry.failure)
    if any(all(note.reason != Reason.METRIC_UNAVAILABLE for note in entry.warnings or ()) for entry in readings):
        notes.pop(Reason.METRIC_UNAVAILABLE, None)
    return notes.values()


def _is_published(entry: Measurement) -> bool:
    return entry.stage == "Confirm" or entry.check == "Soak"


def unequal_shapes(
    workload: Workload, history: Sequence[Observation], winner: dict[str, ModelConfig]
) -> Iterator[tuple[str, str]]:
    """Each model whose batches stay small because its requests differ in shape, with the cause and the remedies."""
    for name, config in winner.items():
        rigid = [tensor.name for tensor in config.input if -1 in tensor.dims and not tensor.allow_ragged_batch]
        if not (rigid and config.max_batch_size) or configs.is_ensemble(config) or configs.is_sequence(config):
            continue
        seen = max(_held_back(name, history), default=None)
        if client := workload.clients.get(name):
            varying = {each: client.survey.varying[each] for each in rigid if each in client.survey.varying}
            if not varying or not (seen or client.survey.alike < SMALL):
                continue
            first, (fewest, most) = next(iter(varying.items()))
            cause = f"{first} has from {fewest:,} to {most:,} elements"
        elif seen:  # what a member is sent cannot be seen
            cause = f"{rigid[0]} can have any length"
        else:
            continue
        found = f"held {seen[1]:.2g} of {seen[0]} while requests queued" if seen else "will stay small"
        cause = f"Triton batches only equal shapes, and {cause}"
        yield name, f"The batches of {name!r} {found}: {cause}. {_remedies(config)}"


def _held_back(name: str, history: Sequence[Observation]) -> Iterator[tuple[int, float]]:
    """The limit and the mean batch, of each measurement in which neither the load nor the limit kept batches small."""
    for seen in history:
        called = {traffic.name: readings for traffic, readings in zip(seen.point.load, seen.readings, strict=False)}
        readings = called.get(name) or seen.members.get(name, {})
        batch, compute = readings.get(Metric.MEAN_BATCH_SIZE), readings.get(Metric.COMPUTE_TIME)
        if not (batch and compute) or readings.get(Metric.QUEUE_TIME, 0) < STANDING_QUEUE * compute:
            continue
        for settings in seen.point.candidate:
            if settings.name == name and settings.dynamic_batching and batch < SMALL * settings.batch_limit:
                yield settings.batch_limit, batch


def _remedies(config: ModelConfig) -> str:
    ragged = (
        "If the model's code takes requests of different shapes together, set allow_ragged_batch on the input, or "
        'try it with space.fields: [{path: input.allow_ragged_batch, values: ["true"]}].'
        if backends.backend_of(config) == "python"
        else "Ragged batching (allow_ragged_batch) needs a model that takes its rows end to end, with a batch_input."
    )
    return f"{ragged} Otherwise pad all requests to one length, or to the nearest of a few buckets."
