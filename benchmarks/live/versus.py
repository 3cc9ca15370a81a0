"""tritune against Model Analyzer's quick search, in turn on the same models.

Run `make cluster-up`, then `python -m benchmarks.live.versus [sleeper] [minilm]`. It exits 1 if a target is missed.
"""

import asyncio
import sys
from dataclasses import replace
from pathlib import Path

from benchmarks.live import tuners
from benchmarks.live.case import ROOT, Case
from benchmarks.live.triton import measure_again
from tritune.api.knobs import Space
from tritune.api.metrics import Metric
from tritune.api.spec import Search

NOISE = 0.05
TIME_TARGETS = (0.6, 1.0)
"""For `tritune run` and for the cluster, as a share of the peer's wall time."""


def sleeper() -> Case:
    return Case.read(Path(__file__).with_name("sleeper"))


def minilm() -> Case:
    """The example, with ranges in place of its listed points."""
    case = Case.read(ROOT / "examples/minilm")
    space = Space.model_validate({"maxBatchSize": {"min": 1, "max": 64}, "instanceCount": {"min": 1, "max": 2}})
    models = (case.model.model_copy(update={"space": space}),)
    spec = case.job.spec.model_copy(update={"models": models, "search": Search()})
    return replace(case, job=case.job.model_copy(update={"spec": spec}))


def compare(case: Case) -> bool:
    answers = [
        asyncio.run(tuners.model_analyzer(case)),
        tuners.tritune_locally(case),
        tuners.tritune_on_the_cluster(case),
    ]
    again = asyncio.run(measure_again(case, answers))
    print(f"{case.model.name}, p99 at most {case.p99_limit:.0f} ms")
    met = True
    for answer, readings, target in zip(answers, again, (None, *TIME_TARGETS), strict=True):
        throughput, p99 = readings[Metric.THROUGHPUT], readings[Metric.LATENCY_P99]
        quality, cost = throughput / again[0][Metric.THROUGHPUT], answer.seconds / answers[0].seconds
        print(f"  {answer}\n    again {throughput:.0f}/s ({quality:.2f}x), p99 {p99:.0f} ms;", end="")
        print(f" took {answer.seconds:.0f} s ({cost:.2f}x)", flush=True)
        if target:
            met &= quality >= 1 - NOISE and p99 <= case.p99_limit * (1 + NOISE) and cost <= target
    print(f"  targets: {'met' if met else 'MISSED'}", flush=True)
    return met


if __name__ == "__main__":
    cases = {"sleeper": sleeper, "minilm": minilm}
    results = [compare(cases[name]()) for name in sys.argv[1:] or cases]
    sys.exit(0 if all(results) else 1)
