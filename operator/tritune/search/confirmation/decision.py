"""What confirming can end in, and the sizes of gain that decide it."""

import math
from dataclasses import dataclass
from enum import Enum, auto

from tritune.search.estimate import TAILS
from tritune.search.problem import Point, Problem
from tritune.search.ranking import objective_shares

WORTH_HAVING = math.log(1.10)
"""The baseline is kept only if a gain of this much is ruled out."""
WORTH_HAVING_IN_A_TAIL = math.log(1.35)
"""Under Poisson arrivals, a tail latency moves by less than this from one minute to the next."""


class Doubt(Enum):
    GAIN = auto()
    LIMITS = auto()


@dataclass(frozen=True)
class Decision:
    best: Point | None
    """The winner, the baseline, or the nearest miss."""
    baseline: Point | None
    rival: Point | None = None
    """The best config that was confirmed and was no better than the baseline."""
    doubt: Doubt | None = None
    """What the readings could not settle."""
    soak_lengths: int = 0
    is_safer: bool = False
    """Whether the winner keeps the inter-token limits under overload, and the baseline does not."""
    misses: tuple[Point, ...] = ()
    """Of other configs: the points that broke a constraint when they were measured again."""


def worth_having(problem: Problem) -> float:
    random = (target.arrivals not in (None, "Constant") for target in problem.targets)
    share = sum(abs(share) for _, metric, share in objective_shares(problem) if metric in TAILS) * any(random)
    return WORTH_HAVING + share * (WORTH_HAVING_IN_A_TAIL - WORTH_HAVING)
