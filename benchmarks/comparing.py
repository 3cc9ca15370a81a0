"""A comparison of 3 kinds of hardware and 3 precisions, against nine cold jobs, on simulated servers."""

import argparse
import math
import random
from concurrent.futures import ProcessPoolExecutor
from itertools import product
from statistics import fmean
from typing import Any

from benchmarks.family import FIRST_SEED, between
from benchmarks.simulated import jobs
from benchmarks.simulated.comparisons import Bench, comparison
from benchmarks.simulated.model import Model
from benchmarks.simulated.server import SimulatedRuntime

HARDWARE, VARIANTS = ("a", "b", "c"), ("fp32", "fp16", "int8")
TARGET_RATE = 100_000
AS_CHEAP = 1.07
"""A sustained rate is known no better."""


def score(seed: int) -> dict[str, float]:
    """Each kind of hardware and each precision changes the time of a call and of an item by factors of its own."""
    rng = random.Random(seed)

    call_ms = between(rng, 15, 50)
    item_ms = call_ms * between(rng, 0.03, 0.3)
    speeds = {name: between(rng, 0.6, 2.5) for name in HARDWARE}
    machines = {name: (speed**0.5 * between(rng, 0.9, 1.1), speed, rng.randint(1, 3)) for name, speed in speeds.items()}
    prices = {name: speed * between(rng, 0.6, 1.6) for name, speed in speeds.items()}
    precisions = {
        "fp32": (1.0, 1.0),
        "fp16": (between(rng, 1, 1.4), between(rng, 1.3, 2)),
        "int8": (between(rng, 1, 1.5), between(rng, 1.5, 3)),
    }

    def runtime(hardware: str, variant: str) -> SimulatedRuntime:
        (call, item, cores), (quicker_call, quicker_item) = machines[hardware], precisions[variant]
        model = Model(jobs.config("m"), call_ms / call / quicker_call, item_ms / item / quicker_item, cores)
        return SimulatedRuntime({"m": model}, gpus=1)

    spec: dict[str, Any] = {
        "repository": {"path": "models"},
        "models": [{"name": "m"}],
        "constraints": [{"metric": "latencyP99", "max": f"{call_ms * between(rng, 4, 8):.0f}ms"}],
        "capacity": {"targetRate": TARGET_RATE},
        "search": {"seed": seed},
    }
    costs, cold_seconds = {}, 0.0
    for hardware, variant in product(HARDWARE, VARIANTS):
        status = jobs.tune(runtime(hardware, variant), **spec)
        cold_seconds += status.spent.gpu_seconds if status.spent else 0
        if status.best and (capacity := status.best.models[0].capacity):
            costs[hardware, variant] = prices[hardware] / capacity.sustained_rate
    ranked = Bench(lambda pair: runtime(pair.hardware.name, pair.variant.name)).compare(
        comparison(
            template={"spec": spec},
            hardware=[{"name": name, "gpuHourPrice": price} for name, price in prices.items()],
            variants=[{"name": name} for name in VARIANTS],
        )
    )
    excess = (
        costs.get((ranked.best.hardware, ranked.best.variant), math.inf) / min(costs.values())
        if ranked.best
        else math.inf
    )
    share = ranked.spent.gpu_seconds / cold_seconds if ranked.spent else math.nan
    return {"GPU time": share, "same winner": excess == 1, "a winner as cheap": excess <= AS_CHEAP}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=20)
    parser.add_argument("--first-seed", type=int, default=FIRST_SEED)
    arguments = parser.parse_args()
    with ProcessPoolExecutor() as pool:
        scores = list(pool.map(score, range(arguments.first_seed, arguments.first_seed + arguments.seeds)))
    print(*(f"{key} {fmean(each[key] for each in scores):.2f}" for key in scores[0]), sep="\n")


if __name__ == "__main__":
    main()
