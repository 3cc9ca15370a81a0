"""Scores a search that starts from an earlier run against one that starts cold, on the simulated family."""

import argparse
import random
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from statistics import fmean

from benchmarks.family import FIRST_SEED, KINDS, best_score, member, quality
from benchmarks.simulation import Server, tune
from tritune.search.steps import Observation


def faster(server: Server, speed: float) -> Server:
    model = server.models["model"]
    quicker = replace(model, speed=model.speed * speed)
    return replace(server, models={"model": quicker}, overhead_ms=server.overhead_ms / speed)


def _at_another_speed(server: Server, rng: random.Random) -> Server:
    return faster(server, 1.25 ** rng.uniform(-1, 1))


def _with_one_trait_changed(server: Server, rng: random.Random) -> Server:
    """The baseline may read as it did, while the best config has moved."""
    model = server.models["model"]
    changes = (
        {"cliff": (1, 1) if model.cliff[1] > 1 else (rng.choice((4, 8, 16)), 2.5)},
        {"cores": 8 if model.cores <= 4 else 1},
        {"item_ms": model.item_ms / 4, "fixed_ms": model.fixed_ms + model.item_ms * 0.75},
        {"item_ms": model.item_ms + model.fixed_ms / 3, "fixed_ms": model.fixed_ms * 2 / 3},
        {"device_share": 0 if model.device_share else 1},
    )
    return replace(server, models={"model": replace(model, **rng.choice(changes))})


def _another_model(server: Server, rng: random.Random) -> Server:
    return member(rng.choice([kind for kind in KINDS if kind != "threads"]), rng.getrandbits(20))[1]


EARLIER: dict[str, Callable[[Server, random.Random], Server]] = {
    "another speed": _at_another_speed,
    "one trait changed": _with_one_trait_changed,
    "another model": _another_model,
}
"""The server of the earlier run, given today's."""


def score(kind: str, seed: int) -> dict[str, tuple[float, int]]:
    """Quality and measurements, by what the search starts from."""
    problem, server = member(kind, seed)
    best, starts = best_score(problem, server), {"cold": list[Observation]()}
    for name, earlier in EARLIER.items():
        before = earlier(server, random.Random(f"{name} {kind} {seed}"))
        starts[name] = tune(replace(problem, seed=seed + 10**6), before)[1]
    found = {}
    for name, priors in starts.items():
        verdict, history = tune(problem, server, priors=priors)
        found[name] = quality(problem, server, verdict.best.point, best) if verdict.best else 0, len(history)
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=10, help="servers of each kind")
    parser.add_argument("--first-seed", type=int, default=FIRST_SEED)
    arguments = parser.parse_args()
    members = [(kind, arguments.first_seed + number) for kind in KINDS for number in range(arguments.seeds)]
    with ProcessPoolExecutor() as pool:
        scores = list(pool.map(score, *zip(*members, strict=True)))
    cold = fmean(each["cold"][1] for each in scores)
    for name in scores[0]:
        qualities, counts = zip(*(each[name] for each in scores), strict=True)
        print(
            f"{name:18} quality {fmean(qualities):.3f} lowest {min(qualities):.3f}",
            f"measurements {fmean(counts):.1f} ({fmean(counts) / cold:.2f}x)",
        )


if __name__ == "__main__":
    main()
