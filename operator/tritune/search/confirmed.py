"""What the confirming measurements say of one point: its figures, and whether it keeps the constraints."""

import math
from collections.abc import Sequence
from enum import Enum, auto
from functools import cached_property

from tritune.api.metrics import METRICS, RATES, Metric, Readings, Unit
from tritune.search.estimate import (
    OUTSIDE,
    POISSON_TAIL_NOISE,
    SLOWDOWN,
    TAILS,
    WORST_SLOWDOWN,
    Datum,
    Noise,
    Posterior,
    chance_error,
    floor,
    left_to_chance,
    paces,
    utilization,
)
from tritune.search.evidence import Evidence, averaged
from tritune.search.problem import Point
from tritune.search.ranking import Rank, bounds, log, meets_constraints, objective_shares, rank_key
from tritune.search.space import on_path
from tritune.search.stalls import STALL
from tritune.search.steps import Observation

TOLERANCE = 0.05
"""A result's figures keep every bound, and the truth must also be sure to lie at most this far past one."""
SURE_ERRORS, EXPLAINED_ERRORS = 2, 3
"""The standard errors that make a figure sure, and those within which noise could explain a broken bound."""
MAX_SHORT_READINGS = 3
MAX_SOAKS = 4
LONGER_TAIL = math.log(1.2)
"""A soak whose tail is this much longer than that of the short readings has met a stall that they missed."""
LONGER_SOAK = 3
"""If a soak held too few stalls to tell whether they hit 1 % of the requests, the next is this much longer."""


class Standing(Enum):
    KEEPS = auto()
    BREAKS = auto()
    """Or it is so near a bound that the measurements cannot show that it keeps it."""
    NEEDS_READING = auto()
    NEEDS_SOAK = auto()
    """It keeps them as far as short readings tell. A soak is long, so only the result gets one."""


def is_set_by_rare_events(metric: Metric) -> bool:
    """A short reading may miss the stall that sets a tail, or the peak of the memory."""
    return metric in TAILS or METRICS[metric].unit is Unit.MEMORY


