"""Auto under a request rate: a closed-loop search names the favourites, which are then compared under the real load.

A closed-loop measurement is several times shorter and cannot flood the server. It only guides: none is published.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from statistics import geometric_mean

from tritune.api.goals import Constraint
from tritune.api.metrics import Metric
from tritune.api.results import Note
from tritune.search import space
from tritune.search.contenders import Contender, favourite
from tritune.search.evidence import Evidence
from tritune.search.problem import Candidate, Point, Problem, Target
from tritune.search.ranking import Rank
from tritune.search.steps import BUDGET_SPENT, Observation
from tritune.search.strategies import proposals
from tritune.search.strategies.failures import Failures
from tritune.search.strategies.feasibility import Feasibility
from tritune.search.strategies.rate_walk import RateWalk, moved, seeks_rate, snapped
from tritune.search.strategies.warm_start import WarmStart

HEADROOM = 1.4
"""Random arrivals queue steeply once a server is used beyond the inverse of this."""
RUNNERS_UP = 2
MOST_CONFIGS = 12
CHALLENGE = 1.08
"""A challenger is tried at this multiple of the leader's rate, since to match it gains nothing."""
GUESSES = (1, 0.6, 0.3)
"""Multiples of the first guess that are put up for confirmation if the budget ran out before a rate was found."""


