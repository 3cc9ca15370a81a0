"""The end of a search in figures and words. Every figure comes from the confirming measurements."""

import math
from collections.abc import Iterator
from statistics import fmean

from tritune.api.metrics import Metric, Readings, show
from tritune.api.reasons import Reason
from tritune.api.results import Note
from tritune.api.status import Outcome
from tritune.search.confirmed import LONGER_TAIL, Confirmed
from tritune.search.contenders import STEEPER_UNDER_A_RATE
from tritune.search.decision import SMALLEST_GAIN_IN_A_RATE, Decision, Doubt, gain, least_gain, worth_having
from tritune.search.estimate import OUTSIDE, SPEED_NOISE, TAILS, WORST_SLOWDOWN, Datum, Noise, speed, top_speed
from tritune.search.evidence import Evidence, averaged
from tritune.search.problem import Point, Problem
from tritune.search.ranking import bounds, log, rank_key
from tritune.search.steps import Estimate, Pruned, Verdict

INTERVAL_ERRORS = 2.1
"""Standard errors either side for 95 %: a little over the normal's 1.96, since the noise is itself an estimate."""
DRIFT_ERRORS = 3
SAFER = " Under overload it keeps the inter-token limits, and the baseline does not."
_NO_GAIN = "No config is better than the baseline beyond the noise."


def verdict(evidence: Evidence, decision: Decision, stopped: Note, pruned: tuple[Pruned, ...]) -> Verdict:
    problem, best, baseline = evidence.problem, decision.best, decision.baseline
    if best is None:
        return Verdict(Outcome.FAILED, _nothing_measured(evidence), stopped, None, None, pruned=pruned)
    warnings = (*(_drift(evidence, baseline) if baseline else ()), *_disturbances(evidence))
    ratio = interval = None
    if decision.doubt:
        outcome, message = Outcome.INCONCLUSIVE, _inconclusive(evidence, decision, best)
    elif broken := _broken(problem, best.figures) if not decision.soak_lengths else "":
        lead = "No config keeps the constraints. The nearest miss"
        lead = "The config breaks a constraint" if problem.check_only else lead
        outcome, message = Outcome.CONSTRAINTS_NOT_MET, f"{lead}: {broken}.{_not_covered(evidence, stopped)}"
    elif problem.check_only:
        said = "keeps the constraints" if bounds(problem) else "works, and has no constraints to keep"
        outcome, ratio, message = Outcome.KEPT_BASELINE, 1.0, f"The config {said}. No other was tried."
    elif best is baseline:
        outcome, ratio, message = Outcome.KEPT_BASELINE, 1.0, _kept(evidence, decision, best, stopped)
    elif baseline is None and not evidence.failed_loads.get(problem.baseline):
        outcome = Outcome.INCONCLUSIVE
        message = "The baseline could not be measured, so no config can be called better. Its trial says why."
    elif baseline is None:
        behind = any(each.reason is Reason.RATE_NOT_ACHIEVED for each in evidence.failed_loads[problem.baseline])
        said = "does not achieve the rate" if behind else "fails under the load"
        outcome, message = Outcome.IMPROVED, f"The winner works, and the baseline {said}."
    elif rank_key(problem, best.figures).completeness != rank_key(problem, baseline.figures).completeness:
        outcome, message = Outcome.IMPROVED, "The winner has no gain: an objective was not measured for both configs."
    else:
        ratio, interval = _gain(evidence, best, baseline)
        outcome = Outcome.IMPROVED
        message = f"The winner is {ratio:.2f}x the baseline on the objectives ({interval[0]:.2f} to {interval[1]:.2f})."
        if broken := _broken(problem, baseline.figures):
            message += f" It keeps the constraints, and the baseline does not: {broken}."
        elif decision.is_safer:
            message += SAFER
    estimates = _estimate(evidence, best), _estimate(evidence, baseline) if baseline else None
    return Verdict(
        outcome,
        message,
        stopped,
        *estimates,
        ratio,
        interval,
        pruned,
        warnings,
        decision.soak_lengths,
        decision.is_safer,
    )


