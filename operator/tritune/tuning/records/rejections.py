"""The configs that were ruled out, as the status lists them."""

from tritune.api.reasons import Reason
from tritune.api.results import Note, engine_keys
from tritune.api.status import Rejection
from tritune.api.trial import AFTER_THE_VERDICT
from tritune.search.problem import Candidate
from tritune.tuning.records.trial_history import TrialHistory

MOST_REJECTIONS = 10
_MOST_CHARACTERS = 1000
_OF_A_CHECK = (Reason.OUTPUT_MISMATCH, Reason.SLOW_AT_LIGHT_LOAD, Reason.SLOW_UNDER_OVERLOAD, Reason.DEGRADES)


def rejections(trials: TrialHistory) -> list[Rejection]:
    """Those that failed a check first, and then the latest."""
    observations, found = trials.observations(), []
    for candidate, status in observations.trials.items():
        failures = (e for e in reversed(status.measurements) if observations.rules_out_the_config(candidate, e))
        if check := next(observations.rejecting_checks(candidate), None):
            why = {"reason": check.reason, "message": check.message, "check": check.name, "gain": check.gain}
            found.append((True, check.index, candidate, why))
        elif (
            entry := next((each for each in failures if each.stage not in AFTER_THE_VERDICT), None)
        ) and entry.failure:
            load = "" if entry.failure_scope == "Config" else f"At {entry.models[0].in_words}: "
            message = _cut(load + entry.failure.message)
            why = {"reason": entry.failure.reason, "message": message, "check": entry.check}
            found.append((entry.check is not None, entry.index, candidate, why))
    return [
        Rejection.model_validate({"trial": trials.name(candidate), "settings": candidate, **why})
        for *_, candidate, why in sorted(found, key=lambda each: each[:2], reverse=True)[:MOST_REJECTIONS]
    ]


def warnings(rejected: list[Rejection]) -> list[Note]:
    """One for each reason. A check's own reason is kept, since that is what a user would look for."""
    notes: dict[str, Note] = {}
    for each in rejected:
        is_of_a_check = each.reason in _OF_A_CHECK
        reason, lead = (each.reason, "") if is_of_a_check else (Reason.REJECTED, f" ({each.reason})")
        message = f"The config with {in_words(each.settings)} was rejected{lead}. {each.message}"
        notes.setdefault(each.reason, Note(reason=reason, message=message))
    return list(notes.values())


def in_words(candidate: Candidate) -> str:
    if keys := engine_keys(candidate):
        return keys
    return "; ".join(
        f"{f'{s.name}: ' * (len(candidate) > 1)}{s.instance_count} instance{'s' * (s.instance_count > 1)} and "
        + (f"batches of up to {s.batch_limit}" if s.dynamic_batching else f"max_batch_size {s.max_batch_size}")
        for s in candidate
    )


def _cut(message: str) -> str:
    return message if len(message) <= _MOST_CHARACTERS else f"{message[:_MOST_CHARACTERS]}..."
