"""A recorded tuning surface: what perf_analyzer reported from Triton for a grid of configs and loads."""

import csv
import math
import random
from bisect import bisect_left
from pathlib import Path
from typing import NamedTuple

Row = dict[str, float]

MAX_CONCURRENCY = 1024
SPEED_NOISE = 0.02
TAIL_NOISE = 0.04
TAILS = ("p90_ms", "p95_ms", "p99_ms")
LATENCIES = ("avg_ms", "p50_ms", *TAILS)


class Config(NamedTuple):
    max_batch_size: int
    instances: int
    dynamic_batching: bool


class Surface:
    def __init__(self, path: Path) -> None:
        self.rows: dict[Config, dict[int, Row]] = {}
        with path.open(newline="") as file:
            for row in csv.DictReader(file):
                dynamic = row.pop("dynamic_batching") == "true"
                config = Config(int(row.pop("max_batch_size")), int(row.pop("instances")), dynamic)
                concurrency = int(row.pop("concurrency"))
                self.rows.setdefault(config, {})[concurrency] = {column: float(text) for column, text in row.items()}
        self.baseline = next(config for config in self.rows if not config.dynamic_batching)
        self.batch_sizes = sorted({config.max_batch_size for config in self.rows if config.dynamic_batching})
        self.instance_counts = sorted({config.instances for config in self.rows})
        for config in self.rows:
            if config.dynamic_batching:
                self._fill_low_loads(config)

    def _fill_low_loads(self, config: Config) -> None:
        """No batch exceeds the requests in flight, so a larger max batch size changes only memory."""
        rows = self.rows[config]
        memory = {"gpu_memory_mib": rows[min(rows)]["gpu_memory_mib"]}
        for size in self.batch_sizes:
            if size < config.max_batch_size and size not in rows:
                rows[size] = self.rows[config._replace(max_batch_size=size)][size] | memory

    def truth(self, config: Config, concurrency: int) -> Row:
        """Interpolated in logs between recorded loads. Past the last, further requests only wait."""
        rows = self.rows[config]
        levels = sorted(rows)
        if concurrency >= levels[-1]:
            last, scale = rows[levels[-1]], concurrency / levels[-1]
            queue = {"queue_ms": last["queue_ms"] + last["avg_ms"] * (scale - 1)}
            return last | {column: last[column] * scale for column in LATENCIES} | queue
        if concurrency in rows:
            return rows[concurrency]
        above = bisect_left(levels, concurrency)
        low, high = levels[above - 1], levels[above]
        share = math.log(concurrency / low) / math.log(high / low)
        return {
            column: max(value, 1e-9) ** (1 - share) * max(rows[high][column], 1e-9) ** share
            for column, value in rows[low].items()
        }

    def measure(self, config: Config, concurrency: int, rng: random.Random) -> Row:
        row = dict(self.truth(config, concurrency))
        speed, tail = rng.lognormvariate(0, SPEED_NOISE), rng.lognormvariate(0, TAIL_NOISE)
        row["throughput"] *= speed
        for column in row:
            if column.endswith("_ms"):
                row[column] *= (tail if column in TAILS else 1) / speed
        return row

    def optimum(self, limit_ms: float | None) -> float:
        """The most throughput that any point gives with its p99 inside the limit."""
        rows = (self.truth(config, c) for config in self.rows for c in range(1, MAX_CONCURRENCY + 1))
        return max(row["throughput"] for row in rows if limit_ms is None or row["p99_ms"] <= limit_ms)