class Confirmed:
    def __init__(self, evidence: Evidence, point: Point) -> None:
        self.point, self._evidence, self._problem, self._noise = point, evidence, evidence.problem, evidence.noise
        self._stalls = evidence.stalls
        self.repeats = [each for each in evidence.repeats.get(point, ()) if not each.inherited]
        self._is_own = point.candidate == self._problem.baseline and not self._problem.check_only
        self._of_the_config = [s for s in evidence.history if s.confirming and s.point.candidate == point.candidate]
        # The baseline's search measurements count too: it was not picked for its luck, and luck only lowers the gain.
        counts_all = self._is_own and self._problem.seeks_a_rate and bool(self._of_the_config)
        self.taken = [each for each in self.repeats if each.confirming or counts_all]
        self.soaks = [each for each in self.taken if each.soak]
        # Here the tail depends on which requests happen to meet, so short measurements count beside the soaks.
        self._is_left_to_chance = point.load[0].is_random or self._problem.has_engine

    @property
    def is_calm(self) -> bool:
        """Whether a confirming reading met the machine at its usual speed."""
        return any(self._noise.weight(each) > 0.5 for each in self.taken)

    @cached_property
    def figures(self) -> tuple[Readings, ...]:
        """The weighted mean of its confirming readings. Tails and memory come from a soak, if there is one."""
        everything = averaged(self.taken, self._noise).readings
        pairs = zip(everything, averaged(self._long, self._noise).readings if self._long else everything, strict=True)
        return tuple({**own, **{m: v for m, v in long.items() if is_set_by_rare_events(m)}} for own, long in pairs)

    @property
    def figures_with_stalls(self) -> tuple[Readings, ...]:
        stalled = (stalls for each in self._long if (stalls := self._stalls.in_the_tail(each)) != each.readings)
        return self._final_soak.readings if self._final_soak else next(stalled, self.figures)

    @property
    def rank(self) -> Rank:
        return rank_key(self._problem, self.figures)

    @cached_property
    def short_figures(self) -> tuple[Readings, ...]:
        return averaged([each for each in self.repeats if not each.soak] or self.repeats, self._noise).readings

    def error(self, target: int, metric: Metric) -> float:
        """The standard error of the log of one of its figures."""
        readings = self._long or self.taken
        if metric in TAILS and self._is_left_to_chance:
            scatter = Noise(self._problem, [readings]).scatter(target, metric)
            return max(scatter, self._chance_error(target, metric)) / math.sqrt(len(readings))
        if metric in TAILS and self._long:
            # Uneven windows can only have lengthened a soak's tail.
            steadiness = min(max(each.noise or 0 for each in readings), floor(metric))
            return max(floor(metric) / 2, steadiness) / math.sqrt(len(readings))
        return self._noise.of_mean(self.taken, target, metric)

    def has_less_room_than(self, other: "Confirmed") -> bool:
        """Whether it breaks a bound that the other keeps, and is further from it than chance or other work explain."""
        is_noisy = self._evidence.may_be_noisy
        readings = [each.readings for each in self.taken] if is_noisy else [self.figures]
        for bound in bounds(self._problem):
            room = max(map(bound.room, readings))
            doubt = SURE_ERRORS * math.sqrt(2) * other.error(bound.target, bound.metric) + (SLOWDOWN if is_noisy else 0)
            if room < min(bound.room(other.figures) - doubt, 0):
                return True
        return False

    def score(self) -> Posterior:
        """The score of the objectives. If one is set by rare events and there is a soak, only soaks count."""
        shares, readings = list(objective_shares(self._problem)), self.repeats
        if self.soaks and not self._is_left_to_chance and any(is_set_by_rare_events(m) for _, m, _ in shares):
            readings = self._long
        given = RATES if self._problem.is_open_loop else ()
        exposure = sum(abs(s) for _, m, s in shares if m not in given and METRICS[m].unit is not Unit.MEMORY)
        most = max(rank_key(self._problem, each.readings).completeness for each in readings)
        whole = (each for each in readings if rank_key(self._problem, each.readings).completeness == most)
        return self._noise.posterior(map(self.sample, whole), exposure)

    def sample(self, seen: Observation) -> Datum:
        """One reading's score."""
        shares = list(objective_shares(self._problem))
        noise = sum(abs(share) * floor(metric) for _, metric, share in shares)
        chance = sum(abs(share) * self._chance_error(target, metric) for target, metric, share in shares)
        return Datum.of(seen, rank_key(self._problem, seen.readings).score, noise, chance)

    @cached_property
    def standing(self) -> Standing:
        if not self.taken:
            return Standing.NEEDS_READING
        if self.soaks:
            return self._after_a_soak()
        if self.foreseen_stall:
            return Standing.BREAKS
        limits, soaks = bounds(self._problem), self._problem.soaks
        if self._keeps(self.figures):
            # Caution with the baseline's rate would only inflate the gain. If it is kept, its soak decides.
            if soaks and (self._is_own or not self.point.load[0].is_random or self._is_sure(more=1)):
                return Standing.NEEDS_SOAK
            if not limits or (self._is_sure() and len(self._evidence.repeats[self.point]) > 1):
                return Standing.KEEPS
        else:
            doubt = WORST_SLOWDOWN if self._noise.is_high and not self._problem.has_several_rates else 0
            is_clear = any(-bound.room(self.figures) > max(doubt, self.error(*bound[:2])) for bound in limits)
            if is_clear and (self.is_calm or self._is_always_slowed):
                return Standing.BREAKS
        if len(self.taken) < MAX_SHORT_READINGS:
            return Standing.NEEDS_READING
        was_slowed = soaks and self._noise.is_high and any(self._keeps(each.readings) for each in self.repeats)
        return Standing.NEEDS_SOAK if was_slowed else Standing.BREAKS

    @property
    def _is_always_slowed(self) -> bool:
        """Whether waiting for a calm measurement is in vain. The rate must then hold on the machine as it is."""
        slowed = sum(self._noise.weight(each) < 0.5 for each in self._of_the_config)
        return self._problem.has_several_rates and slowed >= MAX_SHORT_READINGS

    @property
    def soak_lengths(self) -> int:
        """Of its next soak, as a multiple of the usual length."""
        # One stall may be the machine's. Where it has cost a rate already, the next soak will show if it comes again.
        soaked = () if self._problem.has_several_rates else self._all_soaks
        stalls = (Confirmed(self._evidence, each.point)._has_stalled(each) for each in soaked)
        has_stalled = any(stalls) or self._stalls.are_the_models
        return int(LONGER_SOAK ** max(sum(map(self._is_undecided, self.soaks)), has_stalled))

    @property
    def foreseen_stall(self) -> Observation | None:
        """Another point's stall which shows that a soak of this one would break a limit too."""
        return None if self.soaks else self._earlier_stall

    @cached_property
    def _earlier_stall(self) -> Observation | None:
        """A soak that a stall broke, at a latency no higher than this point's.

        By Little's law, the share of the requests that stalls hold up is the latency over the time between them.
        A stall that two soaks have shown is the config's, and one that two configs have shown is the model's.
        """
        if self.point.load[0].is_random and not self._problem.has_engine:
            return self._stalls.ruling_out(self.point)
        broken = [each for each in self._all_soaks if Confirmed(self._evidence, each.point)._broke_by_a_stall(each)]
        configs = {soak.point.candidate for soak in broken}
        if len(broken) < 2 or not self.repeats or len(configs - {self.point.candidate}) == len(configs) == 1:
            return None
        # Allow for its own measurements being slowed by as much as any others were.
        groups = ([*map(_median_latency, group)] for group in self._evidence.repeats.values())
        least = min(map(_median_latency, self.repeats)) - max(max(g) - min(g) for g in groups) / len(self.repeats)
        return next((soak for soak in broken if _median_latency(soak) < least + LONGER_TAIL), None)

    @property
    def lost_to_stalls(self) -> bool:
        return bool(self.foreseen_stall or (self.soaks and all(map(self._broke_by_a_stall, self.soaks))))

    @property
    def surely_breaks(self) -> bool:
        """Whether it breaks a constraint by more than other work on the machine could explain."""
        if self.lost_to_stalls:
            return bool(self._earlier_stall)
        if self._keeps(self.figures if self.taken else self._evidence.means[self.point].readings):
            return False
        if not self._evidence.may_be_noisy:
            return True
        repeats = self._evidence.repeats[self.point]
        if all(self._noise.weight(each) < 0.5 for each in repeats):
            return False
        samples = paces(self._problem, repeats)
        fastest = math.inf if self._noise.is_high else self._noise.posterior(samples).quantile(1 - OUTSIDE)

        def is_explained(seen: Observation, slowdown: float) -> bool:
            """A burst that is too short to lower the throughput shows only in the scatter of the tails."""
            doubts = ((b, slowdown + EXPLAINED_ERRORS * self._noise.scatter(*b[:2])) for b in bounds(self._problem))
            return all(-bound.room(seen.readings) < min(doubt, WORST_SLOWDOWN) for bound, doubt in doubts)

        pairs = zip(repeats, samples, strict=True)
        return not any(is_explained(seen, fastest - pace.value) for seen, pace in pairs if seen.soak or not self.soaks)

    def at_worst(self) -> tuple[Readings, ...]:
        """Its figures, moved towards their bounds by the part of their error that exceeds the tolerance."""
        if self.foreseen_stall:
            return self.foreseen_stall.readings
        figures = [dict(own) for own in self.figures_with_stalls]
        for bound in bounds(self._problem):
            if bound.metric in figures[bound.target]:
                doubt = max(SURE_ERRORS * self.error(*bound[:2]) - TOLERANCE, 0)
                figures[bound.target][bound.metric] *= math.exp(doubt if bound.is_upper else -doubt)
        return tuple(figures)

    def _after_a_soak(self) -> Standing:
        stalls = sum(map(self._broke_by_a_stall, self.taken)) if self.point.load[0].is_random else 0
        has_stalled_here = any(each.point == self.point for each in self._stalls.at_rates)
        if self._final_soak or stalls > 1 or (self._stalls.are_the_models and has_stalled_here):
            again = False
        elif (stalls or self._stalls.are_the_models) and len(self.soaks) < MAX_SOAKS - 1:
            again = True  # a soak at a low rate holds few requests, and may miss the stalls by luck
        elif self._keeps(self.figures) and self._keeps(self.figures_with_stalls):
            # A slowed reading counts for little in the figures, so two must also keep the limits by themselves.
            held = [each for each in self.taken if self._keeps(self._stalls.in_the_tail(each))]
            if self._is_sure() and len(held) > 1 and any(each.soak for each in held):
                return Standing.KEEPS
            again = len(self.soaks) < (2 if self._problem.has_several_rates else MAX_SOAKS - 1)
        elif self._is_undecided(self.soaks[-1]):
            again = sum(map(self._is_undecided, self.soaks)) < MAX_SOAKS - 1
        elif any(map(self._broke_by_a_stall, self.soaks)):
            # A stall is the model's own once it has come again, here or at another point.
            again = not self._earlier_stall
        else:
            breaking = sum(not self._keeps(self._stalls.in_the_tail(each)) for each in self.soaks)
            is_odd = self._tail_excess(self.figures_with_stalls) > LONGER_TAIL
            again = is_odd and (breaking < 2 or self._noise.is_high) and not self._problem.has_several_rates
        return Standing.NEEDS_SOAK if again and len(self.soaks) < MAX_SOAKS else Standing.BREAKS

    @property
    def _final_soak(self) -> Observation | None:
        """One that broke a limit, if the rate can be lowered. That takes no longer than a repeat, and is safer."""
        broken = (each for each in self.soaks if not self._keeps(each.readings))
        return next(broken, None) if self._problem.has_several_rates else None

    @property
    def _all_soaks(self) -> list[Observation]:
        return [each for each in self._evidence.history if each.soak and not each.failed]

    @cached_property
    def _long(self) -> list[Observation]:
        """The readings that its tails come from. Limits that hold on a busy machine hold on a quiet one."""
        soaks = [each for each in self.soaks if each is self.soaks[-1] or not self._is_undecided(each)]
        held = [each for each in soaks if self._keeps(self._stalls.in_the_tail(each))]
        if soaks and self._is_left_to_chance:
            # One soak may hold by luck, so the others count too, unless their own batches show a slowdown.
            return [each for each in self.taken if not each.soak] + soaks
        is_the_machines = self._noise.is_high and not any(map(self._stalls.length, range(len(self.point.load))))
        return held if held and (is_the_machines or 2 * len(held) > len(soaks)) else soaks

    def _is_undecided(self, soak: Observation) -> bool:
        """Whether it keeps the limits as a whole, although its worst window breaks one."""
        return self._keeps(soak.readings) and not self._keeps(self._stalls.in_the_tail(soak))

    def _broke_by_a_stall(self, soak: Observation) -> bool:
        return self._has_stalled(soak) and not self._keeps(soak.readings)

    def _has_stalled(self, soak: Observation) -> bool:
        """Whether its tail is longer than other work could have made it."""
        least = WORST_SLOWDOWN if self._noise.is_high else STALL
        return not self._stalls.may_have_queued(soak) and self._tail_excess(self._stalls.in_the_tail(soak)) > least

    def _tail_excess(self, figures: Sequence[Readings]) -> float:
        pairs = zip(figures, self.short_figures, strict=True)
        ratios = (log(own[m]) - log(short[m]) for own, short in pairs for m in TAILS if m in own and m in short)
        return max(ratios, default=0)

    def _chance_error(self, target: int, metric: Metric) -> float:
        if metric not in TAILS or not self.point.load[0].is_random:
            return 0
        if self._problem.has_engine:
            return POISSON_TAIL_NOISE * left_to_chance(metric)
        mean = averaged(self._long or self.taken, self._noise)
        figures, path = mean.readings[target], on_path(self._problem.targets[target], self.point.candidate)
        computing = sum(mean.of_model(each.name).get(Metric.COMPUTE_TIME, 0) for each in path)
        luck = self._evidence.luck(target) if self.point.load[target].has_a_typical_schedule else 1
        by_queue = 1 - 2 * (computing or figures.get(Metric.COMPUTE_TIME, 0)) / (figures.get(metric) or math.inf)
        batch = (
            max((each.batch_limit for each in path if each.dynamic_batching), default=1) / self.point.load[target].rows
        )
        return float(chance_error(utilization(self._problem, mean, target), by_queue, batch, luck))

    def _is_sure(self, more: int = 0) -> bool:
        """Whether it is surely within the tolerance of every bound, or would be after `more` such measurements."""
        errors = SURE_ERRORS * math.sqrt(len(self.taken) / (len(self.taken) + more))
        return all(b.room(self.figures) + TOLERANCE > errors * self.error(*b[:2]) for b in bounds(self._problem))

    def _keeps(self, figures: tuple[Readings, ...]) -> bool:
        return meets_constraints(self._problem, figures)


def _median_latency(seen: Observation) -> float:
    """As a log. Other work lengthens the median, and a rare stall does not."""
    return max(log(own.get(Metric.LATENCY_P50, 0)) for own in seen.readings)
