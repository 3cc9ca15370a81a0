"""The search from outside: given the history so far, what to do next."""

from collections.abc import Sequence
from functools import partial

from tritune.api.reasons import Reason
from tritune.api.results import Note
from tritune.search import space
from tritune.search.decision import SequentialTest
from tritune.search.estimate import SLOWDOWN, paces
from tritune.search.evidence import Evidence
from tritune.search.problem import Point, Problem
from tritune.search.steps import BUDGET_SPENT, Confirm, Measure, Observation, Step
from tritune.search.strategies.auto import Auto
from tritune.search.strategies.brute import Brute
from tritune.search.strategies.engine import EngineSearch
from tritune.search.strategies.open_loop import OpenLoopSearch
from tritune.search.strategies.slow_batches import SlowBatches
from tritune.search.strategies.warm_start import WarmStart
from tritune.search.verdict import verdict

MOST_REJECTIONS = 6
GIVEN_UP = Note(
    reason=Reason.REJECTED, message=f"{MOST_REJECTIONS} winners in turn were rejected, so no more were tried."
)


def next_step(
    problem: Problem, history: Sequence[Observation], *, remaining: int, priors: Sequence[Observation] = ()
) -> Step:
    """Pure and seeded. `remaining` caps Measure steps; Confirm steps follow, and are bounded by themselves.

    `priors` are another run's observations. They guide Auto, and can never be published.
    """
    is_given_up = sum(seen.failed == "config" and seen.confirming for seen in history) >= MOST_REJECTIONS
    measured = {seen.point for seen in history if not seen.confirming}
    evidence, known_up_to = Evidence(problem, history), _last_news(problem, history)
    confirming = known_up_to < len(history)
    searched = Evidence(problem, history[:known_up_to]) if confirming else evidence
    auto = partial(WarmStart, priors=priors, strategy=EngineSearch if problem.has_engine else Auto)

    def strategy_for(told: Evidence) -> WarmStart | Brute | OpenLoopSearch:
        if problem.strategy == "Brute":
            return Brute(told)
        return OpenLoopSearch(told, history, remaining, auto) if problem.is_open_loop else auto(told)

    strategy, may_measure = strategy_for(searched), remaining > 0 and not is_given_up
    known = (strategy.guide if isinstance(strategy, OpenLoopSearch) else strategy).evidence
    if not confirming:
        if first := _first_point(known, remaining):
            return Measure(first)
        if may_measure and (point := strategy.next_point()):
            return Measure(point)
    contenders = [c for c in strategy.contenders() if not is_given_up or c.point.candidate == problem.baseline]
    step = SequentialTest(evidence, contenders, remaining).next_step()
    if isinstance(step, Confirm):
        return step
    # The search stopped because of points that have since disappointed, so it may now find a better one.
    if may_measure and step.is_a_fallback and (point := strategy_for(evidence).next_point()):
        return Measure(point)
    pruned = strategy.pruned(measured) if isinstance(strategy, Brute) else SlowBatches(known).pruned()
    stopped = GIVEN_UP if is_given_up else BUDGET_SPENT if strategy.next_point() else strategy.ending
    return verdict(evidence, step, stopped, pruned)


def _first_point(evidence: Evidence, remaining: int) -> Point | None:
    """The baseline is measured whatever the budget."""
    problem = evidence.problem
    first = Point(problem.baseline, space.lowest_load(problem))
    untried = first not in evidence.repeats and not evidence.has_failed(first) and space.has_load(problem, first)
    due = remaining > 0 or all(mean.point.candidate != problem.baseline for mean in evidence.eligible)
    return first if untried and due else None


def _last_news(problem: Problem, history: Sequence[Observation]) -> int:
    """How much of the history the search is told. It goes on from there if that is all of it.

    Confirming is news to it only if a winner is rejected, or if a point proves far faster than it had read.
    """
    for place in reversed(range(len(history))):
        seen = history[place]
        if not seen.confirming or seen.failed == "config":
            return place + 1
        before = [each for each in history[:place] if each.point == seen.point and not each.inherited]
        if not seen.failed and not all(each.confirming for each in before):
            *earlier, now = paces(problem, [*(each for each in before if not each.failed), seen])
            if all(each.value < now.value - SLOWDOWN for each in earlier):
                return place + 1
    return 0
