"""Auto: predict every config's figures, measure the one that promises most, and stop when none promises enough.

Loading a config costs far more than measuring it, so the planner first learns what it can from the one that is loaded.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import chain
from typing import NamedTuple

import numpy as np

from tritune.api.goals import Objective
from tritune.api.knobs import HIGHEST_RATE, LOWEST_RATE
from tritune.api.metrics import Metric
from tritune.api.reasons import Reason
from tritune.api.results import Note
from tritune.search import overload, proposals, space
from tritune.search.concurrencies import PLATEAU, Concurrencies
from tritune.search.contenders import Contender, favourite
from tritune.search.decision import WORTH_HAVING, worth_having
from tritune.search.evidence import Evidence
from tritune.search.feasibility import Feasibility
from tritune.search.forecast import NEGLIGIBLE_GAIN, Loads, Prospect
from tritune.search.performance.batching import Batching
from tritune.search.performance.engine import ContinuousBatching
from tritune.search.performance.model import RULED_OUT, PerformanceModel
from tritune.search.problem import Axis, Candidate, Point, Problem, Rates
from tritune.search.ranking import SMALLEST_GAIN, beats, meets_constraints, rank_key
from tritune.search.rates import RequestRates
from tritune.search.steps import Observation

FOR_THE_BASELINE, SMALL_LEAD = 0.03, 0.2
"""What a measurement of the baseline must promise. Unless the lead is small, it changes only the printed gain."""
LIKELY_TO_WIN = 0.2
"""If another config promises this gain, the loaded one gets no further measurements."""
UNDER_A_RATE = 3.5
"""A factor on the price of a reload, since a new leader also needs readings at a rate."""
PATIENCE = 7
"""The prices of a step double after this many measurements, times the root of the number of knobs and loads."""
ON_A_PLATEAU = 10
"""A factor on them once more configs are level with the best than there are knobs and loads, as when a GPU is full.

Under a rate, two such configs already double them.
"""
TIE = 0.01
"""Estimates this close are equal. They pool many readings, so this is less than the noise of one."""
AT_ONCE, ROUNDS = 48, 3
"""A space larger than the pool is evaluated in rounds, each of variations on the most promising so far."""
MAX_OBSERVATIONS = 100
"""The model's cost is cubic in these."""
MODELS_AT_FULL_EFFORT = 5
"""With more models than this, the pool and MAX_OBSERVATIONS shrink so that a step stays under a second."""


class Suggestion(NamedTuple):
    value: float
    """The expected gain, as a share."""
    point: Point


