"""What one config sustains under random arrivals: which load to measure next, and the answer."""

from collections.abc import Sequence
from dataclasses import dataclass

from tritune.api.metrics import GROWS_WITH_LOAD, Metric
from tritune.search.capacity.rate_ladder import RUNG, Probe, next_probe
from tritune.search.problem import Candidate, Load, Point, Problem
from tritune.search.ranking import bounds
from tritune.search.space import round_rate
from tritune.search.steps import Observation
from tritune.search.strategies.open_loop import HEADROOM

SLOWEST_COMPANION = 0.5
"""Requests a second. A colocated model with a tiny share gets this much, or its windows would take hours."""


@dataclass(frozen=True)
class Size:
    point: Point
    long: bool


@dataclass(frozen=True)
class Sized:
    sustained: Observation | None
    """None if no rate keeps the limits."""
    above: Observation | None = None
    """The lowest rate that did not."""


class Sizing:
    """Colocated targets keep the proportions of their target rates."""

    def __init__(
        self, problem: Problem, candidate: Candidate, target_rates: Sequence[float], history: Sequence[Observation]
    ) -> None:
        """`history` is the search's, which must have ended."""
        self.candidate, self.target_rates, self.targets = candidate, target_rates, problem.targets
        self.limits = [bound for bound in bounds(problem) if bound.is_upper and bound.metric in GROWS_WITH_LOAD]
        own = [seen for seen in history if seen.readings and seen.point.candidate == candidate]
        self.guide = max(filter(self._holds, own), key=self._share, default=None)

    def next_step(self, sizings: Sequence[Observation]) -> Size | Sized:
        """`sizings` are the answers to earlier steps, in order."""
        if self.guide is None:
            return Sized(None)
        answers: dict[Probe, Observation] = {}
        left = iter(sizings)
        while isinstance(step := next_probe({probe: self._holds(seen) for probe, seen in answers.items()}), Probe):
            point = Point(self.candidate, self._load(self.guide, step.rung))
            if (seen := next((seen for seen in left if seen.point == point), None)) is None:
                return Size(point, step.long)
            answers[step] = seen
        missed = (seen for seen in answers.values() if not self._holds(seen))
        above = min(missed, key=lambda seen: seen.point.load[0].level, default=None)
        return Sized(None if step.rung is None else answers[Probe(step.rung, long=True)], above)

    def _holds(self, seen: Observation) -> bool:
        return not seen.failed and not any(bound.violation(seen.readings) for bound in self.limits)

    def _share(self, seen: Observation) -> float:
        """The share of the target rates that it suggests for one replica."""
        share = min(own[Metric.THROUGHPUT] / rate for own, rate in zip(seen.readings, self.target_rates, strict=True))
        return share if seen.point.load[0].is_random else share / HEADROOM

    def _load(self, guide: Observation, rung: int) -> Load:
        pairs = zip(guide.point.load, self.target_rates, strict=True)
        rates = [self._share(guide) * RUNG**rung * rate / traffic.rows for traffic, rate in pairs]
        least = min(SLOWEST_COMPANION, max(rates))
        return tuple(
            traffic.model_copy(update={"concurrency": 0, "arrivals": target.random_arrivals}).at(
                round_rate(max(rate, least))
            )
            for target, traffic, rate in zip(self.targets, guide.point.load, rates, strict=True)
        )
