"""Whether the MiniLM example's published figure holds on a new Triton that is started from the published text.

Run `make cluster-up`, then `python -m benchmarks.live.reproduce`. It exits 1 if a target is missed.
"""

import asyncio
import sys

from benchmarks.live.case import ROOT, Case
from benchmarks.live.triton import measure_again
from benchmarks.live.tuners import tritune_on_the_cluster
from tritune.api.metrics import Metric

LEAST_GAIN = 1.3
MOST_DIFFERENCE = 0.15

if __name__ == "__main__":
    case = Case.read(ROOT / "examples/minilm")
    answer = tritune_on_the_cluster(case)
    (again,) = asyncio.run(measure_again(case, [answer]))
    difference = again[Metric.THROUGHPUT] / answer.throughput - 1
    print(f"{answer}; gain {answer.gain}x; took {answer.seconds:.0f} s")
    print(f"a new Triton gives {again[Metric.THROUGHPUT]:.0f}/s ({difference:+.1%})")
    met = (answer.gain or 0) >= LEAST_GAIN and abs(difference) <= MOST_DIFFERENCE
    print(f"targets (gain {LEAST_GAIN}x, within {MOST_DIFFERENCE:.0%}): {'met' if met else 'MISSED'}")
    sys.exit(0 if met else 1)