class Planner:
    ending = Note(reason=Reason.CONVERGED, message="No further measurement was likely to find a better config.")

    def __init__(self, evidence: Evidence, priors: Sequence[Observation] = ()) -> None:
        """`priors` are another run's readings. They inform the model, and are never put up for confirmation."""
        self.problem, self.evidence, self.first_evidence = evidence.problem, evidence, evidence.at_a_concurrency
        self._priors, self._feasibility = priors, Feasibility(self.first_evidence)
        self._tried = {seen.point.candidate for seen in (*evidence.history, *self.first_evidence.history)}
        # A colocated target brings its own loads and metrics, and costs as much as three more members.
        models = len(self.problem.configs) + 3 * (len(self.problem.targets) - 1)
        self._effort = MODELS_AT_FULL_EFFORT / max(models, MODELS_AT_FULL_EFFORT)

    def next_point(self) -> Point | None:
        return self._next_point

    @cached_property
    def _next_point(self) -> Point | None:
        if not self._prospects:
            return self._first_that_works()
        best, loaded, baseline = self._prospects[0], self.evidence.loaded, self.problem.baseline
        prices, own = self._model.prices, self._best_of(baseline)
        if own and loaded == baseline:
            # Its best load sets the gain, so that is found whether or not it may win.
            is_first = sum(seen.point.candidate == baseline for seen in self.first_evidence.history) == 1
            if point := self._settled(own, prices.measurement if is_first else FOR_THE_BASELINE):
                return point
        # The same point again shows best what has changed.
        again = self._loads.earlier_winner
        if again and again.candidate not in self._tried and self._feasibility.of(again.candidate):
            return again
        others = self._most_promising(best)
        if loaded != baseline and self._best_of(loaded):
            price = others[0].value / prices.reload_cost if others else 0
            if point := self._worth(
                prices.measurement, [s for s in self._suggestions([loaded], best) if s.value > price]
            ):
                return point
        if loaded == best.candidate and not self._worth(LIKELY_TO_WIN, others) and (point := self._settled(best)):
            return point
        reload = prices.reload * (UNDER_A_RATE if self.problem.is_open_loop else 1)
        if (
            point := self._worth(reload, others)
            or self._settled(best)
            or next(self._assumptions_to_test(best, others), None)
        ):
            return point
        return self._settled(own, 2 * FOR_THE_BASELINE if self._lead > SMALL_LEAD else reload) if own else None

    def contenders(self) -> list[Contender]:
        """A config that cannot keep up with its rate is included only if it is the leader or the baseline."""
        leaders = [*self._prospects[:1], self._best_of(self.problem.baseline)]
        own = (mean for mean in self.evidence.eligible if mean.point.candidate == self.problem.baseline)
        sustained = [mean for mean in own if meets_constraints(self.problem, mean.readings)]
        # If the baseline's predicted rate fails, one that it was seen to sustain takes its place.
        found = [Contender.of(self.problem, mean, TIE) for mean in sustained if self.problem.seeks_a_rate]
        for each in self._prospects:
            if not each.strain or (each in leaders and not self.evidence.has_failed(each.estimate.point)):
                plain = Contender.of(self.problem, each.estimate, TIE)
                rank = each.rank(self.problem)._replace(score=plain.rank.score)
                found.append(replace(plain, rank=rank, overloads=self._model.overloads(each.candidate)))
        return found

    @cached_property
    def _model(self) -> PerformanceModel:
        evidence, needed = self.first_evidence, {Metric.THROUGHPUT, *self.problem.metrics}
        whole = (
            each for each in self._priors if not each.failed and all(needed <= own.keys() for own in each.readings)
        )
        earlier = _usable(Evidence(evidence.problem, whole).eligible)
        if self.problem.has_engine:
            return ContinuousBatching.fitted_to(evidence, self._observations, earlier)
        model = Batching.for_rates if self.problem.is_open_loop else Batching
        return model(evidence, self._observations, earlier)

    @cached_property
    def _loads(self) -> Loads:
        probes = Concurrencies(self._model)
        return RequestRates(self.evidence, probes) if self.problem.is_open_loop else probes

    @cached_property
    def _observations(self) -> list[Observation]:
        """What the model is fitted to. Of a long history: the baseline's, the latest, the best and a few others."""
        means, eligible = _usable(self.first_evidence.means.values()), {m.point for m in self.first_evidence.eligible}
        tenth = max(round(self._effort * MAX_OBSERVATIONS / 10), 4)
        if len(means) <= 10 * tenth:
            return means
        ranked = sorted(means, key=lambda m: (m.point in eligible, rank_key(self.problem, m.readings)))[::-1]
        own = [mean for mean in ranked if mean.point.candidate == self.problem.baseline]
        kept = [*own[:tenth], *means[-4 * tenth :], *ranked[: 3 * tenth], *means[:: len(means) // (2 * tenth)]]
        return list({mean.point: mean for mean in kept}.values())

    @cached_property
    def _prospects(self) -> list[Prospect]:
        """The best first."""
        failures, failed = self._feasibility.failures, self.first_evidence.failed_configs
        found = (each for each in (self._loads.prospects if self._observations else ()) if each.penalty < RULED_OUT)
        safe = (each for each in found if each.candidate not in failed and not failures.ruling_out(each.candidate))
        return sorted(safe, key=lambda each: each.rank(self.problem), reverse=True)

    def _best_of(self, candidate: Candidate) -> Prospect | None:
        return next((each for each in self._prospects if each.candidate == candidate), None)

    @cached_property
    def _lead(self) -> float:
        """The best point's score over the baseline's, if both keep the constraints."""
        own = self._best_of(self.problem.baseline)
        if own is None or not own.rank(self.problem).keeps_constraints or self._model.overloads(own.candidate):
            return math.inf
        best, baseline = (rank_key(self.problem, each.estimate.readings) for each in (self._prospects[0], own))
        return best.score - baseline.score

    def _settled(self, best: Prospect, price: float = math.inf) -> Point | None:
        """The next measurement that a config needs before its best point can be relied on."""
        found = self._suggestions([best.candidate], best, head_start=False) if price < math.inf else []
        if found and found[0].value > price * self._scale:
            return found[0].point
        return next(self._loads.follow_ups(best), None) or overload.due_probe(self.first_evidence, best.candidate)

    def _worth(self, price: float, ranked: Sequence[Suggestion]) -> Point | None:
        """Prices rise as the search drags on, since a rough server always leaves something unexplored."""
        knobs = sum(len(axis.values) > 1 for config in self.problem.configs for axis in space.axes_of(config))
        dimensions = knobs + len(self.problem.targets)
        dragging = min(1 + (self._model.experience / (PATIENCE * math.sqrt(dimensions))) ** 3, 8)
        price *= self._scale * dragging
        if self._level_with_the_best > dimensions:
            price *= ON_A_PLATEAU
        elif self._level_with_the_best > 1 and self.problem.is_open_loop:
            price *= 2
        return ranked[0].point if ranked and ranked[0].value > price else None

    @cached_property
    def _scale(self) -> float:
        """A factor on the prices, since only a large gain in a tail under random arrivals can be confirmed."""
        return worth_having(self.problem) / WORTH_HAVING

    @cached_property
    def _level_with_the_best(self) -> int:
        """How many other configs peak at about the best's score, within the limits or past them."""
        ranks = [(each.candidate, rank_key(self.problem, each.estimate.readings)) for each in self._prospects]
        (leader, best), peaks = ranks[0], dict(sorted(ranks, key=lambda pair: pair[1].score))
        level = (c for c, rank in peaks.items() if c != leader and abs(rank.score - best.score) < PLATEAU)
        return len(list(level)) * best.keeps_constraints

    def _suggestions(self, pool: Iterable[Candidate], best: Prospect, *, head_start: bool = True) -> list[Suggestion]:
        """Each candidate that may work at its most promising load, the most promising first.

        value = p (E[I] + second_load (E[max of I over loads] - E[I])), with the chance p that the config works
        """
        chances = {candidate: chance for candidate in pool if (chance := self._feasibility.of(candidate))}
        candidates, found = list(chances), []
        # A gain too small to be confirmed would not unseat the baseline.
        needed = max(SMALLEST_GAIN - self._lead, 0) * head_start + NEGLIGIBLE_GAIN * (self._scale - 1)
        for start in range(0, len(candidates), AT_ONCE):
            if (forecast := self._loads.forecast(candidates[start : start + AT_ONCE], best)) is None:
                continue
            gains, (scores, breaches) = forecast.improvement(self.problem, best, needed), forecast.merits(self.problem)
            by_load, by_row, merits = (
                gains.mean(axis=-1),
                gains.max(axis=1).mean(axis=-1),
                (scores - 3 * breaches).mean(-1),
            )
            for row, candidate in enumerate(forecast.candidates):
                own, share = by_load[row], self._model.prices.second_load * (candidate not in self._tried)
                for place in np.lexsort((-merits[row], -own)):
                    if point := forecast.point(row, place):
                        value = chances[candidate] * (own[place] + share * (by_row[row] - own[place]))
                        found.append(Suggestion(float(value + 1e-9 * merits[row, place]), point))
                        break
        return sorted(found, key=lambda each: each.value, reverse=True)

    def _most_promising(self, best: Prospect) -> list[Suggestion]:
        """The suggestions for the configs that are not loaded."""
        problem = proposals.without_idle_knobs(self._widened, self._model.estimates)
        count, done = max(round(self._effort * self._model.prices.pool), 2), {self.evidence.loaded}
        if space.candidate_count(problem) <= count:
            return self._suggestions((each for each in space.candidates(problem) if each not in done), best)
        parents, found = list(dict.fromkeys(each.candidate for each in self._prospects))[:4], list[Suggestion]()
        # At least the largest of the coarse grid, which moves every model at once.
        pool, rng = [*parents, *list(proposals.spread(problem))[-count:]], self._rng()
        for _ in range(ROUNDS):
            pool += proposals.variations(problem, parents, rng, count)
            pool = [candidate for candidate in dict.fromkeys(pool) if candidate not in done]
            done.update(pool)
            found = sorted([*found, *self._suggestions(pool, best)], key=lambda each: each.value, reverse=True)
            ranked = [each.point.candidate for each in found]
            parents = [best.candidate, *ranked[:3]]
            pool = [proposals.combined(best.candidate, ranked), *proposals.neighbours(problem, parents[:2][-1])][:count]
        return found

    def _assumptions_to_test(self, best: Prospect, others: Sequence[Suggestion]) -> Iterator[Point]:
        """What is measured before the search stops, although the model expects nothing of it."""
        problem, tried = self._widened, self._tried
        groups = chain(self._below_a_rejection(best), proposals.with_untried_values(problem, best.candidate, tried))
        if isinstance(self._model, ContinuousBatching):
            groups = chain(groups, ([each] for each in [self._model.with_a_wider_step] if each))
        else:
            groups = chain(
                groups, ([each] for each in proposals.with_unmoved_knobs_raised(problem, best.candidate, tried))
            )
        for group in groups:
            yield from (each.point for each in self._suggestions((c for c in group if c not in tried), best)[:1])
        if tried == {problem.baseline}:
            yield from (each.point for each in others[:1])
        if contenders := self.contenders():
            winner = favourite(problem, contenders).point
            for each in (each for each in self._prospects if each.estimate.point == winner):
                yield from chain(self._loads.last_looks(each), filter(None, [self._settled(each)]))

    def _below_a_rejection(self, best: Prospect) -> Iterator[list[Candidate]]:
        """For each rejected config that was clearly better than the best, those with one knob moved by a step."""
        to_beat, failed = rank_key(self.problem, best.estimate.readings), self.first_evidence.failed_configs
        rejected = (mean for mean in self.evidence.means.values() if mean.point.candidate in failed)
        better = (m.point.candidate for m in rejected if beats(rank_key(self.problem, m.readings), to_beat, PLATEAU))
        for candidate in () if self.problem.has_engine else dict.fromkeys(better):
            yield list(proposals.neighbours(self._widened, candidate))

    def _first_that_works(self) -> Point | None:
        """With no reading to learn from, try the likeliest candidates at the lowest load."""
        evidence, pool = self.first_evidence, list(proposals.spread(self._widened))
        pool += proposals.variations(self._widened, pool, self._rng(), ROUNDS * AT_ONCE)
        points = (Point(each, space.lowest_load(evidence.problem)) for each in pool if self._feasibility.of(each))
        untried = (each for each in points if each not in evidence.repeats and not evidence.has_failed(each))
        return max(untried, key=lambda point: self._feasibility.of(point.candidate), default=None)

    @cached_property
    def _widened(self) -> Problem:
        return self._feasibility.failures.widened()

    def _rng(self) -> np.random.Generator:
        return np.random.default_rng([abs(self.problem.seed), len(self.first_evidence.history)])


def _usable(means: Iterable[Observation]) -> list[Observation]:
    return [mean for mean in means if all(own.get(Metric.THROUGHPUT, 0) > 0 for own in mean.readings)]


def predicted_latencies(
    problem: Problem,
    history: Sequence[Observation],
    candidates: Sequence[Candidate],
    target: int = 0,
    metric: Metric = Metric.LATENCY_P99,
) -> list[list[tuple[float, float]]]:
    """For each config: requests a second, with the milliseconds that are expected. Empty unless it was measured."""
    any_rate = Axis((LOWEST_RATE, float(HIGHEST_RATE)))
    targets = (
        replace(t, objectives=(Objective(metric=metric),), rates=t.rates or Rates(any_rate, t.random_arrivals))
        for t in problem.targets
    )
    planner = Planner(evidence := Evidence(replace(problem, targets=tuple(targets)), history))
    if not planner._observations:
        return [[] for _ in candidates]
    rates = RequestRates(evidence, Concurrencies(planner._model))
    return [rates.latencies(candidate, target, metric) for candidate in candidates]
