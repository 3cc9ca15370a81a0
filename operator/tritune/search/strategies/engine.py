"""Auto for an LLM engine: learn all that the loaded config can tell, and reload only for a likely gain.

Under a load of n, an engine that may run more behaves like one that may run n. So one config shows the whole curve up
to its own limit, and a reload is needed only for more sequences, another token budget or another key.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import product
from typing import NamedTuple

import numpy as np

from tritune.api.metrics import Metric
from tritune.api.reasons import Reason
from tritune.api.results import Note
from tritune.search import overload, space
from tritune.search.contenders import Contender
from tritune.search.engine import failures
from tritune.search.engine.posterior import EnginePosterior
from tritune.search.evidence import Evidence
from tritune.search.problem import Candidate, Point
from tritune.search.ranking import PRICE_OF_SAFETY, SMALLEST_GAIN, Rank, bounds, log, objective_shares, rank_key
from tritune.search.steps import Observation
from tritune.search.strategies import proposals
from tritune.search.strategies.failures import Failures
from tritune.search.surrogate.features import Array

WORTH_A_MEASUREMENT, WORTH_A_RELOAD = 0.006, 0.01
"""The expected gain, as a share."""
PATIENT_FOR = 5
"""Configs, after which the bar for a reload has doubled."""
MOST_LOADS = 8
"""For one config."""
MOST_REPEATS = 2
GROWTH = 8
"""A load may be this many times the most requests that have run at once."""
LOWER, CLEARLY_BETTER = 0.8, 0.06
TIE = 0.01
CHANGE_PENALTY = 0.004
"""The score that is given up for each key that differs from the user's own."""
LIMIT_MARGIN = 0.01
NEARER_MISS = 0.12
MOST_IN_A_POOL = 400
OF_THE_SEQUENCES = (1 / 16, 1 / 8, 1 / 4, 1 / 2.8, 1 / 2, 1 / 1.6, 1 / 1.3, 1 / 1.15, 1, 1.08, 1.5)
OF_THE_BEST = (0.5, 0.7, 0.84, 0.92, 0.96, 1, 1.04, 1.09, 1.19, 1.4, 2, 4)
"""The loads to evaluate."""


class Suggestion(NamedTuple):
    value: float
    point: Point


