"""Auto: measure the point that promises the most for its cost, until none promises enough."""

import math
from collections.abc import Sequence
from functools import cached_property
from itertools import chain

import numpy as np

from tritune.api.metrics import Metric
from tritune.api.reasons import Reason
from tritune.api.results import Note
from tritune.search import space
from tritune.search.contenders import Contender, favourite
from tritune.search.evidence import Evidence
from tritune.search.problem import Candidate, Point
from tritune.search.ranking import SMALLEST_GAIN, rank_key
from tritune.search.steps import Observation
from tritune.search.strategies import challenges, proposals
from tritune.search.strategies.acquisition import Acquisition, Suggestion
from tritune.search.strategies.failures import Failures
from tritune.search.strategies.feasibility import Feasibility
from tritune.search.strategies.load_grid import queued_share
from tritune.search.surrogate.posterior import Surrogate

MIN_VALUE = 0.0022
"""The expected gain, as a share, for which one more measurement is made."""
MIN_VALUE_FOR_BASELINE = 0.03
"""The baseline's load only sets the gain that is printed, unless the best point's lead is small."""
SMALL_LEAD = 0.2
PATIENCE = 7
"""MIN_VALUE has doubled after this many measurements, times the root of the number of knobs and loads."""
ON_A_PLATEAU = 10
"""A factor on MIN_VALUE once more configs are level with the best than there are knobs and loads.

Something that no knob changes is then the limit, as when a GPU is full.
"""
TIE = 0.01
"""Estimates this close are equal. They pool many readings, so this is less than the noise of one."""
SHORT_QUEUE = 0.15
"""A server may take more load while less than this share of its requests wait."""
POOL = 48
ROUNDS = 3
"""A space larger than the pool is evaluated in rounds, each of variations on the most promising so far."""
MAX_OBSERVATIONS = 100
"""The surrogate's cost is cubic in these."""
MODELS_AT_FULL_EFFORT = 5
"""With more models than this, POOL and MAX_OBSERVATIONS shrink so that a step stays under a second."""


