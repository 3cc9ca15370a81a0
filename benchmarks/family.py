"""Scores the search on a seeded family of simulated servers."""

import argparse
import math
import random
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import groupby
from statistics import mean
from typing import Any

from benchmarks.simulation import Model, Server, tune
from tritune.api.goals import Constraint, Objective
from tritune.api.knobs import ConfigSpace
from tritune.api.metrics import Metric
from tritune.api.results import Settings, Traffic
from tritune.api.status import Outcome
from tritune.search import space
from tritune.search.problem import Axis, ConfigAxes, Point, Problem, Target
from tritune.search.ranking import bounds, rank_key
from tritune.triton.config import ModelConfig
from tritune.tuning.preflight.options import Surroundings, with_options

FIRST_SEED = 1000
"""The search's constants were set on seeds below this."""
MISS_MARGIN = 0.05
THROUGHPUT = (Objective(metric=Metric.THROUGHPUT),)


def doubling(highest: int, lowest: int = 1) -> Axis[int]:
    return Axis(tuple(lowest << power for power in range((highest // lowest).bit_length())))


def config(name: str = "model", baseline: tuple[int, int, bool] = (8, 1, False), **axes: Any) -> ConfigAxes:
    """The product's default space, unless `axes` says otherwise."""
    batch, instances, dynamic = baseline
    defaults: dict[str, Any] = {
        "max_batch_size": doubling(128) if batch else Axis((0,)),
        "instance_count": Axis((1, 2, 3, 4, 5)),
        "instance_kind": Axis(("GPU",)),
        "dynamic_batching": Axis((batch > 0,)),
        "max_queue_delay_microseconds": Axis((0,)),
        "preferred_batch_sizes": Axis(((),)),
    }
    kind = (defaults | axes)["instance_kind"].values[0]
    settings = Settings(
        name=name, max_batch_size=batch, instance_count=instances, instance_kind=kind, dynamic_batching=dynamic
    )
    return ConfigAxes(settings, **defaults | axes)


def target(name: str = "model", path: Sequence[str] = (), **changes: Any) -> Target:
    return replace(Target(name, tuple(path) or (name,), doubling(1024), Axis((1,)), THROUGHPUT), **changes)


def p99_limit(milliseconds: float) -> tuple[Constraint]:
    return (Constraint(metric=Metric.LATENCY_P99, max=f"{milliseconds:.3f}ms"),)


def between(rng: random.Random, low: float, high: float) -> float:
    return math.exp(rng.uniform(math.log(low), math.log(high)))


def _gpu_model(rng: random.Random) -> Model:
    fixed = between(rng, 1, 60)
    item = fixed * between(rng, 0.004, 0.4)
    return Model(fixed, item, device_share=rng.uniform(0.4, 1), switching=rng.uniform(0, 0.12), roughness=0.04)


def _threaded_model(rng: random.Random) -> Model:
    """By default it starts a thread for each core of a node that may be larger than its pod."""
    fixed, cores = between(rng, 1, 30), rng.choice((2, 4, 8, 16))
    threads, share = cores * rng.choice((1, 1, 2, 4)), rng.uniform(0.5, 0.98)
    return Model(fixed, fixed * between(rng, 0.1, 2), cores, switching=0.02, threads=threads, parallel_share=share)


def _with_threads(axes: ConfigAxes, cpus: int) -> ConfigAxes:
    """The default space of an ONNX model on the CPU."""
    base, on_cpu = ModelConfig(backend="onnxruntime"), axes.baseline.model_copy(update={"instance_kind": "CPU"})
    axes = replace(axes, baseline=on_cpu, instance_kind=Axis(("CPU",)))
    return with_options(axes, base, ConfigSpace(), Surroundings("SamePrecision", cpus))


def _single(model: Model, **changes: Any) -> Server:
    return Server({"model": model}, overhead_ms=0.05 * model.fixed_ms, **changes)


KINDS: dict[str, Callable[[random.Random], Server]] = {
    "GPU-bound": lambda rng: _single(_gpu_model(rng)),
    "CPU-bound": lambda rng: _single(
        Model(fixed := between(rng, 1, 30), fixed * between(rng, 0.1, 2), cores=rng.randint(1, 4), switching=0.05)
    ),
    "sleeping": lambda rng: _single(Model(fixed := between(rng, 10, 50), fixed * between(rng, 0.01, 0.2))),
    "no gain": lambda rng: _single(Model(0, between(rng, 2, 50), cores=1)),
    "cliff": lambda rng: _single(replace(_gpu_model(rng), cliff=(rng.choice((4, 8, 16, 32)), rng.uniform(1.5, 3)))),
    "rough": lambda rng: _single(replace(_gpu_model(rng), roughness=0.15)),
    "memory wall": lambda rng: _single(
        replace(_gpu_model(rng), memory_mib=(1000, between(rng, 10, 200))), memory_limit_mib=rng.uniform(3000, 8000)
    ),
    "engine wall": lambda rng: _single(replace(_gpu_model(rng), engine_limit=rng.choice((8, 16, 32)))),
    "noisy": lambda rng: _single(_gpu_model(rng), noise=0.05, reports_noise=rng.random() < 0.5),
    "threads": lambda rng: _single(_threaded_model(rng)),
}


def member(kind: str, seed: int) -> tuple[Problem, Server]:
    """Odd seeds have a p99 limit, of 2 to 10 times the lowest latency."""
    rng = random.Random(f"{kind} {seed}")
    server = replace(KINDS[kind](rng), waiting=rng.random(), tail=rng.uniform(1.05, 1.4))
    problem = Problem(
        (config(baseline=rng.choice(((8, 1, False), (1, 1, False), (4, 2, True)))),), (target(),), seed=seed
    )
    if (model := server.models["model"]).parallel_share:
        problem = replace(problem, configs=(_with_threads(problem.configs[0], int(model.cores)),))
    if seed % 2:
        lowest = server.truth(problem, Point(problem.baseline, space.lowest_load(problem))).readings[0]
        limit = p99_limit(lowest[Metric.LATENCY_P99] * between(rng, 2, 10))
        problem = replace(problem, targets=(target(constraints=limit),))
    return problem, server


def quality(problem: Problem, server: Server, point: Point, best_score: float) -> float:
    """The point's true score over the best. It is 0 if the point misses a bound by over 5 %."""
    readings = server.truth(problem, point).readings
    if any(bound.violation(readings) > MISS_MARGIN for bound in bounds(problem)):
        return 0
    return min(math.exp(rank_key(problem, readings).score - best_score), 1)


def best_score(problem: Problem, server: Server) -> float:
    """By trying everything, with concurrencies about 9 % apart. For one target."""
    (only,) = problem.targets
    concurrencies = sorted({space.nearest_concurrency(only, 2 ** (step / 8)) for step in range(81)})
    ranks = []
    for candidate in space.candidates(problem):
        if space.is_legal(problem, candidate) and not server.failure(candidate):
            for size in space.client_batch_sizes(only, candidate):
                for concurrency in concurrencies:
                    load = (Traffic(name=only.name, concurrency=concurrency, client_batch_size=size),)
                    ranks.append(rank_key(problem, server.truth(problem, Point(candidate, load)).readings))
                    if concurrency > space.filling_concurrency(problem, only, candidate, size):
                        break
    return max(ranks).score


def score(problem: Problem, server: Server) -> dict[str, float]:
    verdict, history = tune(problem, server)
    assert verdict.best, "the baseline of every member can be measured"
    reached = quality(problem, server, verdict.best.point, best_score(problem, server))
    return {
        "quality": reached,
        "misses": reached == 0,
        "improved": verdict.outcome == Outcome.IMPROVED,
        "measurements": len(history),
        "loads": len(list(groupby(each.point.candidate for each in history))),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=20, help="servers of each kind")
    arguments = parser.parse_args()
    for kind in KINDS:
        scores = [score(*member(kind, seed)) for seed in range(FIRST_SEED, FIRST_SEED + arguments.seeds)]
        figures = (f"{key} {mean(each[key] for each in scores):.3f}" for key in scores[0])
        print(f"{kind:12}", *figures, f"lowest {min(each['quality'] for each in scores):.3f}", flush=True)


if __name__ == "__main__":
    main()
