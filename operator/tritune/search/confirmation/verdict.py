"""The end of a search in figures and words. Every figure comes from the confirming measurements."""

import math
from collections.abc import Iterator

from tritune.api.metrics import Metric, Readings, show
from tritune.api.reasons import Reason
from tritune.api.results import Note
from tritune.api.status import Outcome
from tritune.search.confirmation.sequential_test import Confirmation, Decision
from tritune.search.evidence import averaged
from tritune.search.noise import Noise
from tritune.search.problem import Point, Problem
from tritune.search.ranking import bounds, log
from tritune.search.steps import Estimate, Pruned, Verdict

INTERVAL_ERRORS = 2.1
"""Standard errors either side for 95 %: a little over the normal's 1.96, since the noise is itself an estimate."""
DRIFT_ERRORS = 3


def verdict(confirmation: Confirmation, decision: Decision, stopped: Note, pruned: tuple[Pruned, ...]) -> Verdict:
    problem = confirmation.problem
    if decision.best is None:
        return Verdict(Outcome.FAILED, _nothing_measured(confirmation), stopped, None, None, pruned=pruned)
    best = _estimate(confirmation, decision.best)
    baseline = _estimate(confirmation, decision.baseline) if decision.baseline else None
    warnings = tuple(_drift(confirmation, decision.baseline)) if decision.baseline else ()
    gain = interval = None
    if broken := _broken(problem, best.readings):
        lead = "No config keeps the constraints. The nearest miss"
        lead = "The config breaks a constraint" if problem.check_only else lead
        outcome, message = Outcome.CONSTRAINTS_NOT_MET, f"{lead}: {broken}."
    elif problem.check_only:
        said = "keeps the constraints" if bounds(problem) else "works, and has no constraints to keep"
        outcome, gain, message = Outcome.KEPT_BASELINE, 1.0, f"The config {said}. No other was tried."
    elif decision.best == decision.baseline:
        outcome, gain, message = Outcome.KEPT_BASELINE, 1.0, "No config is better than the baseline beyond the noise."
        if decision.rival:
            ratio, (low, high) = _gain(confirmation, decision.rival, decision.best)
            message += f" The best other one measured {ratio:.2f}x ({low:.2f} to {high:.2f})."
    elif baseline is None:
        outcome, message = Outcome.IMPROVED, f"The winner works, and the baseline {_why_no_baseline(confirmation)}."
    elif confirmation.rank(best.point).completeness != confirmation.rank(baseline.point).completeness:
        outcome, message = Outcome.IMPROVED, "The winner has no gain to show: an objective could not be had for both."
    else:
        gain, interval = _gain(confirmation, best.point, baseline.point)
        outcome = Outcome.IMPROVED
        message = f"The winner is {gain:.2f}x the baseline on the objectives ({interval[0]:.2f} to {interval[1]:.2f})."
        if broken := _broken(problem, baseline.readings):
            message += f" It keeps the constraints, and the baseline does not: {broken}."
    return Verdict(outcome, message, stopped, best, baseline, gain, interval, pruned, warnings)


def _interval(value: float, error: float) -> tuple[float, float]:
    return value * math.exp(-INTERVAL_ERRORS * error), value * math.exp(INTERVAL_ERRORS * error)


def _gain(confirmation: Confirmation, point: Point, baseline: Point) -> tuple[float, tuple[float, float]]:
    gain, error = confirmation.gain(point, baseline)
    return math.exp(gain), _interval(math.exp(gain), error)


def _estimate(confirmation: Confirmation, point: Point) -> Estimate:
    confirms = confirmation.confirms(point)
    readings = averaged(confirms).readings
    intervals = tuple(
        {
            metric: _interval(figures[metric], confirmation.noise.of_mean(confirms, target, metric))
            for metric in (Metric.THROUGHPUT, Metric.LATENCY_P99)
            if metric in figures
        }
        for target, figures in enumerate(readings)
    )
    return Estimate(point, readings, intervals)


def _broken(problem: Problem, readings: tuple[Readings, ...]) -> str:
    """Each bound that is broken, with its figure; empty if none is."""
    clauses = []
    for bound in bounds(problem):
        if bound.violation(readings):
            name = bound.metric + (f" of {problem.targets[bound.target].name}" if len(problem.targets) > 1 else "")
            limit = f"{'max' if bound.is_upper else 'min'} of {show(bound.metric, bound.limit)}"
            value = readings[bound.target].get(bound.metric)
            figure = "could not be measured" if value is None else f"is {show(bound.metric, value)}"
            clauses.append(f"{name} {figure}, against a {limit}")
    return "; ".join(clauses)


def _drift(confirmation: Confirmation, baseline: Point) -> Iterator[Note]:
    repeats = confirmation.evidence.repeats
    earlier, later = [each for each in repeats[baseline] if not each.confirming], confirmation.confirms(baseline)
    if not earlier:
        return
    # A drift would pass for noise if readings from before and after it counted as repeats of each other.
    stages = (
        [each for each in group if each.confirming is stage] for group in repeats.values() for stage in (False, True)
    )
    noise = Noise(confirmation.problem, stages)
    for index, target in enumerate(confirmation.problem.targets):
        before, after = (averaged(group).readings[index].get(Metric.THROUGHPUT, 0) for group in (earlier, later))
        error = math.hypot(*(noise.of_mean(group, index, Metric.THROUGHPUT) for group in (earlier, later)))
        if abs(log(after) - log(before)) > DRIFT_ERRORS * error:
            yield Note(
                reason=Reason.BASELINE_DRIFT,
                message=f"The baseline of {target.name} gave {show(Metric.THROUGHPUT, before)} in the search and "
                f"{show(Metric.THROUGHPUT, after)} when confirmed, so the search may have ranked configs wrongly. "
                "Check whether something else uses the GPU or the node.",
            )


def _why_no_baseline(confirmation: Confirmation) -> str:
    failures = confirmation.evidence.failed_loads.get(confirmation.problem.baseline, ())
    behind = any(failure.reason is Reason.RATE_NOT_ACHIEVED for failure in failures)
    return "does not achieve the rate" if behind else "could not be measured"


def _nothing_measured(confirmation: Confirmation) -> str:
    reasons = dict.fromkeys(each.reason for each in confirmation.evidence.history if each.failed and each.reason)
    if reasons:
        return f"No config could be measured: {', '.join(reasons)}. The trials hold each failure."
    if confirmation.evidence.failed_configs or confirmation.evidence.failed_loads:
        return "No config could be measured. The trials hold each failure."
    return "No config of the space can be measured: check that clientBatchSize is not above maxBatchSize."
