"""Scores the search under a request rate, and the capacity that it states, on servers that are simulated request by
request.
"""

import argparse
import heapq
import random
from bisect import bisect_right
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from functools import cache, partial
from itertools import chain
from statistics import fmean

import numpy as np

from benchmarks.family import FIRST_SEED, KINDS, MISS_MARGIN, member
from benchmarks.simulation import Server, run
from tritune.api.metrics import Metric
from tritune.api.reasons import Reason
from tritune.api.results import Traffic
from tritune.api.status import Outcome
from tritune.api.verification import Verify
from tritune.search import space
from tritune.search.capacity.sizing import Size, Sized, Sizing
from tritune.search.problem import Axis, Candidate, Point, Problem, Rates
from tritune.search.ranking import bounds, meets_constraints
from tritune.search.steps import Observation, Verdict
from tritune.tuning.measurement.windows import BURSTS_UNDER_A_RATE, REQUESTS_UNDER_A_RATE, Effort

ANY_RATE = Axis(tuple(2.0**power for power in range(21)))
TRUTH = 20
"""How many times as long as in the search the run is that an answer is held against."""


def under_arrivals(server: Server, point: Point, effort: int, rng: random.Random, seconds: float = 0) -> Observation:
    """For one model. A free instance takes all that wait, up to its batch."""
    if reason := server.failure(point.candidate):
        return Observation(point, failed="config", reason=reason)
    (settings,), (traffic,) = point.candidate, point.load
    model, gap = server.models[settings.name], 1000 / traffic.level
    largest = settings.batch_limit if settings.dynamic_batching else 1
    batches = 3 * BURSTS_UNDER_A_RATE * min(model.batch_ms(settings, largest, 1) / gap, largest)
    count = max(effort * max(REQUESTS_UNDER_A_RATE, round(batches)), round(seconds * traffic.level))
    draws = np.random.default_rng(rng.getrandbits(32))
    due = np.cumsum(draws.exponential(gap, count) if traffic.arrivals == "Poisson" else np.full(count, gap))
    batch_ms, moments = cache(partial(model.batch_ms, settings)), due.tolist()
    free, first, ran = [0.0] * settings.instance_count, 0, list[tuple[int, float, float]]()
    while first < count:
        start = max(heapq.heappop(free), moments[first])
        size = bisect_right(moments, start, first, min(first + largest, count)) - first
        took = batch_ms(size, 1 + sum(moment > start for moment in free))
        heapq.heappush(free, start + took)
        ran.append((size, start + took, took))
        first += size
    sizes, ends, times = np.array(ran).T
    latencies = np.repeat(ends, sizes.astype(int)) - due + server.overhead_ms
    if latencies[-1] - latencies[0] > max(0.04 * due[-1], 3 * latencies[0]):
        return Observation(point, failed="load", reason=Reason.RATE_NOT_ACHIEVED)
    readings = {
        Metric.THROUGHPUT: 1000 * count / moments[-1],
        Metric.LATENCY_MEAN: float(latencies.mean()),
        Metric.COMPUTE_TIME: float(sizes @ times) / count,
        Metric.LATENCY_P99: float(np.percentile(latencies, 99, method="weibull")),
    }
    return Observation(point, (readings,))


def with_rates(problem: Problem, rates: Axis[float] = ANY_RATE) -> Problem:
    return replace(problem, targets=tuple(replace(own, rates=Rates(rates, "Poisson")) for own in problem.targets))


def tune(problem: Problem, server: Server, budget: int = 100) -> tuple[Verdict, list[Observation]]:
    rng = random.Random(problem.seed)

    def measure(point: Point, confirming: bool) -> Observation:
        if not point.load[0].request_rate:
            return server.measure(problem, point, rng, confirming=confirming)
        effort = Effort.to_confirm(point) if confirming else Effort.SEARCH
        return replace(under_arrivals(server, point, effort, rng), confirming=confirming)

    def soak(point: Point) -> Observation:
        return under_arrivals(server, point, Effort.to_confirm(point), rng, Verify().soak_seconds)

    return run(problem, measure, budget, soak)


