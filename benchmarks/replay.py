"""Scores the search on recorded surfaces: how good its answer is, and what it cost."""

import argparse
import json
import random
from itertools import groupby
from pathlib import Path
from statistics import mean

from benchmarks.search import search
from benchmarks.surface import Config, Row, Surface

SURFACES = Path(__file__).with_name("surfaces")
MISS_MARGIN = 1.05
"""An answer whose true p99 is this far past the limit has broken its promise."""


def play(surface: Surface, limit_ms: float | None, optimum: float, seed: int) -> dict[str, float]:
    rng, trace = random.Random(seed), list[tuple[Config, int]]()

    def measure(step: list[int]) -> Row:
        trace.append(_point(step))
        return surface.measure(*trace[-1], rng)

    grid = {"batch_sizes": surface.batch_sizes, "instance_counts": surface.instance_counts}
    chosen = _point(search({"seed": seed, "budget_ms": limit_ms, "baseline": surface.baseline, **grid}, measure))
    truth, configs = surface.truth(*chosen), [config for config, _ in trace]
    missed = limit_ms is not None and truth["p99_ms"] > limit_ms * MISS_MARGIN
    return {
        "quality": 0 if missed else min(truth["throughput"] / optimum, 1),
        "misses": missed,
        "measurements": len(trace),
        "loads": len(list(groupby(configs))),
        "confirmed": trace.count(chosen) >= 2 and configs.count(surface.baseline) >= 2,
    }


def _point(step: list[int]) -> tuple[Config, int]:
    batch, instances, dynamic, concurrency = step
    return Config(batch, instances, bool(dynamic)), concurrency


def averaged(scores: list[dict[str, float]]) -> dict[str, float]:
    return {key: round(mean(float(score[key]) for score in scores), 3) for key in scores[0]}


def score_case(surface: Surface, limit_ms: float | None, seeds: int) -> dict[str, float]:
    optimum = surface.optimum(limit_ms)
    return averaged([play(surface, limit_ms, optimum, seed) for seed in range(seeds)])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", type=Path, default=SURFACES / "cases.json", help="p99 limits in ms, by CSV file")
    parser.add_argument("--seeds", type=int, default=20)
    arguments = parser.parse_args()
    cases = []
    for name, limits in json.loads(arguments.cases.read_text()).items():
        surface = Surface(arguments.cases.parent / name)
        for limit in limits:
            cases.append(score_case(surface, limit, arguments.seeds))
            figures = (f"{key} {value:6.3f}" for key, value in cases[-1].items())
            print(f"{name:24} p99<={limit or '-':<4}", *figures, flush=True)
    print(json.dumps(averaged(cases) | {"worst_case": min(case["quality"] for case in cases)}))


if __name__ == "__main__":
    main()
