"""Seeded random arrivals: Poisson, in bursts, or as recorded.

`python -m tritune.loadgen.arrivals RATE SECONDS SEED [BURST_SIZE BURST_MILLISECONDS | SURVEY]` prints a schedule.
"""

import random
import sys
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, cycle, islice, pairwise
from pathlib import Path
from statistics import pvariance

import numpy as np
from numpy.typing import NDArray

from tritune.api.load import ArrivalPattern
from tritune.triton.inputs.survey import Survey
from tritune.triton.inputs.times import MEAN_GAP

# perf_analyzer gives up on a window without an answer, and random arrivals leave gaps of several times the mean.
_LONGEST_POISSON_GAP = 8
_ARRIVALS_IN_A_BIN = 20
LONGEST_SCHEDULE = 250_000
"""A longer load repeats it. It must outlast the rare bursts that set a tail, even at tens of thousands a second."""
FEWEST_FOR_A_TAIL = 100
"""A schedule with fewer arrivals has no p99 to make typical."""
UTILIZATIONS = np.array([[0.25], [0.45], [0.62], [0.75], [0.84], [0.9], [0.94], [0.97]])
"""Of the queues that judge a schedule. The busier a queue is, the longer the bursts that it feels."""
MOST_REDRAWS, MOST_JUDGED = 150, 400_000
"""The second counts arrivals, and keeps a draw to about 30 ms. A long schedule is nearly typical by itself."""