class EngineSearch:
    ending = Note(reason=Reason.CONVERGED, message="No further reload was likely to find a better config.")

    def __init__(self, evidence: Evidence) -> None:
        self.problem, self.evidence, self.failures = evidence.problem, evidence, Failures(evidence)
        self._target, self._own = self.problem.targets[0], self.problem.baseline
        self._means = [mean for mean in evidence.means.values() if mean.readings[0].get(Metric.THROUGHPUT)]
        self._working = {mean.point.candidate for mean in self._means} - evidence.failed_configs.keys()

    def next_point(self) -> Point | None:
        if not self._estimates:
            return self._first_that_works()
        loaded, leader = self.evidence.history[-1].point.candidate, self._estimates[0].point.candidate
        if loaded in self._working and (point := self._while_loaded(loaded)):
            return point
        tried = {seen.point.candidate for seen in self.evidence.history}
        found = self._most_promising([each for each in self._pool() if each != loaded], self._estimates[0])
        # The formula alone is no reason to keep the user's config.
        bar = WORTH_A_RELOAD * (1 + (len(tried) / PATIENT_FOR) ** 3) if len(self._working) > 1 or len(tried) > 2 else -1
        if found and found.value > bar:
            return found.point
        return self._overload_probe(leader)

    def contenders(self) -> list[Contender]:
        return [
            replace(Contender.of(self.problem, each, TIE), overloads=self._overloads(each.point.candidate))
            for each in self._estimates
        ]

    def _while_loaded(self, loaded: Candidate) -> Point | None:
        """The baseline's best load sets the gain, so it is found whether or not it may win."""
        own = [each for each in self._estimates if each.point.candidate == loaded]
        to_beat = own[0] if own and loaded == self._own else self._estimates[0]
        count = sum(seen.point.candidate == loaded for seen in self.evidence.history)
        found = self._most_promising([loaded], to_beat) if count < MOST_LOADS else None
        if found and found.value > WORTH_A_MEASUREMENT * (1 + (count / 4) ** 3):
            return found.point
        if count < MOST_LOADS + 2 and (point := self._lower_load(own, to_beat)):
            return point
        is_near = own and self._rank(own[0]).score > self._rank(to_beat).score - 2 * TIE
        return self._overload_probe(loaded) if is_near else None

    def _lower_load(self, own: Sequence[Observation], to_beat: Observation) -> Point | None:
        """For a config that is clearly better but for a limit, whatever the formula expects of less load."""
        kept = max((each.point.load[0].level for each in own if self._rank(each).keeps_constraints), default=0)
        above = [each for each in own if each.point.load[0].level > kept]
        if (lowest := min(above, key=lambda each: each.point.load[0].level, default=None)) is None:
            return None
        level, lead = lowest.point.load[0].level, self._rank(lowest).score - self._rank(to_beat).score
        lower = space.nearest_concurrency(self._target, max(LOWER * level, math.sqrt(kept * level)))
        point = Point(lowest.point.candidate, (self._target.traffic(lower, 1),))
        return (
            point
            if lead > CLEARLY_BETTER and point not in self.evidence.repeats and not self.evidence.has_failed(point)
            else None
        )

    def _overload_probe(self, candidate: Candidate) -> Point | None:
        if not self._limits or overload.breach(self.problem, self._means, candidate) is not None:
            return None
        point = overload.next_probe(self.problem, self._means, candidate)
        return None if point in self.evidence.repeats or self.evidence.has_failed(point) else point

    @cached_property
    def _limits(self) -> bool:
        return bool(overload.pace_limits(self.problem))

    @cached_property
    def _posterior(self) -> EnginePosterior:
        rng = np.random.default_rng([abs(self.problem.seed), len(self.evidence.history)])
        return EnginePosterior(self.evidence, self._means, rng)

    @cached_property
    def _smoothed(self) -> list[Observation]:
        return self._posterior.estimates() if self._means else []

    @cached_property
    def _estimates(self) -> list[Observation]:
        """The points that may win, best first."""
        eligible = {mean.point for mean in self.evidence.eligible if not self.failures.ruling_out(mean.point.candidate)}
        found = [each for each in self._smoothed if each.point in eligible]
        return sorted((each for each in found if self._rank(each).score > -math.inf), key=self._rank, reverse=True)

    def _overloads(self, candidate: Candidate) -> bool:
        past = overload.breach(self.problem, self._smoothed, candidate) if self._limits else None
        return (past or 0) > (overload.TOLERANCE if candidate == self._own else 0)

    @cached_property
    def _cost_of_overloading(self) -> float:
        """It rules a config out, unless the user's own does no better."""
        return PRICE_OF_SAFETY if self._overloads(self._own) or self._own not in self._working else math.inf

    def _rank(self, seen: Observation) -> Rank:
        rank, candidate = rank_key(self.problem, seen.readings), seen.point.candidate
        cost = self._cost_of_overloading if self._overloads(candidate) else 0
        return rank._replace(score=rank.score - cost - self._handicap(candidate))

    def _handicap(self, candidate: Candidate) -> float:
        """A gain too small to be confirmed would not unseat the baseline."""
        if candidate == self._own:
            return 0
        return SMALLEST_GAIN * (not self._overloads(self._own)) + CHANGE_PENALTY * sum(len(s.fields) for s in candidate)

    def _most_promising(self, pool: Sequence[Candidate], to_beat: Observation) -> Suggestion | None:
        """By the expected gain at a config's best load, which it costs no reload to find."""
        chances = {candidate: chance for candidate in pool if (chance := self._chance(candidate))}
        if not chances:
            return None
        loads = np.array([self._loads(candidate, to_beat) for candidate in chances], float)
        gains = self._gains([*chances], self._posterior.sample([*chances], loads), to_beat)
        by_load, found = gains.mean(axis=-1), []
        for (candidate, chance), levels, own, best in zip(
            chances.items(), loads, by_load, gains.max(axis=1), strict=True
        ):
            is_new = candidate not in self._working
            # With no gain in sight, the load nearest to the best one says most.
            order = np.lexsort((abs(np.log(levels[:-1] / to_beat.point.load[0].level)), -own))
            points = ((place, Point(candidate, (self._target.traffic(levels[place], 1),))) for place in order)
            for place, point in points:
                if is_new or (
                    len(self.evidence.repeats.get(point, ())) < MOST_REPEATS and not self.evidence.has_failed(point)
                ):
                    found.append(Suggestion(chance * float(best.mean() if is_new else own[place]), point))
                    break
        open_ones = (each for each in found if not self.evidence.has_failed(each.point))
        return max(open_ones, key=lambda each: each.value, default=None)

    def _gains(self, candidates: Sequence[Candidate], samples: dict[Metric, Array], to_beat: Observation) -> Array:
        """[candidate, load, sample]. Each candidate's last load is its overload, and is left out."""
        best = self._rank(to_beat)
        breach = np.zeros_like(next(iter(samples.values())))
        gain = breach - best.score - np.array([self._handicap(each) for each in candidates])[:, None, None]
        for _, metric, share in objective_shares(self.problem):
            gain += share * samples.get(metric, 0)
        overloads = np.zeros_like(breach[:, -1:], bool)
        for bound in (bound for bound in bounds(self.problem) if bound.metric in samples):
            past = (samples[bound.metric] - log(bound.limit)) * (1 if bound.is_upper else -1) + LIMIT_MARGIN
            breach += np.maximum(past, 0)
            overloads |= (past[:, -1:] > 0) & (bound in overload.pace_limits(self.problem))
        if candidates == [self._own]:
            overloads[:] = self._overloads(self._own)
        if best.keeps_constraints:
            gain = np.maximum(gain - np.where(overloads, self._cost_of_overloading, 0), 0) * (breach == 0)
        else:
            missed = sum(
                max(-bound.room(to_beat.readings), 0) for bound in bounds(self.problem) if bound.metric in samples
            )
            gain = np.where(breach > 0, NEARER_MISS * np.maximum(missed - breach, 0), 1 + np.clip(gain, -0.5, 1))
        return np.asarray(gain[:, :-1])

    def _loads(self, candidate: Candidate, best: Observation) -> list[int]:
        sequences, level = self.problem.engine_value("Sequences", candidate), best.point.load[0].level
        wanted = [*(share * sequences for share in OF_THE_SEQUENCES), sequences + 1, *(t * level for t in OF_THE_BEST)]
        # A measurement lasts several latencies, so a long queue is dear.
        ceiling = self._ceiling * (1 if candidate in self._working else 2)
        levels = (space.nearest_concurrency(self._target, min(each, ceiling)) for each in wanted)
        return [*levels, overload.queueing_load(self.problem, candidate)]

    @cached_property
    def _ceiling(self) -> float:
        return GROWTH * max(2, *map(overload.running, self._means))

    def _chance(self, candidate: Candidate) -> float:
        """That it works."""
        if candidate in self.evidence.failed_configs or self.failures.ruling_out(candidate):
            return 0
        if candidate in self._working:
            return 1
        failed = self.evidence.failed_configs.items()
        chances = (failures.chance(self.problem, candidate, c, seen.reason, self._working) for c, seen in failed)
        return math.prod(chances) * space.is_legal(self.problem, candidate)

    def _pool(self) -> list[Candidate]:
        if space.candidate_count(self.problem) <= MOST_IN_A_POOL:
            return list(space.candidates(self.problem))
        leader = self._estimates[0].point.candidate if self._estimates else self._own
        rng = np.random.default_rng([abs(self.problem.seed), len(self.evidence.history)])
        near = (leader, *proposals.variations(self.problem, [leader], rng, MOST_IN_A_POOL // 2))
        return list(dict.fromkeys((*near, *self._with_any_batching(leader))))

    def _with_any_batching(self, candidate: Candidate) -> Iterator[Candidate]:
        for index, config in enumerate(self.problem.configs):
            if config.engine:
                free = [config.engine.paths.get(role) for role in ("Sequences", "Tokens")]
                pairs = zip((*config.fields, *space.KNOBS), space.nearest_values(config, candidate[index]), strict=True)
                choices = (config.fields[name].values if name in free else (value,) for name, value in pairs)
                for values in product(*choices):
                    yield (*candidate[:index], space.settings_from(config, values), *candidate[index + 1 :])

    def _first_that_works(self) -> Point | None:
        points = (Point(candidate, space.lowest_load(self.problem)) for candidate in self._pool())
        untried = (p for p in points if p not in self.evidence.repeats and not self.evidence.has_failed(p))
        return max(
            (p for p in untried if self._chance(p.candidate)), key=lambda p: self._chance(p.candidate), default=None
        )