def _kept(evidence: Evidence, decision: Decision, own: Confirmed, stopped: Note) -> str:
    if stopped.reason == Reason.REJECTED:
        return f"The baseline is kept. {stopped.message}"
    if decision.rival is None and all(point.candidate == own.point.candidate for point in _working(evidence)):
        return f"The baseline is kept.{_not_covered(evidence, stopped) or ' The space holds no other config.'}"
    said = ["The baseline is kept.", _not_covered(evidence, stopped).strip()]
    if decision.misses:
        broken = _broken(evidence.problem, decision.misses[-1].figures_with_stalls)
        count = "One point" if len(decision.misses) == 1 else f"{len(decision.misses)} points"
        why = f"broke a constraint: {broken}" if broken else "came too near a limit to be sure of it"
        said.append(f"{count} looked better in the search, and when measured again {why}.")
    if decision.rival is None:
        if not any(said[1:]) and evidence.problem.seeks_a_rate:
            said.append("The measurements of the other configs promise no higher rate within the constraints.")
        elif not any(said[1:]):
            said.append("No other config keeps the constraints.")
        return " ".join(filter(None, said))
    ratio, (low, high) = _gain(evidence, decision.rival, own)
    lead = " ".join((*filter(None, said), "None of the rest is better.")) if any(said[1:]) else _NO_GAIN
    return f"{lead} The best other one measured {ratio:.2f}x ({low:.2f} to {high:.2f})."


def _working(evidence: Evidence) -> list[Point]:
    return [mean.point for mean in (*evidence.eligible, *evidence.at_a_concurrency.eligible)]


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


def _inconclusive(evidence: Evidence, decision: Decision, best: Confirmed) -> str:
    problem = evidence.problem
    if evidence.stalls.are_hidden_at(best.point):
        longest = max(own.get(Metric.LATENCY_P99, 0) for seen in evidence.stalls.at_rates for own in seen.readings)
        return (
            f"The model stalled in {len(evidence.stalls.at_rates)} measurements, with a latencyP99 of up to "
            f"{show(Metric.LATENCY_P99, longest)}. A rate that might avoid that is too low to measure. Remove its "
            "pauses, allow for them in the limit, or run it again on a quiet node."
        )
    if decision.doubt is Doubt.LIMITS or decision.baseline is None:
        figures = best.figures_with_stalls
        read = dict.fromkeys(
            f"{b.metric} {show(b.metric, figures[b.target].get(b.metric, 0))}" for b in bounds(problem)
        )
        seen = f"which configs keep the constraints. The one in doubt read {', '.join(read)}"
    elif best is decision.baseline:
        seen = "whether another config is better than the baseline"
    else:
        ratio, (low, high) = _gain(evidence, best, decision.baseline)
        seen = (
            f"whether a config gains {math.expm1(worth_having(problem)):.0%} or more over the baseline. "
            f"The one in doubt measured {ratio:.2f}x ({low:.2f} to {high:.2f})"
        )
    cause = "".join(f" {note.message}" for note in _disturbances(evidence))
    fix = "Run it again on a quiet node, raise" if evidence.may_be_noisy or evidence.stalls.at_rates else "Raise"
    fix += " spec.search.budget, or set a longer load.windowMilliseconds."
    count = sum(each.confirming and not each.failed for each in evidence.history)
    return f"{count} confirming measurements could not tell {seen}.{cause} {fix}"


def _disturbances(evidence: Evidence) -> Iterator[Note]:
    if slowed := evidence.slowed:
        yield Note(
            reason=Reason.UNSTABLE,
            message=f"{len(slowed)} of {len(evidence.history)} measurements were far from others of the same config "
            "and load, and count for little. The model may pause, or something else may use its node.",
        )


