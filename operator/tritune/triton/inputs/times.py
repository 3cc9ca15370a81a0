"""Reads a file of arrival times, or of the gaps between them."""

import math
import re
from contextlib import suppress
from datetime import UTC, datetime
from decimal import Decimal
from itertools import accumulate, pairwise
from pathlib import Path
from statistics import median

from tritune.api.load import ArrivalPattern
from tritune.triton.inputs import files
from tritune.triton.inputs.problems import InputError, quoted

MOST_ARRIVALS = 5000
"""In a schedule. In a pod's spec one takes about 25 kB, so those of 32 models fit."""
MAX_FILE_BYTES = 64 * 2**20
MEAN_GAP = 100_000
_NUMBER = re.compile(r"\+?\d{1,30}(\.\d{0,30})?([eE][-+]?\d\d?)?|\.\d{1,30}", re.ASCII)
_HEADING = re.compile(r"[^\W\d][\w ()@/.-]*|@\w+")
# With fewer, what looks like a mistake may be chance.
_TELLING = 20


def read_gaps(root: Path | None, pattern: ArrivalPattern) -> tuple[int, ...]:
    """From each request to the next, and from the last to the first. Their mean is MEAN_GAP. Raises InputError."""
    numbers = read_numbers(root, name := str(pattern.file))
    if pattern.intervals_file:
        gaps = _busiest(list(map(float, numbers)))
    else:
        _require_times(name, numbers)
        gaps = _busiest([float(later - earlier) for earlier, later in pairwise(sorted(numbers))])
        gaps += [_pause(gaps)] if gaps else []
    if not (total := math.fsum(gaps)):
        raise InputError(f"{quoted(name)} spans no time. It needs two different times, or a gap above 0.")
    return tuple(round(gap * len(gaps) * MEAN_GAP / total) for gap in gaps)


def read_numbers(root: Path | None, name: str) -> list[Decimal]:
    """Exact, since a float cannot hold nanoseconds since 1970. Raises InputError."""
    if (path := files.find(root, name).get(name)) is None:
        raise InputError(f"{quoted(name)} is a folder. Name one file.")
    with files.reading(name):
        if path.stat().st_size > MAX_FILE_BYTES:
            raise InputError(f"{quoted(name)} is above the limit of {MAX_FILE_BYTES >> 20} MiB. Keep its busiest hour.")
        try:
            lines = path.read_text(encoding="utf-8-sig").splitlines()
        except UnicodeDecodeError:
            raise InputError(f"{quoted(name)} is not UTF-8 text. Save it as UTF-8.") from None
    numbers, may_be_heading = [], True
    for place, line in enumerate(lines, 1):
        if not (text := line.partition("#")[0].strip().strip('"')):
            continue
        if (number := _number(text)) is not None:
            numbers.append(number)
        elif not (may_be_heading and _HEADING.fullmatch(text)):
            forms = "a number that is not negative, such as 12.5, or a time such as 2025-03-01T12:00:00.250Z"
            raise InputError(f"line {place} of {quoted(name)} cannot be read. Put on each line only {forms}.")
        may_be_heading = False
    return numbers


def _number(text: str) -> Decimal | None:
    if _NUMBER.fullmatch(text):
        return Decimal(text)
    with suppress(ValueError):
        time = datetime.fromisoformat(text)
        return Decimal(f"{time.replace(tzinfo=time.tzinfo or UTC).timestamp():.6f}")
    return None


def _require_times(name: str, times: list[Decimal]) -> None:
    """A log may be a little out of order. These two mistakes would give bursts that never were, or hide real ones."""
    if len(times) < _TELLING:
        return
    span = max(times) - min(times)
    falls = sum(later < earlier for earlier, later in pairwise(times))
    if 0 < falls < len(times) - 1 and sum(abs(b - a) for a, b in pairwise(times)) > 4 * span:
        raise InputError(
            f"the times of {quoted(name)} are in no order. Sort them or, if they are gaps, use intervalsFile."
        )
    distinct = sorted(set(times))
    if 1 < len(distinct) < len(times) / 2 and median(b - a for a, b in pairwise(distinct)) == 1:
        raise InputError(
            f"the times of {quoted(name)} are rounded to whole units, so most requests seem to come at once. "
            "Give finer times or, if they do come at once, use burstSize."
        )


def _busiest(gaps: list[float]) -> list[float]:
    """Replicas are counted for the peak."""
    if len(gaps) <= (count := MOST_ARRIVALS - 1):
        return gaps
    times = list(accumulate(gaps, initial=0.0))
    start = min(range(len(gaps) - count + 1), key=lambda place: times[place + count] - times[place])
    return gaps[start : start + count]


def _pause(gaps: list[float]) -> float:
    """The gap that a random moment falls in. A shorter one would join the last burst to the first."""
    rising, half = sorted(gaps), math.fsum(gaps) / 2
    return next((gap for gap, total in zip(rising, accumulate(rising), strict=True) if total >= half), rising[-1])
