"""The losing side of a decision. Other work may have slowed a loser, so no decision rests on one measurement of it."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence

from tritune.api.metrics import Metric
from tritune.search import space
from tritune.search.confirmed import Confirmed, Standing
from tritune.search.contenders import Contender, level_at_most
from tritune.search.estimate import SLOWDOWN, WORST_SLOWDOWN, speed, top_speed
from tritune.search.evidence import Evidence
from tritune.search.problem import Point
from tritune.search.ranking import SMALLEST_GAIN, Rank, bounds, log, meets_constraints, rank_key
from tritune.search.stalls import TELLING_RATE
from tritune.search.steps import Observation

MOST_ON_A_NOISY_MACHINE = 8
"""The most losing configs that are measured again."""
MOST_PROBES = 4


class SecondLooks:
    def __init__(
        self,
        evidence: Evidence,
        contenders: Sequence[Contender],
        confirmed: Callable[[Point], Confirmed],
        worth_having: float,
    ) -> None:
        self.problem, self.evidence, self.contenders = evidence.problem, evidence, contenders
        self._of, self._worth_having = confirmed, worth_having
        self._tries = Counter(seen.point for seen in evidence.history if not seen.inherited)

    def due(self, best: Confirmed | None, baseline: Confirmed | None, *, is_open: bool) -> Point | None:
        """The next loser to measure again. `is_open` says that `best` is still in doubt."""
        if best is baseline and (probe := self._probe()):
            return probe
        is_won = best and best is not baseline and best.standing is not Standing.BREAKS and not is_open
        losers = [*self._of_the_baseline(best if is_won else None, baseline)]
        if not (is_won or self.problem.check_only):
            losers += self._of_other_configs(baseline)
        due = (point for point in losers if self._tries[point] < self._wanted(point) and self._has_a_chance(point))
        return min(due, key=self._tries.__getitem__, default=None)

    def faster_than(self, baseline: Confirmed) -> list[tuple[Point, Rank]]:
        """The other configs' points that measured better by a gain worth having, those nearest to the limits first."""
        enough = self._mean_rank(baseline.point).score + self._worth_having
        configs = {each.point.candidate for each in self.contenders} - {self.problem.baseline}
        ranks = {m.point: self._mean_rank(m.point) for m in self.evidence.eligible if m.point.candidate in configs}
        return sorted(((p, r) for p, r in ranks.items() if r.score > enough), key=lambda pair: pair[1], reverse=True)

    def may_have_lost_to_noise(
        self, best: Confirmed, baseline: Confirmed | None, rival: Confirmed | None
    ) -> Confirmed | None:
        """A point that would overturn the decision, and that may only have broken a constraint for other work."""
        if best.standing is Standing.BREAKS:
            # A rate that one reading held may only need to be lower.
            read = (seen for mean in self.evidence.eligible for seen in self.evidence.repeats[mean.point])
            has_held = self.problem.has_several_rates and any(meets_constraints(self.problem, s.readings) for s in read)
            return None if best.surely_breaks and not (best.rank.keeps_constraints or has_held) else best
        if baseline is None or not (self.evidence.may_be_noisy or best is baseline):
            return None
        if best is baseline:
            losers = [self._of(point) for point, _ in self.faster_than(baseline) if self._of(point) is not rival]
        elif self.problem.seeks_a_rate and baseline.standing is not Standing.BREAKS:
            return None  # it has been tried at the winner's rate, or is far from serving it
        else:
            enough = self._mean_rank(best.point).score - SMALLEST_GAIN
            own = (point for point in self.evidence.means if point.candidate == self.problem.baseline)
            losers = [self._of(p) for p in own if self._has_a_chance(p) and self._mean_rank(p).score > enough]
        for loser in losers:
            seems_to_keep = self._mean_rank(loser.point).keeps_constraints and not self.evidence.has_failed(loser.point)
            # Stalls may be the machine's, and the model's own hold up fewer requests under some lighter load.
            is_sure = loser.surely_breaks and not (best is baseline and loser.lost_to_stalls)
            if (loser.standing is Standing.BREAKS or not seems_to_keep) and not is_sure:
                return loser
        return None

    def may_hide_a_gain(self, baseline: Confirmed) -> bool:
        """Other configs have a short reading or two. Their rates are predicted, with no other work and no stalls."""
        evidence, probes = self.evidence, self.evidence.at_a_concurrency.eligible
        has_others = any(probe.point.candidate != self.problem.baseline for probe in probes)
        if self.problem.has_engine or not self.problem.seeks_a_rate:
            return has_others and evidence.noise.is_constant
        if evidence.noise.is_high or evidence.stalls.are_the_models:
            return has_others
        if evidence.stalls.at_rates and max(traffic.level for traffic in baseline.point.load) < TELLING_RATE:
            return True
        return (evidence.may_be_noisy or bool(evidence.stalls.at_rates)) and any(map(self._serves_far_more, probes))

    def _serves_far_more(self, probe: Observation) -> bool:
        """Than the baseline can. Only the job's own rates can be a gain."""
        parts = zip(self.problem.targets, probe.point.load, probe.readings, strict=True)
        served = tuple(
            target.traffic(level_at_most(target, own[Metric.THROUGHPUT] / sent.rows), sent.client_batch_size)
            for target, sent, own in parts
        )
        return log(self.evidence.baselines_utilization(served)) > SLOWDOWN

    def _probe(self) -> Point | None:
        """The predicted rates that leave the baseline ahead rest on one short probe of each other config."""
        if self.problem.has_engine or not self.problem.seeks_a_rate:
            return None
        probes = self.evidence.at_a_concurrency
        latest = {mean.point.candidate: mean.point for mean in probes.eligible}
        others = [point for candidate, point in latest.items() if candidate != self.problem.baseline]
        if not self.evidence.may_be_noisy:
            # A spell of other work that met no repeat shows only as a config that is far slower than the baseline.
            own = top_speed(probes.eligible, self.problem.baseline, default=0)
            others = [point for point in others if speed(probes.means[point]) < own - SLOWDOWN][-1:]
        return next((point for point in others[-MOST_PROBES:] if len(probes.repeats[point]) == 1), None)

    def _wanted(self, point: Point) -> int:
        """How many measurements in all."""
        evidence = self.evidence
        is_contradicted = evidence.was_served(point) if evidence.has_failed(point) else evidence.has_dropped(point)
        return (3 if evidence.may_be_noisy else 2) + (2 if is_contradicted else 0)

    def _of_the_baseline(self, winner: Confirmed | None, baseline: Confirmed | None) -> list[Point]:
        own = [point for point in self._by_load if point.candidate == self.problem.baseline]
        if baseline is None or baseline.standing is Standing.BREAKS:
            return own[:1]  # the lightest load has the best chance
        if winner is None or self.problem.seeks_a_rate or not self._may_serve_more(baseline.point):
            return []
        next_higher = own[own.index(baseline.point) + 1 :][:1]
        return next_higher if winner.rank.score - baseline.rank.score < WORST_SLOWDOWN else []

    def _of_other_configs(self, baseline: Confirmed | None) -> Iterator[Point]:
        problem = self.problem
        others = [point for point in self._by_load if point.candidate != problem.baseline]
        if baseline is None or baseline.standing is Standing.BREAKS:
            yield from others[:1]
        else:
            yield from (point for point, _ in self.faster_than(baseline)[:1])
        if problem.has_engine:
            return
        yield from [point for point in others if point not in self.evidence.means][:1]
        best_loads = {each.point.candidate: each.point for each in sorted(self.contenders, key=lambda c: c.rank)}
        points = [p for p in self._tries if p in others and best_loads.get(p.candidate) == p and self._has_a_chance(p)]
        yield from points[:1]
        # Larger batches and more instances are where a gain would be.
        largest = sorted(points, key=lambda p: -sum(s.batch_limit * space.instances(problem, s) for s in p.candidate))
        yield from largest[: MOST_ON_A_NOISY_MACHINE if self.evidence.noise.is_high else 1]

    @property
    def _by_load(self) -> list[Point]:
        return sorted(self._tries, key=lambda point: sum(traffic.level for traffic in point.load))

    def _may_serve_more(self, point: Point) -> bool:
        """Whether a higher load, which measured worse, could be the better one."""
        pairs = zip(self.problem.targets, point.load, strict=True)
        fills = (t.level >= space.filling_concurrency(self.problem, target, point.candidate, 1) for target, t in pairs)
        return self.problem.is_open_loop or (self.evidence.may_be_noisy and not all(fills))

    def _has_a_chance(self, point: Point) -> bool:
        """Whether other work could explain what it lost by. The only failure that other work causes is a backlog."""
        problem, evidence = self.problem, self.evidence
        if not (space.inside(problem, [point.candidate]) and space.has_load(problem, point)):
            return False
        if point.candidate in evidence.failed_configs or evidence.stalls.are_the_models:
            return False
        failures = evidence.failed_loads.get(point.candidate, ())
        if not all(each.fell_behind for each in failures if space.is_at_least(point.load, each.point.load)):
            return False
        mean = evidence.means.get(point)
        return not mean or problem.is_open_loop or all(b.room(mean.readings) > -WORST_SLOWDOWN for b in bounds(problem))

    def _mean_rank(self, point: Point) -> Rank:
        return rank_key(self.problem, self.evidence.means[point].readings)
