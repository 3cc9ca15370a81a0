"""The lengths of an input that differs from request to request."""

from bisect import bisect_right
from itertools import accumulate

from tritune.api.inputs import Length
from tritune.triton.inputs import order

REQUESTS = 2 * order.BLOCK
"""As many are generated, if they fit."""


def evenly(length: Length, count: int = REQUESTS) -> list[int]:
    """Its quantiles, rising. Random draws would give a rare length too often, or never."""
    shares = [(place + 0.5) / count for place in range(count)]
    if not length.values:
        low, high = length.ends
        return [low + int(share * (high - low + 1)) for share in shares]
    values, weights = zip(
        *sorted(zip(length.values, length.weights or (1,) * len(length.values), strict=True)), strict=True
    )
    bounds = list(accumulate(weights))
    return [values[bisect_right(bounds, share * bounds[-1])] for share in shares]


def in_order(length: Length, count: int, seed: int) -> list[int]:
    """The same for equal lengths, so that a mask fits its tokens."""
    sizes = evenly(length, count)
    return [sizes[place] for place in order.representative(sizes, (seed, sizes))]
