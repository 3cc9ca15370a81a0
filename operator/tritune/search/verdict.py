"""The end of a search in figures and words. Every figure comes from the confirming measurements."""

import math
from collections.abc import Iterator

from tritune.api.metrics import Metric, Readings, show
from tritune.api.reasons import Reason
from tritune.api.results import Note
from tritune.api.status import Outcome
from tritune.search.confirmation import limits
from tritune.search.confirmation.decision import Decision, Doubt, worth_having
from tritune.search.confirmation.readings import ConfirmedReadings
from tritune.search.estimate import TAILS, Noise
from tritune.search.evidence import Evidence, averaged
from tritune.search.problem import Point, Problem
from tritune.search.ranking import bounds, log
from tritune.search.steps import Estimate, Pruned, Verdict

INTERVAL_ERRORS = 2.1
"""Standard errors either side for 95 %: a little over the normal's 1.96, since the noise is itself an estimate."""
DRIFT_ERRORS = 3
SAFER = " Under overload it keeps the inter-token limits, and the baseline does not."
_NO_GAIN = "No config is better than the baseline beyond the noise."


def verdict(readings: ConfirmedReadings, decision: Decision, stopped: Note, pruned: tuple[Pruned, ...]) -> Verdict:
    problem, evidence = readings.problem, readings.evidence
    if decision.best is None:
        return Verdict(Outcome.FAILED, _nothing_measured(evidence), stopped, None, None, pruned=pruned)
    best = _estimate(readings, decision.best)
    baseline = _estimate(readings, decision.baseline) if decision.baseline else None
    warnings = (*(_drift(readings, decision.baseline) if decision.baseline else ()), *_disturbances(evidence))
    gain = interval = None
    if decision.doubt:
        outcome, message = Outcome.INCONCLUSIVE, _inconclusive(readings, decision, best)
    elif broken := _broken(problem, best.readings):
        lead = "No config keeps the constraints. The nearest miss"
        lead = "The config breaks a constraint" if problem.check_only else lead
        outcome, message = Outcome.CONSTRAINTS_NOT_MET, f"{lead}: {broken}.{_not_covered(evidence, stopped)}"
    elif problem.check_only:
        said = "keeps the constraints" if bounds(problem) else "works, and has no constraints to keep"
        outcome, gain, message = Outcome.KEPT_BASELINE, 1.0, f"The config {said}. No other was tried."
    elif decision.best == decision.baseline:
        outcome, gain, message = Outcome.KEPT_BASELINE, 1.0, _kept(readings, decision, best, stopped)
    elif baseline is None and not evidence.failed_loads.get(problem.baseline):
        outcome = Outcome.INCONCLUSIVE
        message = "The baseline could not be measured, so no config can be called better. Its trial says why."
    elif baseline is None:
        behind = any(each.reason is Reason.RATE_NOT_ACHIEVED for each in evidence.failed_loads[problem.baseline])
        said = "does not achieve the rate" if behind else "fails under the load"
        outcome, message = Outcome.IMPROVED, f"The winner works, and the baseline {said}."
    elif readings.rank(best.point).completeness != readings.rank(baseline.point).completeness:
        outcome, message = Outcome.IMPROVED, "The winner has no gain to show: an objective could not be had for both."
    else:
        gain, interval = _gain(readings, best.point, baseline.point)
        outcome = Outcome.IMPROVED
        message = f"The winner is {gain:.2f}x the baseline on the objectives ({interval[0]:.2f} to {interval[1]:.2f})."
        if broken := _broken(problem, baseline.readings):
            message += f" It keeps the constraints, and the baseline does not: {broken}."
        elif decision.is_safer:
            message += SAFER
    return Verdict(outcome, message, stopped, best, baseline, gain, interval, pruned, warnings, decision.soak_lengths)


def _kept(readings: ConfirmedReadings, decision: Decision, own: Estimate, stopped: Note) -> str:
    evidence = readings.evidence
    if stopped.reason == Reason.REJECTED:
        return f"The baseline is kept. {stopped.message}"
    if decision.rival is None and all(point.candidate == own.point.candidate for point in _working(evidence)):
        return f"The baseline is kept.{_not_covered(evidence, stopped) or ' The space holds no other config.'}"
    said = ["The baseline is kept.", _not_covered(evidence, stopped).strip()]
    if decision.misses:
        broken = _broken(readings.problem, limits.figures_with_stalls(readings, decision.misses[-1]))
        count = "One point" if len(decision.misses) == 1 else f"{len(decision.misses)} points"
        why = f"broke a constraint: {broken}" if broken else "came too near a limit to be sure of it"
        said.append(f"{count} looked better in the search, and when measured again {why}.")
    if decision.rival is None:
        return " ".join(filter(None, said)) if any(said[1:]) else f"{said[0]} No other config keeps the constraints."
    ratio, (low, high) = _gain(readings, decision.rival, own.point)
    lead = " ".join((*filter(None, said), "None of the rest is better.")) if any(said[1:]) else _NO_GAIN
    return f"{lead} The best other one measured {ratio:.2f}x ({low:.2f} to {high:.2f})."


def _working(evidence: Evidence) -> list[Point]:
    return [mean.point for mean in evidence.eligible]


