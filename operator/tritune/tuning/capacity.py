"""From the rate that a config sustains to replicas, an autoscaler's target and a cost."""

import math
from collections.abc import Sequence
from decimal import ROUND_DOWN, Context

from tritune.api.goals import Capacity
from tritune.api.knobs import ARRIVALS, ArrivalKind
from tritune.api.metrics import Metric, Readings, rounded, to_figures
from tritune.api.status import AutoscalerTarget, CapacityResult, ModelResult
from tritune.search.steps import Estimate
from tritune.tuning.budget import HOUR
from tritune.tuning.wording import count_of

HOURS_A_MONTH = 730
AUTOSCALER_TOLERANCE = 1.1
"""A HorizontalPodAutoscaler adds no replica until its metric is this many times its target."""


def plan(sustained: Estimate, asked: Sequence[Capacity], *, gpus: int, at_least: bool = False) -> list[CapacityResult]:
    """For each target. Colocated ones share their replicas and their cost."""
    # Random arrivals may fall short of their rate, and only what was served is known to keep the limits.
    rates = [
        _three_digits_down(min(traffic.level * traffic.rows, readings[Metric.THROUGHPUT]))
        for traffic, readings in zip(sustained.point.load, sustained.readings, strict=True)
    ]
    needed = (math.ceil(own.target_rate / rate) for own, rate in zip(asked, rates, strict=True) if own.target_rate)
    replicas = max(needed, default=None)
    # A model with no target gets as much as the others' replicas sustain for it.
    served = sum(own.target_rate or rate * (replicas or 1) for own, rate in zip(asked, rates, strict=True))
    plans = []
    for own, rate, traffic, readings in zip(asked, rates, sustained.point.load, sustained.readings, strict=True):
        target = rate / AUTOSCALER_TOLERANCE
        in_flight = target / traffic.rows * _seconds_in_the_server(readings)  # Little's law
        cost = own.gpu_hour_price and cost_per_million(own.gpu_hour_price * gpus * (replicas or 1), served)
        tokens = readings.get(Metric.OUTPUT_TOKENS)
        plans.append(
            CapacityResult(
                sustained_rate=rate,
                at_least=at_least or None,
                replicas=replicas,
                autoscaler_target=AutoscalerTarget(rate=rounded(target), requests_in_flight=rounded(in_flight)),
                cost_per_million=cost and four_digits(cost),
                cost_per_million_tokens=cost and tokens and four_digits(cost / tokens),
                metrics=to_figures(readings),
            )
        )
    return plans


def cost_per_million(hourly: float, rate: float) -> float:
    """Of inferences at this rate. `hourly` is the cost of all replicas, however busy they are."""
    return hourly * 1e6 / rate / HOUR


def four_digits(figure: float) -> float:
    return float(f"{figure:.4g}")


def _three_digits_down(rate: float) -> float:
    return float(Context(prec=3, rounding=ROUND_DOWN).create_decimal(f"{rate:.12g}"))


def _seconds_in_the_server(readings: Readings) -> float:
    inside = readings.get(Metric.QUEUE_TIME, 0) + readings.get(Metric.COMPUTE_TIME, 0)
    return (inside or readings.get(Metric.LATENCY_MEAN, readings[Metric.LATENCY_P99])) / 1000


def in_words(best: ModelResult, baseline: ModelResult | None, asked: Capacity, kind: ArrivalKind = "Poisson") -> str:
    """`baseline` is None if it is itself the best, or was not sized."""
    if (after := best.capacity) is None:
        return ""
    is_the_headline = best.arrivals == kind and after.metrics == best.metrics
    if is_the_headline and not asked.target_rate:
        return ""
    if is_the_headline:
        said = f"{asked.target_rate:.10g}/s needs {count_of(after.replicas or 1, 'replica')}"
    else:
        said = f"One replica sustains {'at least ' if after.at_least else ''}{after.sustained_rate:.10g}/s"
        said += f", so {asked.target_rate:.10g}/s needs {after.replicas}" if asked.target_rate else ""
    if baseline is None or (before := baseline.capacity) is None:
        return f"{said}."
    if asked.target_rate:
        said += f", against {before.replicas} with the baseline."
        is_worse = (after.replicas or 0) > (before.replicas or 0)
    else:
        said += f", against {before.sustained_rate:.10g}/s with the baseline."
        is_worse = after.sustained_rate < before.sustained_rate
    advice = f" To tune for {ARRIVALS[kind]}, remove space.concurrency."
    return said + advice if is_worse and not best.request_rate else said
