"""The search from outside: given the history so far, what to do next."""

import math
import operator
from collections import Counter
from collections.abc import Sequence
from functools import lru_cache
from itertools import groupby

from tritune.api.metrics import GROWS_WITH_LOAD, Metric
from tritune.api.reasons import Reason
from tritune.api.results import Note
from tritune.search import space
from tritune.search.brute import Brute
from tritune.search.decision import WORTH_HAVING, SequentialTest
from tritune.search.estimate import MAX_UTILIZATION, SLOWDOWN, paces, slowdown, speed
from tritune.search.evidence import Evidence
from tritune.search.planner import Planner
from tritune.search.problem import Candidate, Point, Problem
from tritune.search.ranking import bounds
from tritune.search.slow_batches import SlowBatches
from tritune.search.steps import BUDGET_SPENT, Confirm, Measure, Observation, Step
from tritune.search.verdict import verdict

MOST_REJECTIONS = 6
OUT_OF_REACH = 1.3
MOST_RETAKES = 3
"""The most slowed measurements of one config that are taken again. If more are slow, that is how it runs."""
GIVEN_UP = Note(
    reason=Reason.REJECTED, message=f"{MOST_REJECTIONS} winners in turn were rejected, so no more were tried."
)


def preload() -> None:
    """Imports beforehand what would delay the planner's first step."""
    import scipy.optimize  # noqa: F401


def next_step(
    problem: Problem, history: Sequence[Observation], *, remaining: int, priors: Sequence[Observation] = ()
) -> Step:
    """Pure and seeded. `remaining` caps Measure steps; Confirm steps follow, and are bounded by themselves.

    `priors` are another run's observations. They guide Auto, and can never be published.
    """
    if problem.is_open_loop and problem.strategy == "Auto" and _is_out_of_reach(problem, history):
        problem = space.at_any_concurrency(problem)
    is_given_up = sum(seen.failed == "config" and seen.confirming for seen in history) >= MOST_REJECTIONS
    measured = {seen.point for seen in history if not seen.confirming}
    evidence, known_up_to = Evidence(problem, history), _last_news(problem, history)
    confirming, told = known_up_to < len(history), _without_slowed(problem, history[:known_up_to])

    def strategy_for(told: Sequence[Observation]) -> Planner | Brute:
        if problem.strategy == "Brute":
            return Brute(Evidence(problem, told))
        return _planner(problem, tuple(told), tuple(priors))

    strategy, may_measure = strategy_for(told), remaining > 0 and not is_given_up
    known = strategy.first_evidence
    if not confirming:
        if first := _first_point(known, remaining):
            return Measure(first)
        if may_measure and (point := strategy.next_point()):
            return Measure(point)
    contenders = [c for c in strategy.contenders() if not is_given_up or c.point.candidate == problem.baseline]
    test = SequentialTest(evidence, contenders, remaining)
    step = test.next_step()
    if isinstance(step, Confirm):
        return step
    # The search stopped because of points that have since disappointed, so it may now find a better one.
    if (
        may_measure
        and step.is_a_fallback
        and not test.is_exhausted
        and (point := strategy_for(_without_slowed(problem, history)).next_point())
    ):
        return Measure(point)
    pruned = strategy.pruned(measured) if isinstance(strategy, Brute) else SlowBatches(known).pruned()
    stopped = GIVEN_UP if is_given_up else BUDGET_SPENT if strategy.next_point() else strategy.ending
    return verdict(evidence, step, stopped, pruned)


@lru_cache(maxsize=8)
def _planner(problem: Problem, history: tuple[Observation, ...], priors: tuple[Observation, ...]) -> Planner:
    """Every step of confirming asks for the same one, and fitting it takes most of a step's time."""
    return Planner(Evidence(problem, history), priors)


def _is_out_of_reach(problem: Problem, history: Sequence[Observation]) -> bool:
    """Whether every probe so far was far past a latency limit, although some requests came alone.

    No rate can then keep it, and low ones are slow to measure. So the search stays at a concurrency until a config
    comes near. Models that share a server slow each other even so.
    """
    limits = [bound for bound in bounds(problem) if bound.is_upper and bound.metric in GROWS_WITH_LOAD]
    read, far = [seen for seen in history if seen.readings], math.log(OUT_OF_REACH * len(problem.targets))
    probes = (seen for seen in read if space.has_shape(space.at_any_concurrency(problem), seen.point))
    return bool(read) and sum(any(-math.inf < b.room(seen.readings) < -far for b in limits) for seen in probes) == len(
        read
    )