def _not_covered(evidence: Evidence, stopped: Note) -> str:
    """Sentences on the configs of which nothing good or bad can be said; empty if there are none."""
    own = evidence.problem.baseline
    failures = {seen.point.candidate: seen.reason for seen in evidence.history if seen.failed}
    working = {point.candidate for point in _working(evidence)}
    reasons = [reason for candidate, reason in failures.items() if candidate != own and candidate not in working]
    said = ""
    if reasons:
        count = "One other config" if len(reasons) == 1 else f"{len(reasons)} other configs"
        said += f" {count} failed ({', '.join(dict.fromkeys(filter(None, reasons))) or 'no reason given'})."
    if stopped.reason == Reason.BUDGET_SPENT:
        when = "the search ended" if working - {own} or reasons else "any other config was measured"
        said += f" The budget ran out before {when}."
    return said


def _inconclusive(readings: ConfirmedReadings, decision: Decision, best: Estimate) -> str:
    if decision.doubt is Doubt.LIMITS:
        figures = (
            f"{b.metric} {show(b.metric, best.readings[b.target].get(b.metric, 0))}" for b in bounds(readings.problem)
        )
        seen = f"whether the best config keeps the constraints. It read {', '.join(dict.fromkeys(figures))}"
    elif decision.baseline is None or decision.baseline == best.point:
        seen = "how the other configs compare with the baseline"
    else:
        ratio, (low, high) = _gain(readings, best.point, decision.baseline)
        seen = (
            f"whether a config gains {math.expm1(worth_having(readings.problem)):.0%} or more over the baseline. "
            f"The one in doubt measured {ratio:.2f}x ({low:.2f} to {high:.2f})"
        )
    cause = "".join(f" {note.message}" for note in _disturbances(readings.evidence))
    fix = "Run it again on a quiet node, raise spec.search.budget, or set a longer load.windowMilliseconds."
    return f"{len(readings.in_order)} confirming measurements could not tell {seen}.{cause} {fix}"


def _disturbances(evidence: Evidence) -> Iterator[Note]:
    if evidence.disturbed:
        yield Note(
            reason=Reason.UNSTABLE,
            message=f"{len(evidence.disturbed)} of {len(evidence.history)} measurements were far slower than others of "
            "the same config and load, and are in no figure. The model may pause, or something else may use its node.",
        )


def _interval(value: float, error: float) -> tuple[float, float]:
    return value * math.exp(-INTERVAL_ERRORS * error), value * math.exp(INTERVAL_ERRORS * error)


def _gain(readings: ConfirmedReadings, point: Point, baseline: Point) -> tuple[float, tuple[float, float]]:
    gain, error = readings.gain(point, baseline)
    return math.exp(gain), _interval(math.exp(gain), error)


def _estimate(readings: ConfirmedReadings, point: Point) -> Estimate:
    figures = readings.figures(point)
    short = [each for each in readings.of(point) if not each.soak]

    def interval(target: int, metric: Metric) -> tuple[float, float]:
        value, error = figures[target][metric], readings.error(point, target, metric)
        # What a soak alone has seen may be a stall of the model's, or a moment of other work.
        least = min([value, *(each.readings[target].get(metric, value) for each in short if metric in TAILS)])
        is_apart = log(value) - log(least) > limits.STALL
        return _interval(least if is_apart else value, error)[0], _interval(value, error)[1]

    intervals = tuple(
        {metric: interval(target, metric) for metric in (Metric.THROUGHPUT, Metric.LATENCY_P99) if metric in own}
        for target, own in enumerate(figures)
    )
    return Estimate(point, figures, intervals)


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


def _drift(readings: ConfirmedReadings, baseline: Point) -> Iterator[Note]:
    repeats = readings.evidence.repeats
    earlier, later = [each for each in repeats[baseline] if not each.confirming], readings.of(baseline)
    if not (earlier and later):
        return
    # A drift would pass for noise if readings from before and after it counted as repeats of each other.
    stages = (
        [each for each in group if each.confirming is stage] for group in repeats.values() for stage in (False, True)
    )
    noise = Noise(readings.problem, stages)
    for index, target in enumerate(readings.problem.targets):
        before, after = (averaged(group).readings[index].get(Metric.THROUGHPUT, 0) for group in (earlier, later))
        error = math.hypot(*(noise.of_mean(group, index, Metric.THROUGHPUT) for group in (earlier, later)))
        if abs(log(after) - log(before)) > DRIFT_ERRORS * error:
            yield Note(
                reason=Reason.BASELINE_DRIFT,
                message=f"The baseline of {target.name} gave {show(Metric.THROUGHPUT, before)} in the search and "
                f"{show(Metric.THROUGHPUT, after)} when confirmed, so the search may have ranked configs wrongly. "
                "Check whether something else uses the GPU or the node.",
            )


def _nothing_measured(evidence: Evidence) -> str:
    reasons = dict.fromkeys(each.reason for each in evidence.history if each.failed and each.reason)
    if reasons:
        return f"No config could be measured: {', '.join(reasons)}. The trials hold each failure."
    if evidence.failed_configs or evidence.failed_loads:
        return "No config could be measured. The trials hold each failure."
    return "No config of the space can be measured: check that clientBatchSize is not above maxBatchSize."