def _gain(evidence: Evidence, point: Confirmed, baseline: Confirmed) -> tuple[float, tuple[float, float]]:
    """With its 95 % interval."""
    ratio = point.rank.score - baseline.rank.score
    if evidence.problem.seeks_a_rate:
        # Each rate is as unsure as the tail that bounds it.
        errors = (each.error(*bound[:2]) for each in (point, baseline) for bound in bounds(evidence.problem))
        margin = INTERVAL_ERRORS * math.hypot(SPEED_NOISE, math.hypot(*errors) / STEEPER_UNDER_A_RATE)
        low, high = ratio - margin, ratio + margin
        if ratio > SMALLEST_GAIN_IN_A_RATE:
            # Other work may have held the baseline's rate down, but not under what its batch time allows.
            least = min(max(least_gain(evidence, point, baseline), 0), ratio - INTERVAL_ERRORS * SPEED_NOISE)
            low = least if evidence.may_be_noisy else max(low, least)
            high += _spare_capacity(evidence, point) * evidence.may_be_noisy
    else:
        low, middle, high = map(gain(point, baseline).quantile, (OUTSIDE, 0.5, 1 - OUTSIDE))
        if not (point.is_calm and baseline.is_calm):
            ratio = middle
    return math.exp(ratio), (math.exp(min(low, ratio)), math.exp(max(high, ratio)))


def _spare_capacity(evidence: Evidence, point: Confirmed) -> float:
    """The log of what its config has served, over its rate. Other work may have held the rate down by as much."""
    if evidence.noise.is_high:  # and what it has served too
        return WORST_SLOWDOWN
    most = top_speed(evidence.at_a_concurrency.eligible, point.point.candidate)
    rate = fmean(log(figures[Metric.THROUGHPUT]) for figures in point.figures)
    return min(max(most - rate, 0), WORST_SLOWDOWN)


def _estimate(evidence: Evidence, point: Confirmed) -> Estimate:
    figures, slowdown = point.figures, 0.0
    # A rate hides a slowdown from the throughput, and its queue makes more of it in the tail.
    by_a_queue = WORST_SLOWDOWN * (evidence.problem.is_open_loop and evidence.may_be_noisy)
    if evidence.noise.is_high and not evidence.problem.is_open_loop:
        truth = evidence.noise.posterior(Datum.of(each, speed(each), SPEED_NOISE) for each in point.repeats)
        slowdown = truth.quantile(1 - OUTSIDE) - speed(averaged(point.taken, evidence.noise))

    def interval(target: int, metric: Metric) -> tuple[float, float]:
        value, margin = log(figures[target][metric]), INTERVAL_ERRORS * point.error(target, metric)
        if metric not in TAILS:
            return math.exp(value - margin), math.exp(value + max(margin, slowdown))
        # What a soak alone has seen may be a stall of the model's, or a moment of other work.
        least = min(log(each.readings[target].get(metric, math.inf)) for each in point.repeats)
        least = least if value - least > LONGER_TAIL else value
        return math.exp(least - max(margin, slowdown, by_a_queue)), math.exp(value + margin)

    intervals = tuple(
        {metric: interval(target, metric) for metric in (Metric.THROUGHPUT, Metric.LATENCY_P99) if metric in own}
        for target, own in enumerate(figures)
    )
    return Estimate(point.point, figures, intervals)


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


def _drift(evidence: Evidence, baseline: Confirmed) -> Iterator[Note]:
    repeats = evidence.repeats
    calm = [each for each in repeats[baseline.point] if evidence.noise.weight(each) > 0.5]
    earlier, later = ([each for each in calm if each.confirming is stage] for stage in (False, True))
    if not (earlier and later):
        return
    # A drift would pass for noise if readings from before and after it counted as repeats of each other.
    stages = (
        [each for each in group if each.confirming is stage] for group in repeats.values() for stage in (False, True)
    )
    noise = Noise(evidence.problem, stages)
    for index, target in enumerate(evidence.problem.targets):
        before, after = (averaged(group, noise).readings[index].get(Metric.THROUGHPUT, 0) for group in (earlier, later))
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