def _first_point(evidence: Evidence, remaining: int) -> Point | None:
    """The baseline is measured whatever the budget."""
    problem = evidence.problem
    first = Point(problem.baseline, space.lowest_load(problem))
    untried = first not in evidence.repeats and not evidence.has_failed(first) and space.has_load(problem, first)
    due = remaining > 0 or all(mean.point.candidate != problem.baseline for mean in evidence.eligible)
    return first if untried and due else None


def _without_slowed(problem: Problem, history: Sequence[Observation]) -> list[Observation]:
    """A rate that was chosen while other work slowed the config would stay too low, however well it is confirmed.

    So such measurements, and the first backlogs beside them, are hidden from the planner, which takes them again.
    """
    kept, spells = list[Observation](), Counter[Candidate]()
    if problem.strategy == "Auto" and not (problem.is_open_loop or problem.has_engine):
        start = _slowed_start(history)
        history = [seen for place, seen in enumerate(history) if place >= start or seen.confirming or seen.failed]
    # A single stall is measured again, since it may be the machine's.
    if problem.strategy == "Auto" and len(stalls := Evidence(problem, history).stalls.at_rates) == 1:
        history = [seen for seen in history if seen is not stalls[0] or seen.confirming]
    for (candidate, confirming), own in groupby(history, lambda seen: (seen.point.candidate, seen.confirming)):
        spell = list(own)
        slowed = [] if confirming else [seen for seen in spell if _may_be_retaken(problem, seen, history)]
        retaken = slowed[: max(MOST_RETAKES - spells[candidate], 0)]
        spells[candidate] += len(retaken)
        if any(seen.readings for seen in slowed):
            retaken += [seen for seen in spell if seen.fell_behind][:MOST_RETAKES]
        kept += [seen for seen in spell if not any(seen is each for each in retaken)]
    return kept


def _slowed_start(history: Sequence[Observation]) -> int:
    """How many measurements may have fallen into a spell of other work that slowed the baseline and hid every gain."""
    read = [(place, seen) for place, seen in enumerate(history) if seen.readings and not seen.inherited]
    fastest: dict[Point, float] = {}
    for place, seen in read:
        now = speed(seen)
        before = fastest.get(seen.point, now)
        if seen.point.candidate == read[0][1].point.candidate and before < now - 2 * SLOWDOWN:
            return place if max(fastest.values()) < now + WORTH_HAVING else 0
        fastest[seen.point] = max(before, now)
    return 0


def _may_be_retaken(problem: Problem, seen: Observation, others: Sequence[Observation]) -> bool:
    is_planned = problem.has_several_rates and problem.strategy == "Auto"
    return is_planned and (slowdown(seen, others) > SLOWDOWN or _could_have_kept_up(seen, others))


def _could_have_kept_up(seen: Observation, others: Sequence[Observation]) -> bool:
    """Whether it fell behind a rate far under what its config has served."""
    own = (each for each in others if each.point.candidate == seen.point.candidate and not each.inherited)
    wanted = [traffic.level * traffic.rows / MAX_UTILIZATION for traffic in seen.point.load]
    served = ([readings[Metric.THROUGHPUT] for readings in each.readings] for each in own if each.readings)
    return seen.fell_behind and any(all(map(operator.ge, rates, wanted)) for rates in served)


def _last_news(problem: Problem, history: Sequence[Observation]) -> int:
    """How much of the history the search is shown. If that is all of it, the search is still under way.

    It hears of a confirmation only if that rejects a winner, or shows a config to be far faster than it had seemed.
    """
    for place in reversed(range(len(history))):
        seen = history[place]
        if not seen.confirming or seen.failed == "config":
            return place + 1
        if any(
            _may_be_retaken(problem, each, [seen]) and not _may_be_retaken(problem, each, history[:place])
            for each in history[:place]
            if not each.confirming
        ):
            return place + 1
        before = [each for each in history[:place] if each.point == seen.point and not each.inherited]
        if not seen.failed and not all(each.confirming for each in before):
            *earlier, now = paces(problem, [*(each for each in before if not each.failed), seen])
            if all(each.value < now.value - SLOWDOWN for each in earlier):
                return place + 1
    return 0
