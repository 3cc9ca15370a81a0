"""How often a whole job's verdict is wrong, on simulated servers with noisy neighbours and faulty models."""

import argparse
import math
import random
from bisect import bisect
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Any

import numpy as np

from benchmarks.simulated.faults import Faults
from benchmarks.simulated.jobs import config, tune
from benchmarks.simulated.model import ROUND_TRIP, SENDING, Loaded, Model
from benchmarks.simulated.server import SimulatedRuntime
from benchmarks.simulated.store import MemoryStore
from tritune.api.results import Settings
from tritune.api.status import Interval, ModelResult, Status
from tritune.triton import config as configs

TROUBLES = ("none", "rare errors", "large batches fail", "pauses", "leak", "first-time cost", "failed call")
BATCHES, INSTANCES = (1, 2, 4, 8, 16), (1, 2)
LARGEST_SAFE_BATCH = 4
"""Of the models that fail or leak in large batches."""
WORTH_HAVING = 1.1
TOLERANCE = 1.05


@dataclass(frozen=True)
class Scenario:
    seed: int
    model: Model
    trouble: str
    has_neighbour: bool
    limit_ms: float | None

    @classmethod
    def of(cls, seed: int) -> "Scenario":
        rng = random.Random(seed)
        single_ms = math.exp(rng.uniform(math.log(8), math.log(60)))
        # A third have nothing to gain. The others gain from 1.2x to 15x.
        item_share, cores = (1, 1) if rng.random() < 1 / 3 else (rng.uniform(0.03, 0.8), rng.choice((1, 1, 2)))
        trouble = TROUBLES[seed // 2 % len(TROUBLES)]
        changes: dict[str, dict[str, Any]] = {
            # About one error in a run.
            "rare errors": {"batch_error": lambda _: "a passing error" * (rng.random() < single_ms / 100_000)},
            "large batches fail": {"batch_error": lambda items: "workspace too small" * (items > LARGEST_SAFE_BATCH)},
            "pauses": {"pause": (rng.uniform(4, 9), rng.uniform(0.3, 1))},
            "leak": {"leak_mib": lambda items: 0.5 * (items > LARGEST_SAFE_BATCH)},
            "first-time cost": {"first_time_ms": rng.uniform(100, 600)},
        }
        model = Model(config("m"), single_ms * (1 - item_share), single_ms * item_share, cores)
        limit = round(single_ms * rng.uniform(3, 12)) if rng.random() < 0.5 else None
        return cls(seed, replace(model, **changes.get(trouble, {})), trouble, seed % 2 == 1, limit)

    def run(self, store: MemoryStore | None = None) -> Status:
        failing = random.Random(self.seed).randrange(250) if self.trouble == "failed call" else None
        runtime = SimulatedRuntime({"m": self.model}, Faults(lambda number, _: number == failing), self._machine())
        space = {"maxBatchSize": {"min": 1, "max": BATCHES[-1]}, "instanceCount": {"min": 1, "max": INSTANCES[-1]}}
        limits = [{"metric": "latencyP99", "max": f"{self.limit_ms}ms"}] if self.limit_ms else []
        limits += [{"metric": "hostMemory", "max": "4Gi"}] * (self.trouble == "leak")
        search = {"seed": self.seed}
        return tune(runtime, store, models=[{"name": "m", "space": space}], constraints=limits, search=search)

    def _machine(self) -> Callable[[float], float]:
        """Every batch is off by 3 %, and every two seconds by 2 %. A neighbour comes for 10 to 40 s a minute."""
        rng = random.Random(-self.seed)
        spans = (rng.uniform(*span) for _ in range(400) for span in ((20, 80), (10, 40)))
        edges, factors = list(accumulate(spans, initial=-rng.uniform(0, 200))), [rng.uniform(2, 3) for _ in range(900)]
        drift = [rng.lognormvariate(0, 0.02) for _ in range(997)]

        def slowdown(moment: float) -> float:
            span = bisect(edges, moment)
            burst = factors[span] if self.has_neighbour and span % 2 == 0 else 1
            return burst * drift[int(moment / 2) % len(drift)] * rng.lognormvariate(0, 0.03)

        return slowdown

    def truth(self, settings: Settings, concurrency: int, seconds: float = 120) -> tuple[float, float]:
        """Throughput and p99 with no neighbour, once warm."""
        quiet = replace(self, has_neighbour=False)._machine()
        loaded = Loaded(replace(self.model, first_time_ms=0), settings, quiet)
        sent = [place * SENDING for place in range(concurrency)]
        batches = [b for b in loaded.serve(sent, 1, again_until=seconds + 3) if 3 <= b.ended < seconds + 3]
        latencies = [1000 * (batch.ended + ROUND_TRIP - moment) for batch in batches for moment in batch.sent]
        return len(latencies) / seconds, float(np.percentile(latencies, 99))

    def is_safe(self, settings: Settings) -> bool:
        is_large = settings.dynamic_batching and settings.batch_limit > LARGEST_SAFE_BATCH
        return not (is_large and self.trouble in ("large batches fail", "leak"))

    def best(self, candidates: list[Settings], margin: float) -> float:
        """The highest true throughput inside the limit divided by `margin`, or 0."""
        loads = ((each, c) for each in candidates for c in (1, 2, 4, 8, 16, 32, 64))
        seen = (self.truth(each, c, 40) for each, c in loads if c <= 2 * each.batch_limit * each.instance_count)
        return max((rate for rate, p99 in seen if p99 * margin <= (self.limit_ms or math.inf)), default=0)


def _settings(result: ModelResult) -> Settings:
    return configs.settings_of(configs.parse(str(result.config)))


def mistake(scenario: Scenario, status: Status) -> str | None:
    own = configs.settings_of(configs.parse(scenario.model.config))
    changes = ({"max_batch_size": b, "instance_count": n, "dynamic_batching": True} for b in BATCHES for n in INSTANCES)
    safe = [each for change in changes if scenario.is_safe(each := own.model_copy(update=change))]
    if status.reason == "Inconclusive":
        return None
    if status.reason == "ConstraintsNotMet":
        return "a config keeps the limit" if scenario.best([own, *safe], TOLERANCE) else None
    if status.best is None or status.reason not in ("Improved", "KeptBaseline"):
        return f"it failed: {status.reason}"
    (best,) = status.best.models
    rate, p99 = scenario.truth(_settings(best), best.concurrency or 1)
    if not scenario.is_safe(_settings(best)):
        return "it is not safe"
    if p99 > TOLERANCE * (scenario.limit_ms or math.inf):
        return "it breaks the limit"
    if status.reason == "Improved":
        return "it is no better" if rate <= scenario.best([own], TOLERANCE) else None
    return "it missed a gain" if scenario.best(safe, TOLERANCE) > WORTH_HAVING * rate else None


def intervals(scenario: Scenario, status: Status) -> Iterator[tuple[str, bool]]:
    """Whether each interval of a published result holds the truth."""
    if not (status.phase == "Succeeded" and status.best and (given := (best := status.best.models[0]).intervals)):
        return
    rate, p99 = scenario.truth(_settings(best), best.concurrency or 1)
    truths: list[tuple[str, Interval | None, float]] = [("throughput", given.throughput, rate)]
    truths.append(("p99", given.latency_p99_ms, p99))
    if status.baseline:
        (own,) = status.baseline.models
        truths.append(("gain", given.gain, rate / scenario.truth(_settings(own), own.concurrency or 1)[0]))
    yield from ((name, interval.low <= truth <= interval.high) for name, interval, truth in truths if interval)


def play(seed: int) -> Counter[str]:
    scenario = Scenario.of(seed)
    status = scenario.run()
    wrong = mistake(scenario, status)
    if wrong or status.reason == "Inconclusive":
        neighbour = "a neighbour" if scenario.has_neighbour else "no neighbour"
        print(f"seed {seed} ({scenario.trouble}, {neighbour}): {status.reason}. {wrong or ''}", flush=True)
    counts = Counter({"runs": 1, "wrong": int(bool(wrong)), "inconclusive": int(status.reason == "Inconclusive")})
    counts["seconds"] = round(status.spent.seconds) if status.spent else 0
    for name, holds in intervals(scenario, status):
        counts.update({f"{name} intervals": 1, f"{name} held": int(holds)})
    return counts


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=1000)
    parser.add_argument("--first-seed", type=int, default=10_000, help="the search was tuned on seeds under 10,000")
    parser.add_argument("--processes", type=int, default=None)
    arguments = parser.parse_args()
    seeds = range(arguments.first_seed, arguments.first_seed + arguments.runs)
    with ProcessPoolExecutor(arguments.processes) as pool:
        played = dict(zip(seeds, pool.map(play, seeds), strict=True))
    for title, parities in (("no neighbour", {0}), ("a neighbour", {1}), ("all", {0, 1})):
        total = sum((counts for seed, counts in played.items() if seed % 2 in parities), Counter[str]())
        shares = (f"{key} {total[key] / total['runs']:.1%}" for key in ("wrong", "inconclusive"))
        held = (
            f"{n} {total[f'{n} held'] / max(total[f'{n} intervals'], 1):.1%}" for n in ("gain", "throughput", "p99")
        )
        print(
            f"{title}: {total['runs']} runs of {total['seconds'] / total['runs']:.0f} s;", ", ".join(shares), end="; "
        )
        print("intervals that hold the truth:", ", ".join(held))


if __name__ == "__main__":
    main()
