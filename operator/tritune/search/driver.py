"""The search from outside: given the history so far, what to do next."""

from collections import Counter
from collections.abc import Sequence
from functools import partial

from tritune.api.reasons import Reason
from tritune.api.results import Note
from tritune.search import space
from tritune.search.confirmation.decision import Decision
from tritune.search.confirmation.sequential_test import Confirmation
from tritune.search.disturbance import suspects
from tritune.search.evidence import Evidence
from tritune.search.problem import Point, Problem
from tritune.search.rounds import current_round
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
    history = current_round(history, may_measure=remaining > 0)
    evidence = Evidence(problem, history)
    confirming = any(observation.confirming for observation in evidence.history)
    searched = Evidence(problem, (each for each in history if not each.confirming)) if confirming else evidence
    auto = partial(WarmStart, priors=priors, strategy=EngineSearch if problem.has_engine else Auto)
    strategy: WarmStart | Brute | OpenLoopSearch
    if problem.strategy == "Brute":
        strategy = Brute(searched)
    else:
        strategy = OpenLoopSearch(searched, history, remaining, auto) if problem.is_open_loop else auto(searched)
    known = (strategy.guide if isinstance(strategy, OpenLoopSearch) else strategy).evidence
    if not confirming:
        if first := _first_point(known, remaining):
            return Measure(first)
        if remaining > 0 and not is_given_up and (point := strategy.next_point() or _suspect(evidence)):
            return Measure(point)
    contenders = [c for c in strategy.contenders() if not is_given_up or c.point.candidate == problem.baseline]
    confirmation = Confirmation(evidence, contenders, remaining)
    step: Confirm | Decision = confirmation.next_step()
    if isinstance(step, Confirm):
        return step
    pruned = strategy.pruned(measured) if isinstance(strategy, Brute) else SlowBatches(known).pruned()
    stopped = GIVEN_UP if is_given_up else BUDGET_SPENT if strategy.next_point() else strategy.ending
    return verdict(confirmation.readings, step, stopped, pruned)


def _first_point(evidence: Evidence, remaining: int) -> Point | None:
    """The baseline is measured whatever the budget."""
    problem = evidence.problem
    first = Point(problem.baseline, space.lowest_load(problem))
    untried = first not in evidence.repeats and not evidence.has_failed(first) and space.has_load(problem, first)
    due = remaining > 0 or all(mean.point.candidate != problem.baseline for mean in evidence.eligible)
    return first if untried and due else None


def _suspect(evidence: Evidence) -> Point | None:
    """One slow reading of the baseline would flatter every other config."""
    own = [each for each in evidence.history if each.point.candidate == evidence.problem.baseline]
    counts = Counter(each.point for each in own)
    found = suspects([each for each in own if not (each.failed or each.inherited)])
    may_win = {mean.point for mean in evidence.eligible}
    return next((point for point in found if counts[point] == 1 and point in may_win), None)
