"""The product's search with its default settings, for a scorer that keeps the surface to itself.

It talks in JSON lines on standard input and output, one search after another. A step is max batch size, instances,
dynamic batching and concurrency; `budget_ms` limits p99 latency, and may be null.

    > {"seed": 0, "budget_ms": 40, "baseline": [8, 1, false], "batch_sizes": [1, 2, 4], "instance_counts": [1, 2]}
    < {"measure": [4, 2, true, 16]}
    > {"throughput": 2210.4, "p99_ms": 9.1, ...}
    < {"chosen": [4, 2, true, 16]}
"""

import json
import sys
from collections.abc import Callable, Mapping
from typing import Any

from tritune.api.goals import Constraint, Objective
from tritune.api.metrics import Metric, Readings
from tritune.api.results import Settings
from tritune.search.driver import next_step
from tritune.search.problem import Axis, ConfigAxes, Point, Problem, Target
from tritune.search.steps import Confirm, Observation, Verdict

MODEL = "model"
MAX_MEASUREMENTS = 100
COLUMNS = {
    "throughput": Metric.THROUGHPUT,
    "avg_ms": Metric.LATENCY_MEAN,
    "p50_ms": Metric.LATENCY_P50,
    "p90_ms": Metric.LATENCY_P90,
    "p95_ms": Metric.LATENCY_P95,
    "p99_ms": Metric.LATENCY_P99,
    "queue_ms": Metric.QUEUE_TIME,
    "compute_input_ms": Metric.COMPUTE_INPUT_TIME,
    "compute_infer_ms": Metric.COMPUTE_INFER_TIME,
    "compute_output_ms": Metric.COMPUTE_OUTPUT_TIME,
    "avg_batch_size": Metric.MEAN_BATCH_SIZE,
    "gpu_memory_mib": Metric.GPU_MEMORY,
    "gpu_utilization": Metric.GPU_UTILIZATION,
    "gpu_power_w": Metric.GPU_POWER,
}
COMPUTE_PARTS = (Metric.COMPUTE_INPUT_TIME, Metric.COMPUTE_INFER_TIME, Metric.COMPUTE_OUTPUT_TIME)


def problem_of(task: Mapping[str, Any]) -> Problem:
    batch, instances, dynamic = task["baseline"]
    config = ConfigAxes(
        baseline=Settings(
            name=MODEL, max_batch_size=batch, instance_count=instances, instance_kind="GPU", dynamic_batching=dynamic
        ),
        max_batch_size=Axis(tuple(task["batch_sizes"])),
        instance_count=Axis(tuple(task["instance_counts"])),
        instance_kind=Axis(("GPU",)),
        dynamic_batching=Axis((True,)),
        max_queue_delay_microseconds=Axis((0,)),
        preferred_batch_sizes=Axis(((),)),
    )
    limit = task["budget_ms"]
    target = Target(
        name=MODEL,
        path=(MODEL,),
        concurrency=Axis(tuple(2**power for power in range(11))),
        client_batch_size=Axis((1,)),
        objectives=(Objective(metric=Metric.THROUGHPUT),),
        constraints=(Constraint(metric=Metric.LATENCY_P99, max=f"{limit}ms"),) if limit else (),
    )
    return Problem((config,), (target,), seed=task["seed"])


def readings_of(row: Mapping[str, float]) -> Readings:
    readings = {metric: row[column] for column, metric in COLUMNS.items() if column in row}
    if all(part in readings for part in COMPUTE_PARTS):
        readings[Metric.COMPUTE_TIME] = sum(readings[part] for part in COMPUTE_PARTS)
    return readings


def step_of(point: Point) -> list[int]:
    (settings,), (traffic,) = point.candidate, point.load
    return [settings.max_batch_size, settings.instance_count, settings.dynamic_batching, traffic.concurrency]


def search(task: Mapping[str, Any], measure: Callable[[list[int]], Mapping[str, float]]) -> list[int]:
    problem, history = problem_of(task), list[Observation]()
    while not isinstance(step := next_step(problem, history, remaining=MAX_MEASUREMENTS - len(history)), Verdict):
        readings = readings_of(measure(step_of(step.point)))
        history.append(Observation(step.point, (readings,), confirming=isinstance(step, Confirm)))
    assert step.best, "no measurement of a replay fails"
    return step_of(step.best.point)


def main() -> None:
    def measure(step: list[int]) -> Any:
        print(json.dumps({"measure": step}), flush=True)
        return json.loads(sys.stdin.readline())

    while line := sys.stdin.readline():
        print(json.dumps({"chosen": search(json.loads(line), measure)}), flush=True)


if __name__ == "__main__":
    main()
