"""Seeded Poisson arrivals. `python -m tritune.loadgen.arrivals RATE SECONDS SEED` prints a schedule."""

import random
import sys
from itertools import pairwise

MOST_ARRIVALS = 5000
"""A longer load goes through its schedule again. In a pod's spec one takes about 25 kB, so those of 32 models fit."""


def gaps(rate: float, seconds: float, seed: int) -> list[int]:
    """Microseconds from each request to the next. They have this rate in the first `seconds`, and when repeated.

    Given their number, Poisson arrivals are uniform. Drawing the number too would measure another rate than was asked.
    """
    count, rng = min(max(1, round(rate * seconds)), MOST_ARRIVALS), random.Random(seed)
    span = min(seconds, (count + 0.5) / rate)
    moments = sorted(round(1e6 * span * rng.random()) for _ in range(count))
    # The last is no random one: it ends the schedule, just after the span.
    return [later - earlier for earlier, later in pairwise([0, *moments, round(1e6 * (count + 1) / rate)])]


def schedule(rate: float, seconds: float, seed: int) -> str:
    """One gap a line."""
    return "".join(f"{gap}\n" for gap in gaps(rate, seconds, seed))


if __name__ == "__main__":
    sys.stdout.write(schedule(float(sys.argv[1]), float(sys.argv[2]), int(sys.argv[3])))
