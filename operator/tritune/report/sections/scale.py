"""A chart's axis: where a figure lies on it, and its ticks."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from tritune.search.ranking import SMALLEST_FIGURE

_MOST_STEPS = 6
# A wider span than this leaves the small figures in a heap, unless the axis is logarithmic.
_LINEAR_SPAN = 10


@dataclass(frozen=True)
class Scale:
    low: float
    high: float
    ticks: tuple[float, ...]
    logarithmic: bool = False

    @classmethod
    def linear(cls, values: Sequence[float]) -> Self:
        """From zero, so that lengths compare."""
        high = max(*values, SMALLEST_FIGURE) * 1.08
        power = 10.0 ** math.floor(math.log10(high / _MOST_STEPS))
        step = next(power * factor for factor in (1, 2, 5, 10, 20) if power * factor * _MOST_STEPS >= high)
        return cls(0, high, tuple(step * index for index in range(math.floor(high / step) + 1)))

    @classmethod
    def fitting(cls, values: Sequence[float]) -> Self:
        low, high = max(min(values), SMALLEST_FIGURE), max(values)
        if high < low * _LINEAR_SPAN:
            return cls.linear(values)
        margin = (high / low) ** 0.05
        low, high = low / margin, high * margin
        powers = range(math.floor(math.log10(low)), math.ceil(math.log10(high)) + 1)
        rounds = (10.0**power * factor for power in powers for factor in ((1, 2, 5) if high < 1000 * low else (1,)))
        return cls(low, high, tuple(tick for tick in rounds if low <= tick <= high), logarithmic=True)

    def share(self, value: float) -> float:
        """0 at the low end, and 1 at the high."""
        if self.logarithmic:
            return math.log(max(value, self.low) / self.low) / math.log(self.high / self.low)
        return value / self.high