class OpenLoopSearch:
    def __init__(
        self,
        evidence: Evidence,
        history: Sequence[Observation],
        remaining: int,
        auto: Callable[[Evidence], WarmStart],
    ) -> None:
        """`history` has the closed-loop measurements too."""
        self.problem, self.evidence, self.remaining = evidence.problem, evidence, remaining
        closed = closed_loop(self.problem)
        self.failures = Failures(evidence)
        # A config that failed under a rate has failed for the guide too, at a load that bounds no batch.
        heaviest = tuple(t.traffic(t.levels.values[-1], t.client_batch_size.values[-1]) for t in closed.targets)
        failed = {seen.point: Point(candidate, heaviest) for candidate, seen in evidence.failed_configs.items()}
        told = (
            replace(seen, point=failed[seen.point]) if seen.failed == "config" and seen.point in failed else seen
            for seen in history
            if not seen.confirming or seen.point in failed
        )
        self.guide = auto(Evidence(closed, told))

    @property
    def ending(self) -> Note:
        return BUDGET_SPENT if self._guides_point else self.guide.ending

    def next_point(self) -> Point | None:
        # The guide gets at most half of what is left.
        may_guide = self.remaining > len(self.guide.evidence.history)
        if (may_guide or not self._starts) and self._guides_point:
            return self._guides_point
        for candidate in self._favourites:
            if point := self._walk(self._starts[candidate]):
                return point
        if not self._measured:
            return next(filter(None, map(self._walk, self._shortlist)), None)
        leader = favourite(self.problem, self._measured).point
        walks = map(self._walk, (leader, *self._unbeaten(leader)))
        return next(filter(None, walks), None) or next(self._challenges(leader), None)

    def contenders(self) -> list[Contender]:
        placed = {contender.point.candidate for contender in self._measured if contender.rank.keeps_constraints}
        cut_short = (c for c in self._favourites if c not in placed and self._walk(self._starts[c]))
        return self._measured + [guess for candidate in cut_short for guess in self._guesses(candidate)]

    @cached_property
    def _guides_point(self) -> Point | None:
        """Asked once, since it uses a random generator."""
        loads = math.prod(len(t.levels.values) * len(t.client_batch_size.values) for t in self.problem.targets)
        has_no_choice = self.problem.check_only and loads == 1
        return None if has_no_choice and self._starts else self.guide.next_point()

    @cached_property
    def _measured(self) -> list[Contender]:
        repeats = self.evidence.repeats
        noise = self.evidence.noise
        means = [mean for mean in self.evidence.eligible if not self._is_ruled_out(mean.point.candidate)]
        found = (Contender.of(self.problem, mean, noise.of_score(repeats[mean.point])) for mean in means)
        overloading = {candidate for candidate, guided in self._guided.items() if guided.overloads}
        return [replace(each, overloads=each.point.candidate in overloading) for each in found]

    def _is_ruled_out(self, candidate: Candidate) -> bool:
        return any(failures.ruling_out(candidate) for failures in (self.failures, self.guide.failures))

    @cached_property
    def _guided(self) -> dict[Candidate, Contender]:
        """Each config that works, at its best closed-loop load, the best first."""
        best: dict[Candidate, Contender] = {}
        contenders = [c for c in self.guide.contenders() if c.point.candidate not in self.evidence.failed_configs]
        for contender in sorted(contenders, key=lambda each: each.safe_rank, reverse=True):
            best.setdefault(contender.point.candidate, contender)
        return best

    @cached_property
    def _starts(self) -> dict[Candidate, Point]:
        """The first rate to try for each."""
        starts = {}
        for candidate, contender in self._guided.items():
            readings = self.guide.evidence.means[contender.point].readings
            served = [own.get(Metric.THROUGHPUT, 0) / HEADROOM for own in readings]
            parts = zip(self.problem.targets, contender.point.load, _in_proportion(self.problem, served), strict=True)
            load = tuple(target.traffic(rate / t.rows, t.client_batch_size) for target, t, rate in parts)
            starts[candidate] = Point(candidate, snapped(self.problem, load))
        return starts

    @property
    def _favourites(self) -> list[Candidate]:
        """The baseline, and the guide's best. An engine begins with the one that the guide left loaded."""
        both = [c for c in dict.fromkeys((self.problem.baseline, *list(self._starts)[:1])) if c in self._starts]
        is_loaded = self.problem.has_engine and both[1:] and self.guide.evidence.history[-1].point.candidate == both[1]
        return both[::-1] if is_loaded else both

    @property
    def _shortlist(self) -> list[Point]:
        return list(self._starts.values())[: 1 + RUNNERS_UP]

    def _walk(self, start: Point) -> Point | None:
        guided = self._guided.get(start.candidate)
        can_keep_limits = guided is not None and guided.rank.keeps_constraints
        return RateWalk(self.evidence, start, can_keep_limits=can_keep_limits).next_point()

    def _unbeaten(self, leader: Point) -> Iterator[Point]:
        """Those that keep the limits at a higher rate. By chance they may have been sent fewer requests."""
        for contender in self._measured if seeks_rate(self.problem) else ():
            pairs = zip(contender.point.load, leader.load, strict=True)
            if contender.rank.keeps_constraints and all(own.level > theirs.level for own, theirs in pairs):
                yield contender.point

    def _challenges(self, leader: Point) -> Iterator[Point]:
        """One measurement for each of the guide's runners-up and the leader's neighbours."""
        tried = {seen.point.candidate for seen in self.evidence.history}
        if len(tried) >= MOST_CONFIGS or self.problem.has_engine:
            return
        leads_within_limits = favourite(self.problem, self._measured).rank.keeps_constraints
        higher = seeks_rate(self.problem) and leads_within_limits
        load = moved(self.problem, leader.load, CHALLENGE) if higher else leader.load
        feasibility = Feasibility(self.guide.evidence)
        rivals = (
            *(start.candidate for start in self._shortlist),
            *proposals.neighbours(self.guide.failures.widened(), leader.candidate),
        )
        # A burst of arrivals fills a batch that steady load never would, so a smaller one often has the shorter tail.
        for candidate in sorted(rivals, key=lambda rival: sum(map(space.batch_size_of, self.problem.configs, rival))):
            point = Point(candidate, load)
            works = feasibility.of(candidate) and not self._is_ruled_out(candidate)
            if candidate not in tried and works and space.has_load(self.problem, point):
                yield point

    def _guesses(self, candidate: Candidate) -> Iterator[Contender]:
        guided, start = self._guided[candidate], self._starts[candidate]
        loads = (snapped(self.problem, tuple(t.at(t.level * share) for t in start.load)) for share in GUESSES)
        for place, load in enumerate(dict.fromkeys(loads)):
            if (point := Point(candidate, load)) not in self.evidence.repeats:
                # Whether it keeps the constraints is for its confirmation to say.
                yield Contender(point, Rank(True, 0, 0, guided.rank.score - place), tie=0)


def _in_proportion(problem: Problem, rates: list[float]) -> list[float]:
    """The walk moves all rates by one factor, so it keeps the proportions that it starts with."""
    shares = [target.share for target in problem.targets if target.share]
    if len(shares) < len(rates):
        return rates
    # The guide may have starved one target to feed another, so the mean is nearer than the least.
    scale = geometric_mean(max(rate, 1e-9) / share for rate, share in zip(rates, shares, strict=True))
    return [scale * share for share in shares]


def closed_loop(problem: Problem) -> Problem:
    """What the guide searches."""
    return replace(problem, targets=tuple(map(_closed_loop, problem.targets))) if problem.is_open_loop else problem


def _closed_loop(target: Target) -> Target:
    """The same goal, for a server that could serve the lowest rate with room to spare."""
    least = target.levels.values[0] * (target.mean_rows or target.client_batch_size.values[0]) * HEADROOM
    enough = Constraint(metric=Metric.THROUGHPUT, min=f"{least:.3f}/s")
    return replace(target, rates=None, constraints=(*target.constraints, enough))
