"""How often a whole job's verdict is wrong, on simulated servers with noisy neighbours and faulty models."""

import argparse
import math
import random
from bisect import bisect
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, replace
from functools import lru_cache, partial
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
NOISES = ("none", "long bursts", "each measurement", "short bursts")
BATCHES, INSTANCES = (1, 2, 4, 8, 16), (1, 2)
LARGEST_SAFE_BATCH = 4
"""Of the models that fail or leak in large batches."""
WORTH_HAVING = 1.1
TOLERANCE = 1.05
LARGE_GAIN = 1.5


@dataclass(frozen=True)
class Scenario:
    seed: int
    model: Model
    trouble: str
    noise: str
    limit_ms: float | None
    at_a_rate: bool = False
    """Whether the job names no concurrency, and so is measured under Poisson arrivals."""

    @classmethod
    def of(cls, seed: int, *, at_a_rate: bool = False) -> "Scenario":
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
        limit = round(single_ms * rng.uniform(3, 12)) if rng.random() < 0.5 or at_a_rate else None
        noise = NOISES[seed % 2 + seed // (2 * len(TROUBLES)) % 2 * 2]
        return cls(seed, replace(model, **changes.get(trouble, {})), trouble, noise, limit, at_a_rate)

    def run(self, store: MemoryStore | None = None, **spec: Any) -> Status:
        failing = random.Random(self.seed).randrange(250) if self.trouble == "failed call" else None
        machine = Machine(self.seed, self.noise)

        def fails(number: int, name: str) -> bool:
            machine.hear_of(name)
            return number == failing

        runtime = SimulatedRuntime({"m": self.model}, Faults(fails), machine)
        space = {"maxBatchSize": {"min": 1, "max": BATCHES[-1]}, "instanceCount": {"min": 1, "max": INSTANCES[-1]}}
        space |= {} if self.at_a_rate else {"concurrency": {"max": 1024}}
        limits = [{"metric": "latencyP99", "max": f"{self.limit_ms}ms"}] if self.limit_ms else []
        limits += [{"metric": "hostMemory", "max": "4Gi"}] * (self.trouble == "leak")
        spec |= {"constraints": limits, "search": {"seed": self.seed}}
        return tune(runtime, store, models=[{"name": "m", "space": space}], **spec)

    def truth(self, settings: Settings, concurrency: int, seconds: float = 120) -> tuple[float, float]:
        """Throughput and p99 with no other work, once warm."""
        return _serve(replace(self.model, first_time_ms=0), settings, concurrency, seconds, self.seed)

    def truth_of(self, result: ModelResult) -> tuple[float, float]:
        if rate := result.request_rate:
            # Near the capacity, the p99 of 20,000 requests can be half as long again as the true one.
            return rate, self.p99_at(settings_of(result), rate, 200_000)
        return self.truth(settings_of(result), result.concurrency or 1)

    def p99_at(self, settings: Settings, rate: float, requests: int = 20_000) -> float:
        sent = np.cumsum(np.random.default_rng(self.seed).exponential(1 / rate, requests)).tolist()
        batches = Loaded(replace(self.model, first_time_ms=0), settings, Machine(self.seed)).serve(sent, 1)
        return float(np.percentile([1000 * (b.ended + ROUND_TRIP - moment) for b in batches for moment in b.sent], 99))

    def sustained(self, settings: Settings) -> float:
        """The highest rate that keeps the limit, to 3 %. A lighter one counts as the lightest."""
        rate = self._lightest_rate
        for step in (1.6, 1.15, 1.03):
            while self.p99_at(settings, rate * step, 5000) <= (self.limit_ms or 0):
                rate *= step
        return rate

    def worth(self, result: ModelResult) -> float:
        """Its true throughput. At a rate, what its config truly sustains."""
        return self.sustained(settings_of(result)) if self.at_a_rate else self.truth_of(result)[0]

    @property
    def _lightest_rate(self) -> float:
        return 0.1 * 1000 / (self.model.call_ms + self.model.item_ms)

    def is_safe(self, settings: Settings) -> bool:
        is_large = settings.dynamic_batching and settings.batch_limit > LARGEST_SAFE_BATCH
        return not (is_large and self.trouble in ("large batches fail", "leak"))

    def reaches(self, candidates: list[Settings], rate: float) -> bool:
        """Whether one of them truly serves more than this rate, with the tolerance to spare under the limit."""
        limit, steady = (
            (self.limit_ms or math.inf) / TOLERANCE,
            replace(self.model, first_time_ms=0, pause=(math.inf, 0)),
        )
        if self.at_a_rate:
            rate = rate or self._lightest_rate
            return any(self.p99_at(c, rate, 2000) < 1.3 * limit and self.p99_at(c, rate) <= limit for c in candidates)
        for each in reversed(candidates):
            for load in (c for c in (1, 2, 4, 8, 16, 32, 64) if c <= 2 * each.batch_limit * each.instance_count):
                # A few seconds without pauses rule out most points.
                served, p99 = _serve(steady, each, load, 4, self.seed)
                if served * 1.05 + load / 4 > rate and p99 < 1.15 * limit:
                    served, p99 = self.truth(each, load, 40)
                    if served > rate and p99 <= limit:
                        return True
        return False

    @property
    def own(self) -> Settings:
        return configs.settings_of(configs.parse(self.model.config))

    @property
    def safe(self) -> list[Settings]:
        grid = (
            {"max_batch_size": b, "instance_count": n, "dynamic_batching": True} for b in BATCHES for n in INSTANCES
        )
        own = self.own
        return [each for change in grid if self.is_safe(each := own.model_copy(update=change))]


class Machine:
    """The factor by which a batch that begins at a moment is stretched.

    Every batch is off by 3 %, and every two seconds by 2 %. Other work adds one of NOISES.
    """

    def __init__(self, seed: int, noise: str = "none") -> None:
        self._rng = rng = random.Random(-seed)
        self._noise, self._held, self._edges, self._factors = noise, 1.0, list[float](), list[float]()
        if noise == "long bursts":
            spans = (rng.uniform(*span) for _ in range(400) for span in ((20, 80), (10, 40)))
            self._edges = list(accumulate(spans, initial=-rng.uniform(0, 200)))
            self._factors = [rng.uniform(2, 3) for _ in range(900)]
        elif noise == "short bursts":
            spans = (span for _ in range(2000) for span in (rng.expovariate(1 / 3), rng.uniform(0.1, 1)))
            self._edges = list(accumulate(spans, initial=0))
            self._factors = [rng.uniform(1.5, 2.5) for _ in range(4002)]
        self._drift, self._jitter = _quiet_noise(seed)
        self._batches = 0

    def hear_of(self, call: str) -> None:
        if self._noise == "each measurement" and call == "generate":
            self._held = self._rng.uniform(1, 2)

    def __call__(self, moment: float) -> float:
        span, self._batches = bisect(self._edges, moment), self._batches + 1
        burst = self._factors[span] if span and span % 2 == 0 else self._held
        return burst * self._drift[int(moment / 2) % 997] * self._jitter[self._batches % 50_021]


@lru_cache(maxsize=1)
def _quiet_noise(seed: int) -> tuple[list[float], list[float]]:
    rng = np.random.default_rng(seed)
    return rng.lognormal(0, 0.02, 997).tolist(), rng.lognormal(0, 0.03, 50_021).tolist()


@lru_cache(maxsize=256)
def _serve(model: Model, settings: Settings, concurrency: int, seconds: float, seed: int) -> tuple[float, float]:
    sent, start = [place * SENDING for place in range(concurrency)], min(3, seconds / 4)
    batches = Loaded(model, settings, Machine(seed)).serve(sent, 1, again_until=start + seconds)
    within = (batch for batch in batches if start <= batch.ended < start + seconds)
    latencies = [1000 * (batch.ended + ROUND_TRIP - moment) for batch in within for moment in batch.sent]
    return len(latencies) / seconds, float(np.percentile(latencies or [math.inf], 99, method="nearest"))


def settings_of(result: ModelResult) -> Settings:
    return configs.settings_of(configs.parse(str(result.config)))


def mistake(scenario: Scenario, status: Status) -> str | None:
    own, safe = scenario.own, scenario.safe
    if status.reason == "Inconclusive":
        return None
    if status.reason == "ConstraintsNotMet":
        return "a config keeps the limit" if scenario.reaches([own, *safe], 0) else None
    if status.best is None or status.reason not in ("Improved", "KeptBaseline"):
        return f"it failed: {status.reason}"
    (best,) = status.best.models
    _, p99 = scenario.truth_of(best)
    if not scenario.is_safe(settings_of(best)):
        return "it is not safe"
    if p99 > TOLERANCE * (scenario.limit_ms or math.inf):
        return "it breaks the limit"
    rate = scenario.worth(best)
    if status.reason == "Improved" and scenario.at_a_rate:
        return "it is no better" if scenario.reaches([own], 0) and rate < 1.02 * scenario.sustained(own) else None
    if status.reason == "Improved":
        return "it is no better" if scenario.reaches([own], rate * (1 - 1e-9)) else None
    return "it missed a gain" if scenario.reaches(safe, WORTH_HAVING * rate) else None


def intervals(scenario: Scenario, status: Status) -> Iterator[tuple[str, bool]]:
    """Whether each interval of a published result holds the truth."""
    if not (status.phase == "Succeeded" and status.best and (given := (best := status.best.models[0]).intervals)):
        return
    rate, p99 = scenario.truth_of(best)
    truths: list[tuple[str, Interval | None, float]] = [("throughput", given.throughput, rate)]
    truths.append(("p99", given.latency_p99_ms, p99))
    if status.baseline:
        (own,) = status.baseline.models
        truths.append(("gain", given.gain, scenario.worth(best) / scenario.worth(own)))
    yield from ((name, interval.low <= truth <= interval.high) for name, interval, truth in truths if interval)


def play(seed: int, *, at_a_rate: bool = False) -> Counter[str]:
    scenario = Scenario.of(seed, at_a_rate=at_a_rate)
    status = scenario.run()
    wrong = mistake(scenario, status)
    own = scenario.sustained(scenario.own) if at_a_rate else scenario.truth(scenario.own, 2, 40)[0]
    has_large_gain = scenario.reaches(scenario.safe, LARGE_GAIN * own)
    is_inconclusive = status.reason == "Inconclusive"
    if wrong or (is_inconclusive and has_large_gain):
        print(f"seed {seed} ({scenario.trouble}; noise: {scenario.noise}): {status.reason}. {wrong or ''}", flush=True)
    counts = Counter({"runs": 1, "wrong": int(bool(wrong)), "inconclusive": int(is_inconclusive)})
    counts.update({"large gains": int(has_large_gain), "large gains lost": int(has_large_gain and is_inconclusive)})
    if status.spent:
        counts.update(seconds=round(status.spent.seconds), measurements=status.spent.measurements)
    for name, holds in intervals(scenario, status):
        counts.update({f"{name} intervals": 1, f"{name} held": int(holds)})
    return counts


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=1000)
    parser.add_argument("--first-seed", type=int, default=30_000, help="the search was tuned on seeds under 30,000")
    parser.add_argument("--rates", action="store_true", help="give each job a p99 limit, and no concurrency")
    parser.add_argument("--processes", type=int, default=None)
    arguments = parser.parse_args()
    seeds = range(arguments.first_seed, arguments.first_seed + arguments.runs)
    with ProcessPoolExecutor(arguments.processes) as pool:
        played = dict(zip(seeds, pool.map(partial(play, at_a_rate=arguments.rates), seeds), strict=True))
    for title in (*NOISES, "all"):
        own = (counts for seed, counts in played.items() if title in ("all", Scenario.of(seed).noise))
        if not (runs := (total := sum(own, Counter[str]()))["runs"]):
            continue
        shares = (f"{key} {total[key] / runs:.1%}" for key in ("wrong", "inconclusive"))
        held = (
            f"{n} {total[f'{n} held'] / max(total[f'{n} intervals'], 1):.1%}" for n in ("gain", "throughput", "p99")
        )
        cost = f"{total['measurements'] / runs:.1f} measurements and {total['seconds'] / runs:.0f} s"
        print(f"{title}: {runs} runs of {cost};", ", ".join(shares), end="; ")
        print(f"inconclusive in {total['large gains lost']} of {total['large gains']} with a large gain", end="; ")
        print("intervals that hold the truth:", ", ".join(held))


if __name__ == "__main__":
    main()