def size(problem: Problem, server: Server, candidate: Candidate, history: list[Observation]) -> tuple[Sized, int]:
    """With the number of measurements."""
    rng, sizing, taken = random.Random(-problem.seed), Sizing(problem, candidate, [1], history), list[Observation]()
    while isinstance(step := sizing.next_step(taken), Size):
        taken.append(under_arrivals(server, step.point, Effort.SETTLE if step.long else Effort.SEARCH, rng))
    return step, len(taken)


def holds(problem: Problem, server: Server, candidate: Candidate, rate: float, effort: int = TRUTH) -> bool:
    load = (Traffic(name=problem.targets[0].name, concurrency=0, request_rate=rate, arrivals="Poisson"),)
    seen = under_arrivals(server, Point(candidate, load), effort, random.Random(0))
    return not seen.failed and meets_constraints(problem, seen.readings)


def misses(problem: Problem, server: Server, verdict: Verdict) -> bool:
    """Whether a published winner is truly over 5 % past its limit, at the rate at which it was confirmed."""
    if verdict.best is None or verdict.outcome not in (Outcome.IMPROVED, Outcome.KEPT_BASELINE):
        return False
    seen = under_arrivals(server, verdict.best.point, 5 * TRUTH, random.Random(1), seconds=100)
    return bool(seen.failed) or any(bound.violation(seen.readings) > MISS_MARGIN for bound in bounds(problem))


def edge(problem: Problem, server: Server, candidate: Candidate, *, above: float) -> float:
    """The highest rate that holds, to 2 %, or `above` if that is no higher."""
    rate = above
    for factor in (1.3, 1.08, 1.02):
        while holds(problem, server, candidate, rate * factor):
            rate *= factor
    return rate


def score(problem: Problem, server: Server) -> dict[str, float]:
    verdict, history = tune(problem, server)
    assert verdict.best, "the baseline of every member can be measured"
    winner = verdict.best.point.candidate
    sized, measurements = size(problem, server, winner, history)
    assert sized.sustained, "every member's limit can be kept"
    stated = min(sized.sustained.point.load[0].level, sized.sustained.readings[0][Metric.THROUGHPUT])
    own = best = edge(problem, server, winner, above=stated / 2)
    for candidate in space.candidates(problem):
        if space.is_legal(problem, candidate) and holds(problem, server, candidate, best * 1.02, effort=4):
            best = edge(problem, server, candidate, above=best)
    return {
        "quality": own / best,
        "misses": misses(problem, server, verdict),
        "no answer": verdict.outcome not in (Outcome.IMPROVED, Outcome.KEPT_BASELINE),
        "measurements": len(history),
        "sizings": measurements,
        "stated": stated / own,
        "holds": holds(problem, server, winner, stated),
        "fails at 1.3x": not holds(problem, server, winner, 1.3 * stated),
    }


def _score_member(kind: str, seed: int) -> dict[str, float]:
    problem, server = member(kind, seed)
    return score(with_rates(problem), server)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=10, help="servers of each kind")
    # The odd ones have a latency limit.
    seeds = range(FIRST_SEED + 1, FIRST_SEED + 2 * parser.parse_args().seeds, 2)
    with ProcessPoolExecutor() as pool:
        scores = {kind: list(pool.map(partial(_score_member, kind), seeds)) for kind in KINDS if kind != "threads"}
    scores["all"] = list(chain(*scores.values()))
    for kind, own in scores.items():
        figures = (f"{key} {fmean(each[key] for each in own):.3f}" for key in own[0])
        print(f"{kind:12}", *figures, f"lowest {min(each['quality'] for each in own):.3f}")


if __name__ == "__main__":
    main()