class Auto:
    ending = Note(reason=Reason.CONVERGED, message="No further measurement was likely to find a better config.")

    def __init__(self, evidence: Evidence) -> None:
        self.problem, self.evidence = evidence.problem, evidence
        self.seed = [abs(self.problem.seed), len(evidence.history)]
        self.failures = Failures(evidence)
        self.eligible = {m.point for m in evidence.eligible if not self.failures.ruling_out(m.point.candidate)}
        # A colocated target brings its own loads and metrics, and costs as much as three more members.
        models = len(self.problem.configs) + 3 * (len(self.problem.targets) - 1)
        self.effort = MODELS_AT_FULL_EFFORT / max(models, MODELS_AT_FULL_EFFORT)

    def next_point(self) -> Point | None:
        """The baseline's best load, then the search, then a test of what the serving model says cannot help."""
        if not self.estimates:
            return self._first_that_works()
        own = [each for each in self.estimates if each.point.candidate == self.problem.baseline]
        if len(own) in (1, len(self.estimates)):
            min_value = MIN_VALUE if len(own) == 1 else MIN_VALUE_FOR_BASELINE
            if point := self._baseline_point(own, min_value):
                return point
        lead = self._lead(own)
        # A gain too small to be confirmed would not unseat the baseline.
        acquisition = Acquisition(self.evidence, self.surrogate, self.estimates, max(SMALLEST_GAIN - lead, 0))
        if (found := self._most_promising(acquisition)) and found.value > self._min_value():
            return acquisition.point(found)
        best = self.estimates[0]
        untested = chain(
            challenges.below_a_rejection(self.evidence, best),
            challenges.of_untried_options(self.evidence, best),
            challenges.of_unmoved_knobs(self.evidence, best),
            challenges.of_a_lower_load(self.evidence, self._favourite()),
        )
        if (point := self._more_load(best) or next(untested, None)) or not own:
            return point
        point = self._baseline_point(own, 2 * MIN_VALUE_FOR_BASELINE if lead > SMALL_LEAD else MIN_VALUE)
        return point or next(challenges.of_the_baselines_load(self.evidence, own), None)

    def contenders(self) -> list[Contender]:
        means = self.estimates or [mean for mean in self.evidence.eligible if mean.point in self.eligible]
        return [Contender.of(self.problem, each, TIE) for each in means]

    @cached_property
    def surrogate(self) -> Surrogate:
        return Surrogate(self.evidence, self._observations, np.random.default_rng(self.seed))

    @cached_property
    def estimates(self) -> list[Observation]:
        """The points that may win, with the surrogate's figures, best first."""
        if not self._observations:
            return []
        found = [each for each in self.surrogate.estimates() if each.point in self.eligible]
        return sorted(found, key=lambda each: rank_key(self.problem, each.readings), reverse=True)

    @cached_property
    def _observations(self) -> list[Observation]:
        """All that can be learnt from; of a long history, the baseline's, the latest, the best and a few others."""
        means = _usable(self.evidence)
        tenth = max(round(self.effort * MAX_OBSERVATIONS / 10), 4)
        if len(means) <= 10 * tenth:
            return means
        ranked = sorted(means, key=lambda m: (m.point in self.eligible, rank_key(self.problem, m.readings)))[::-1]
        own = [mean for mean in ranked if mean.point.candidate == self.problem.baseline]
        kept = [*own[:tenth], *means[-4 * tenth :], *ranked[: 3 * tenth], *means[:: len(means) // (2 * tenth)]]
        return list({mean.point: mean for mean in kept}.values())

    def _favourite(self) -> Observation:
        point = favourite(self.problem, self.contenders()).point
        return next(each for each in self.estimates if each.point == point)

    def _lead(self, own: Sequence[Observation]) -> float:
        """The best point's score over the baseline's, if both keep the constraints."""
        ranks = [rank_key(self.problem, each.readings) for each in (self.estimates[0], *own[:1])]
        return ranks[0].score - ranks[1].score if own and ranks[1].keeps_constraints else math.inf

    def _min_value(self) -> float:
        """The bar rises as the search drags on, since a rough server always leaves something unexplored."""
        knobs = sum(len(axis.values) > 1 for config in self.problem.configs for axis in space.axes_of(config))
        dimensions = knobs + len(self.problem.targets)
        dragging = min(1 + (len(self.evidence.history) / (PATIENCE * math.sqrt(dimensions))) ** 3, 8)
        return MIN_VALUE * dragging * (ON_A_PLATEAU if self._level_with_the_best() > dimensions else 1)

    def _level_with_the_best(self) -> int:
        """How many other configs peak at about the best's score, within the limits or past them."""
        best, scores = rank_key(self.problem, self.estimates[0].readings), dict[Candidate, float]()
        for each in self.estimates if best.keeps_constraints else ():
            candidate, score = each.point.candidate, rank_key(self.problem, each.readings).score
            scores[candidate] = max(score, scores.get(candidate, score))
        scores.pop(self.estimates[0].point.candidate, None)
        return sum(abs(score - best.score) < challenges.PLATEAU for score in scores.values())

    def _most_promising(self, acquisition: Acquisition) -> Suggestion | None:
        problem = proposals.without_idle_knobs(self.failures.widened(), self.estimates)
        if space.candidate_count(problem) <= max(self.effort * POOL, 1):
            return max(acquisition.evaluate(space.candidates(problem)), key=lambda each: each.value, default=None)
        rng, best = np.random.default_rng(self.seed), acquisition.best.point.candidate
        parents = [best, *list(dict.fromkeys(each.point.candidate for each in self.estimates))[:3]]
        count = max(round(self.effort * POOL), 2)
        # At least the largest of the coarse grid, which moves every model at once.
        pool = [*parents, *list(proposals.spread(problem))[-count:]]
        if acquisition.serving in acquisition.best_loads:
            pool.append(acquisition.serving)
        evaluated: set[Candidate] = set()
        found: list[Suggestion] = []
        for _ in range(ROUNDS):
            pool += proposals.variations(problem, parents, rng, count)
            pool = [candidate for candidate in dict.fromkeys(pool) if candidate not in evaluated]
            evaluated.update(pool)
            found = sorted([*found, *acquisition.evaluate(pool)], key=lambda each: each.value, reverse=True)
            parents, pool = [best, *(each.candidate for each in found[:3])], []
        return found[0] if found else None

    def _baseline_point(self, own: Sequence[Observation], min_value: float) -> Point | None:
        acquisition = Acquisition(self.evidence, self.surrogate, own)
        found = acquisition.evaluate([self.problem.baseline])
        return acquisition.point(found[0]) if found and found[0].value > min_value else self._more_load(own[0])

    def _more_load(self, best: Observation) -> Point | None:
        """Twice the load, for each target that shows no sign of saturation.

        This needs no serving model, so it also finds the best load of a server that does more at once than its
        config says.
        """
        own = [each for each in self.estimates if each.point.candidate == best.point.candidate]
        load = list(best.point.load)
        for index, (target, traffic) in enumerate(zip(self.problem.targets, best.point.load, strict=True)):
            speed, concurrency = best.readings[index][Metric.THROUGHPUT], traffic.concurrency
            others = [(each.point.load[index].concurrency, each.readings[index][Metric.THROUGHPUT]) for each in own]
            if (
                any(objective.metric is Metric.THROUGHPUT for objective in target.objectives)
                and queued_share(traffic, best.readings[index]) < SHORT_QUEUE
                and challenges.has_room(self.problem, best, index)
                and not any(c >= 1.5 * concurrency or (1.5 * c <= concurrency and s > 0.9 * speed) for c, s in others)
            ):
                higher = [c for c in target.concurrency.values if c > concurrency and target.concurrency.listed]
                wanted = space.nearest_concurrency(target, min(higher, default=2 * concurrency))
                load[index] = traffic.model_copy(update={"concurrency": wanted})
        point = Point(best.point.candidate, tuple(load))
        return None if point in self.evidence.repeats or self.evidence.has_failed(point) else point

    def _first_that_works(self) -> Point | None:
        """With no reading to learn from, try the likeliest candidates at the lowest load."""
        problem = self.failures.widened()
        pool = list(proposals.spread(problem))
        pool += proposals.variations(problem, pool, np.random.default_rng(self.seed), ROUNDS * POOL)
        feasibility, load = Feasibility(self.evidence), space.lowest_load(self.problem)
        points = [Point(candidate, load) for candidate in pool if feasibility.of(candidate)]
        untried = [each for each in points if each not in self.evidence.repeats and not self.evidence.has_failed(each)]
        return max(untried, key=lambda point: feasibility.of(point.candidate), default=None)


def _usable(evidence: Evidence) -> list[Observation]:
    return [m for m in evidence.means.values() if all(r.get(Metric.THROUGHPUT, 0) > 0 for r in m.readings)]
