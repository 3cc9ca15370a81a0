"""Whether a candidate gives the answers of the user's own config. Pure."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from tritune.loadgen.probe.report import Answer, Answers
from tritune.tuning.outputs.differences import Difference, Reference, flips

NEAR_TIES = 0.05
"""The share of requests whose label may hang on rounding."""
NEAR_TIES_OF_AN_LLM = 0.2
"""Each token is a label, and how a step is put together changes its rounding."""
CHANCE = 2.5
"""Standard errors by which a sample of requests may hold more of them."""
AS_THE_BASELINE = 1.5
"""The worst of other batches is seldom the same, so this many times the baseline's own worst counts as no larger."""


@dataclass(frozen=True)
class Outcome:
    result: Literal["Passed", "Failed", "Skipped"]
    message: str
    from_batch_size: int | None = None
    error: float | None = None
    """The worst distance, or the share of requests with another label if that is larger."""


class _Fault(NamedTuple):
    batch: int
    """The smallest that showed it."""
    words: str


@dataclass(frozen=True)
class _Allowance:
    distance: float
    flips: float = NEAR_TIES
    kinds: frozenset[str] = frozenset()
    """Of `_NEVER`, those that the baseline shows too."""


_NEVER = {"missing": "was missing", "not_finite": "had a new NaN or Inf", "swapped": "was another request's answer"}


def compare(baseline: Answers, candidate: Answers, tolerance_percent: float, near_ties: float = NEAR_TIES) -> Outcome:
    first: dict[int, Answer] = {}
    for answer in baseline.answers:
        if not answer.batch:
            first.setdefault(answer.request, answer)
    repeats = [answer for answer in baseline.answers if answer is not first.get(answer.request)]
    width, tolerance = min(baseline.width, candidate.width), tolerance_percent / 100
    names = sorted({name for answer in first.values() for name in answer.outputs})
    references = {name: Reference(name, first, width, tolerance) for name in names}
    own = {name: reference.differences(repeats) for name, reference in references.items()}
    random = [name for name in names if _is_random(own[name], references[name].tolerance)]
    found = {name: references[name].differences(candidate.answers) for name in names if name not in random}
    if not any(found.values()):
        cause = f"gives other answers each time that it gets the same request, in {_listed(random)}"
        return Outcome("Skipped", f"Your own config {cause if random else 'gave no output to compare'}.")

    def faults(allowances: dict[str, _Allowance]) -> list[tuple[_Fault, str]]:
        flipped = _flipped(found)
        return sorted((fault, name) for name in found for fault in _faults(found[name], allowances[name], flipped))

    own_flipped = _flipped({name: own[name] for name in found})
    if vetoes := faults(
        {name: _allowance(own[name], references[name].tolerance, own_flipped, near_ties) for name in found}
    ):
        (batch, words), name = vetoes[0]
        where = f"from batch size {batch}" if batch > 1 else "even with no other request in its batch"
        others = sorted({other for _, other in vetoes} - {name})
        message = f"Output {name!r} {words}, {where}." + f" {_listed(others)} differed too." * bool(others)
        return Outcome(
            "Failed",
            f"{message} The tolerance is {tolerance_percent:g} %.",
            batch if batch > 1 else None,
            _error(found),
        )
    remarks = [_agreement(found, tolerance_percent), _coverage(candidate)]
    if shared := faults({name: _Allowance(references[name].tolerance, near_ties) for name in found}):
        (_, words), name = shared[0]
        remarks.append(f"Output {name!r} {words}, but your own config does that too, so it is no veto.")
    if random:
        remarks.append(f"Not compared, as your own config varies from call to call: {_listed(random)}.")
    return Outcome("Passed", " ".join(remarks), error=_error(found))


def _error(found: dict[str, list[Difference]]) -> float:
    flipped = _flipped(found)
    kept = (each for own in found.values() for each in own if (each.request, each.batch) not in flipped)
    worst = max((1 if each.missing or each.not_finite else each.distance for each in kept), default=0)
    return max(worst, *(count / max(requests, 1) for count, requests in map(flips, found.values())))


def _is_random(own: Sequence[Difference], tolerance: float) -> bool:
    return any(_faults([each for each in own if not each.batch], _Allowance(tolerance), set()))


def _flipped(found: dict[str, list[Difference]]) -> set[tuple[int, int]]:
    """Whatever follows from a label changes with it, so these requests' other outputs are let off."""
    return {(each.request, each.batch) for own in found.values() for each in own if each.flipped}


