"""How far one output moved from its reference, answer by answer. Pure."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean, median

import numpy as np
from numpy.typing import NDArray

from tritune.loadgen.probe.report import Answer
from tritune.loadgen.probe.sketch import MOST_LABELS, PRECISION, Summary, fold

SKETCH_ERRORS = 4
"""Standard errors by which a sketch may overstate a distance, as the worst of hundreds of answers does."""
PLAINLY = 10
"""An answer is another request's if it is this many times further from its own than rounding moves any answer."""
_MOSTLY = 0.9


@dataclass(frozen=True)
class Difference:
    """Of one output in one answer."""

    request: int
    batch: int
    distance: float = 0
    """Relative L2. 0 where that has no meaning."""
    flipped: bool = False
    """A label, a string or the shape is another."""
    swapped: bool = False
    missing: bool = False
    not_finite: bool = False


class Reference:
    """One output of each request, as the user's own config gives it alone."""

    def __init__(self, name: str, answers: Mapping[int, Answer], width: int, tolerance: float) -> None:
        self._name, self._width = name, width
        self._own = {request: answer.outputs[name] for request, answer in answers.items() if name in answer.outputs}
        summaries = list(self._own.values())
        self._whole = all(summary.whole for summary in summaries)
        self._typical_norm = median(summary.norm for summary in summaries)
        self._vectors = {request: self._vector(summary) for request, summary in self._own.items()}
        self._owners = {summary.digest: request for request, summary in self._own.items()}
        self._size = max(summary.size for summary in summaries)
        # Below this, two answers differ only by their type's rounding, or by the sketch's.
        self._rounding = max(4 * PRECISION.get(summaries[0].datatype, 0), 1e-6)
        error = SKETCH_ERRORS / math.sqrt(2 * width) if self._size > width else 0
        self.tolerance = tolerance * (1 + error)

    def differences(self, answers: Iterable[Answer]) -> list[Difference]:
        pairs = [(answer, answer.outputs.get(self._name)) for answer in answers if answer.request in self._own]
        swapped = self._swapped(pairs)
        return [self._difference(*pair, swapped=place in swapped) for place, pair in enumerate(pairs)]

    def _difference(self, answer: Answer, got: Summary | None, *, swapped: bool) -> Difference:
        own, where = self._own[answer.request], (answer.request, answer.batch)
        if got is None:
            return Difference(*where, missing=True)
        if got.digest == own.digest:
            return Difference(*where)
        if got.nans > own.nans or got.infinities > own.infinities:
            return Difference(*where, not_finite=True)
        if not _comparable(got, own):
            return Difference(*where, flipped=True, swapped=swapped)
        distance = float(np.linalg.norm(self._vector(got) - self._vectors[answer.request])) / self._scale(own)
        if not (self._whole and got.whole):
            return Difference(*where, distance, swapped=swapped)
        if own.size <= MOST_LABELS:
            # 0.0 and -0.0 are one label.
            return Difference(*where, flipped=distance > 0 or own.datatype == "BYTES", swapped=swapped)
        changed = float(np.sum((fold(got.marks, self._width) - fold(own.marks, self._width)) ** 2)) / own.size
        is_near = changed <= self.tolerance or (own.datatype != "BYTES" and distance <= self.tolerance)
        return Difference(*where, flipped=not is_near, swapped=swapped)

    def _swapped(self, pairs: Sequence[tuple[Answer, Summary | None]]) -> set[int]:
        """The places of the answers that are another request's. Where requests share answers, none can be told."""
        if len(self._owners) < max(2, _MOSTLY * len(self._own)):
            return set()
        moved = {
            place: (answer.request, got)
            for place, (answer, got) in enumerate(pairs)
            if got and got.digest != self._own[answer.request].digest
        }
        if self._whole:
            found = {place for place, (_, got) in moved.items() if got.digest in self._owners}
        else:
            found = self._nearer_to_another(moved)
        # A label or a single score can meet another request's by chance.
        needed = 2 if self._size < 4 or (self._whole and self._size <= MOST_LABELS) else 1
        if needed > 1 and len(found) < _MOSTLY * len(moved) and self._whole:
            return set()
        return found if len({moved[place][0] for place in found}) >= needed else set()

    def _nearer_to_another(self, moved: Mapping[int, tuple[int, Summary]]) -> set[int]:
        by_size = defaultdict(list)
        for request, summary in self._own.items():
            by_size[summary.size].append(self._vectors[request])
        known = {size: np.array(vectors) for size, vectors in by_size.items()}
        to_own, noise = {}, 0.0
        for place, (request, got) in moved.items():
            if _comparable(got, own := self._own[request]):
                vector, scale = self._vector(got), self._scale(own)
                to_own[place] = float(np.linalg.norm(vector - self._vectors[request])) / scale
                noise = max(noise, float(np.linalg.norm(known[own.size] - vector, axis=1).min()) / scale)
        return {place for place, distance in to_own.items() if distance > max(PLAINLY * noise, self._rounding)}

    def _vector(self, summary: Summary) -> NDArray[np.float64]:
        return fold(summary.direction, self._width).astype(np.float64) * summary.norm

    def _scale(self, own: Summary) -> float:
        """An answer near zero would make any rounding look large."""
        return max(own.norm, self._typical_norm) or 1


def _comparable(one: Summary, other: Summary) -> bool:
    return (one.shape, one.datatype) == (other.shape, other.datatype)


def flips(differences: Iterable[Difference]) -> tuple[float, int]:
    """How many requests flipped, and of how many. One that was sent often counts once, by its share of flips."""
    by_request = defaultdict(list)
    for each in differences:
        by_request[each.request].append(each.flipped)
    return sum(map(fmean, by_request.values())), len(by_request)
