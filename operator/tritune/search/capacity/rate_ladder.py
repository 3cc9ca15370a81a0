"""The search for the rate that one config sustains within its latency limits.

Rates are the rungs of a ladder. Short readings find the edge. Long ones, which see the rare bursts that set a tail,
then settle it. The answer is one rung below the highest that holds, so that other arrivals keep the limits too.
"""

from collections.abc import Mapping
from dataclasses import dataclass

RUNG = 1.07
"""The factor from one rate to the next."""
FIRST_STRIDE = 3
LOWEST = -45
"""A twentieth of the first guess. A config that breaks its limits there breaks them when idle."""
HIGHEST = 105
MOST_LONG_READINGS = 8


@dataclass(frozen=True)
class Probe:
    rung: int
    """0 is the first guess."""
    long: bool


@dataclass(frozen=True)
class Sustained:
    rung: int | None
    """None if no rate keeps the limits."""


def next_probe(held: Mapping[Probe, bool]) -> Probe | Sustained:
    """`held` says of each probe so far whether its rate was achieved within the limits."""
    short = {probe.rung: holds for probe, holds in held.items() if not probe.long}
    long = {probe.rung: holds for probe, holds in held.items() if probe.long}
    if (rung := _towards_the_edge(short, start=0, stride=FIRST_STRIDE)) is not None:
        return Probe(rung, long=False)
    if (edge := _highest_held(short)) is None:
        return Sustained(None)
    if len(long) < MOST_LONG_READINGS and (rung := _towards_the_edge(long, start=edge, stride=1)) is not None:
        return Probe(rung, long=True)
    if (edge := _highest_held(long)) is None:
        return Sustained(None)
    if edge - 1 in long or len(long) > MOST_LONG_READINGS:
        return Sustained(max((rung for rung in long if rung < edge), default=edge))
    return Probe(edge - 1, long=True)


def _highest_held(held: Mapping[int, bool]) -> int | None:
    """A rate above one that failed was lucky."""
    failed = min((rung for rung, holds in held.items() if not holds), default=HIGHEST + 1)
    return max((rung for rung in held if rung < failed), default=None)


def _towards_the_edge(held: Mapping[int, bool], *, start: int, stride: int) -> int | None:
    """Strides that double until the edge is passed, then halves. None once it lies between two rungs."""
    if not held:
        return start
    low, high = _highest_held(held), min((rung for rung, holds in held.items() if not holds), default=None)
    stride *= 2 ** max(len(held) - 2, 0)
    if low is not None and high is not None:
        return (low + high) // 2 if high - low > 1 else None
    if low is not None:
        return min(low + stride, HIGHEST) if low < HIGHEST else None
    return max(min(held) - stride, LOWEST) if min(held) > LOWEST else None