def _allowance(
    own: Sequence[Difference], tolerance: float, flipped: set[tuple[int, int]], near_ties: float
) -> _Allowance:
    worst = max((each.distance for each in own if (each.request, each.batch) not in flipped), default=0)
    count, requests = flips(each for each in own if each.batch > 1)
    return _Allowance(
        max(tolerance, AS_THE_BASELINE * worst),
        max(near_ties, AS_THE_BASELINE * count / max(requests, 1)),
        frozenset(kind for kind in _NEVER if any(getattr(each, kind) for each in own)),
    )


def _faults(found: Sequence[Difference], allowance: _Allowance, flipped: set[tuple[int, int]]) -> Iterator[_Fault]:
    def share(some: Sequence[Difference]) -> str:
        return f"in {len(some)} of {len(found)} answers"

    for kind, words in _NEVER.items():
        if kind not in allowance.kinds and (shown := [each for each in found if getattr(each, kind)]):
            size = max(each.distance for each in shown)
            away = f" ({_percent(size)} of its norm from its own)" * bool(size)
            yield _Fault(min(each.batch for each in shown), f"{words}{away} {share(shown)}")
    far = [
        each
        for each in found
        if each.distance > allowance.distance and not each.swapped and (each.request, each.batch) not in flipped
    ]
    if far:
        worst = _percent(max(each.distance for each in far))
        yield _Fault(min(each.batch for each in far), f"moved by up to {worst} of its norm {share(far)}")
    by_batch = defaultdict(list)
    for each in found:
        by_batch[each.batch].append(each)
    # A fault of large batches alone would be lost among all the answers, and one of small batches in any one of them.
    starts = sorted(batch for batch, own in by_batch.items() if any(each.flipped for each in own))
    groups = [by_batch[batch] for batch in starts] + [[each for each in found if each.batch >= n] for n in starts]
    if too_many := [group for group in groups if _too_many_flips(group, allowance.flips)]:
        changed = [each for each in found if each.flipped]
        yield _Fault(_onset(too_many, by_batch), f"had another label, text or shape {share(changed)}")


def _too_many_flips(found: Sequence[Difference], share: float) -> bool:
    count, requests = flips(found)
    expected = share * requests
    allowed = expected + CHANCE * math.sqrt(expected) + 1
    # Half is never a few, but among two or three requests of many it can be chance.
    return count > (min(allowed, requests / 2) if share <= NEAR_TIES and len(found) >= 8 else allowed)


def _onset(groups: Sequence[Sequence[Difference]], by_batch: dict[int, list[Difference]]) -> int:
    """The smallest batch size at which more than the odd near tie flipped."""
    sizes = sorted({each.batch for group in groups for each in group if each.flipped})
    shares = {size: sum(each.flipped for each in by_batch[size]) / len(by_batch[size]) for size in sizes}
    return next(size for size in sizes if shares[size] >= max(shares.values()) / 4)


def _agreement(found: dict[str, list[Difference]], tolerance_percent: float) -> str:
    every, flipped = [each for own in found.values() for each in own], _flipped(found)
    answers, requests = max(map(len, found.values())), len({each.request for each in every})
    worst = max((each.distance for each in every if (each.request, each.batch) not in flipped), default=0)
    moved = f"moved by at most {_percent(worst)} of their norm" if worst else "did not move"
    ties = f", but for a label or shape in {len({request for request, _ in flipped})} of the requests" * bool(flipped)
    asked = f"{requests} different requests" if requests > 1 else "one request"
    return f"{answers} answers to {asked} {moved}{ties} (tolerance {tolerance_percent:g} %)."


def _coverage(candidate: Answers) -> str:
    sizes = candidate.batch_sizes
    if not sizes:
        ran = "Triton did not say which batch sizes ran."
    elif sizes[-1] == 1:
        return "No requests shared a batch."
    else:
        ran = f"Batches of {len(sizes)} sizes ran, up to {sizes[-1]}."
    if candidate.requests == 1:
        return f"{ran} All of the job's requests are identical, so mixing could not be tested."
    return ran if candidate.mixed else f"{ran} No two requests have one shape, so only ragged batches mixed them."


def _percent(share: float) -> str:
    return f"{100 * share:.2g} %" if share < 0.1 else f"{100 * share:.0f} %"


def _listed(names: Sequence[str]) -> str:
    return ", ".join(map(repr, names[:5])) + f" and {len(names) - 5} more" * (len(names) > 5)