@dataclass(frozen=True)
class Pattern:
    """By default, Poisson arrivals."""

    burst_size: int = 1
    burst_seconds: float = 0
    recorded: tuple[int, ...] = ()
    """Gaps whose mean is MEAN_GAP."""

    @classmethod
    def of(cls, given: ArrivalPattern | None, recorded: tuple[int, ...]) -> "Pattern":
        return cls(given.burst_size or 1, (given.burst_milliseconds or 0) / 1000, recorded) if given else cls()

    @cached_property
    def clumping(self) -> float:
        """The variance of the arrivals in a stretch of time, over their mean. For Poisson arrivals it is 1."""
        if not self.recorded:
            return self.burst_size
        bins = max(len(self.recorded) // _ARRIVALS_IN_A_BIN, 2)
        whole = sum(self.recorded) + 1
        counts = Counter(moment * bins // whole for moment in accumulate(self.recorded))
        return max(1, pvariance([counts[place] for place in range(bins)]) * bins / len(self.recorded))

    @cached_property
    def longest_gap(self) -> float:
        """In mean gaps, with room to spare."""
        return max(_LONGEST_POISSON_GAP * self.burst_size, 1.5 * max(self.recorded, default=0) / MEAN_GAP)


POISSON = Pattern()


def gaps(rate: float, seconds: float, seed: int, pattern: Pattern = POISSON) -> list[int]:
    """Microseconds from each request to the next. They have this rate in the first `seconds`, and when repeated.

    Given their number, Poisson arrivals are uniform. Drawing the number too would measure another rate than was asked.
    """
    count, rng = min(max(1, round(rate * seconds)), LONGEST_SCHEDULE), random.Random(seed)
    if pattern.recorded:
        moments = _replayed(pattern.recorded, count, rng)
        return [later - earlier for earlier, later in pairwise([0, *(round(1e6 * each / rate) for each in moments)])]
    span = min(seconds, (count + 0.5) / rate)
    if pattern == POISSON:
        moments = (_typical_poisson(count, seed) * span / count).tolist()
    else:
        starts = [span * rng.random() for _ in range(0, count, pattern.burst_size)]
        moments = [starts[place // pattern.burst_size] + pattern.burst_seconds * rng.random() for place in range(count)]
    # The last is no random one: it ends the schedule, just after the span.
    edges = [0, *sorted(round(1e6 * (moment % span)) for moment in moments), round(1e6 * (count + 1) / rate)]
    return [later - earlier for earlier, later in pairwise(edges)]


def _typical_poisson(count: int, seed: int) -> NDArray[np.float64]:
    """Moments, in mean gaps, that give a queue about the latencies of an endless Poisson stream.

    A plain draw seldom holds the rare bursts that set a p99: with 300 arrivals it reads 30 % too low, give or take as
    much. So stretches of it are drawn again, and kept if they bring some simple queues nearer to their true figures.
    """
    rng = np.random.default_rng(abs(seed))
    best = np.sort(rng.random(count)) * count
    if count < FEWEST_FOR_A_TAIL:
        return best
    truths = _long_run_latencies(UTILIZATIONS)
    felt = truths[1] < count / 10  # a longer backlog has no room to build and drain
    queues, truths = _Queues(UTILIZATIONS[felt], count), truths[:, felt]

    def error(moments: NDArray[np.float64]) -> float:
        of_the_mean, of_the_p99 = np.square(np.log(queues.latencies(moments) / truths)).sum(axis=1)
        return float(of_the_p99 + of_the_mean / 5)  # most limits are on a tail

    least = error(best)
    for _ in range(min(MOST_REDRAWS, MOST_JUDGED // count)):
        length = int(count / 2 ** rng.uniform(1, 5))
        first, moments = rng.integers(count - length), best.copy()
        moments[first : first + length] = np.sort(rng.uniform(best[first], best[first + length], length))
        if (own := error(moments)) < least:
            best, least = moments, own
    return best


class _Queues:
    """A single server for each service time. It keeps its arrays, since making them costs more than the sums."""

    def __init__(self, service: NDArray[np.float64], count: int) -> None:
        self._service, self._work = service[:, 0], service * np.arange(count)
        self._waits, self._lowest = np.empty((2, *self._work.shape))

    def latencies(self, moments: NDArray[np.float64]) -> NDArray[np.float64]:
        """The mean and the p99 at each, by Lindley's recursion."""
        waits, place = np.subtract(self._work, moments, out=self._waits), len(moments) - 1 - len(moments) // 100
        waits -= np.minimum.accumulate(waits, axis=1, out=self._lowest)
        waits.partition(place)
        return np.asarray(np.array([waits.sum(axis=1) / len(moments), waits[:, place]]) + self._service)


def _long_run_latencies(service: NDArray[np.float64]) -> NDArray[np.float64]:
    """The same of an M/D/1 queue: the Pollaczek-Khinchine mean, and the p99 of its exponential tail."""
    decay = 2 * (1 - service) / service**2
    for _ in range(12):  # Newton's method for exp(decay x service) = 1 + decay
        decay -= (np.exp(decay * service) - 1 - decay) / (service * np.exp(decay * service) - 1)
    share_waiting = (1 - service) / (service * (1 + decay) - 1)
    waits = np.array([service**2 / (2 * (1 - service)), np.log(100 * share_waiting) / decay])
    return np.asarray((waits + service)[..., 0])


def stretch(count: int, seed: int, pattern: Pattern = POISSON) -> float:
    """How long so many arrivals happen to take, over their mean time. A typical schedule needs no such luck."""
    if pattern == POISSON and count >= FEWEST_FOR_A_TAIL:
        return 1
    clumps = max(count / pattern.clumping, 1)
    return random.Random(-seed).gammavariate(clumps, 1 / clumps)


def _replayed(recorded: tuple[int, ...], count: int, rng: random.Random) -> list[float]:
    """A stretch from a random place on, in mean gaps of its own."""
    if count == LONGEST_SCHEDULE:  # it is repeated, and must not favour a part of the file
        count -= count % len(recorded)
    start = rng.randrange(len(recorded))
    times = list(accumulate(islice(cycle(recorded), start, start + count)))
    return [time * count / times[-1] for time in times] if times[-1] else list(map(float, range(1, count + 1)))


def schedule(rate: float, seconds: float, seed: int, pattern: Pattern = POISSON) -> str:
    return as_text(gaps(rate, seconds, seed, pattern))


def as_text(microseconds: Iterable[int]) -> str:
    """For --request-intervals: one gap a line."""
    return "".join(f"{gap}\n" for gap in microseconds)


def _pattern(words: list[str]) -> Pattern:
    if len(words) == 1:
        return Pattern(recorded=Survey.model_validate_json(Path(words[0]).read_bytes()).gaps)
    return Pattern(int(words[0]), int(words[1]) / 1000) if words else POISSON


if __name__ == "__main__":
    sys.stdout.write(schedule(float(sys.argv[1]), float(sys.argv[2]), int(sys.argv[3]), _pattern(sys.argv[4:])))
