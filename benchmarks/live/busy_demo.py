"""The demo's job beside a process that takes every core in random bursts. It exits 1 if a target is missed.

Run `make cluster-up` first, or pass `--local`. With `--simulated` it needs neither Triton nor the cores.
"""

import argparse
import multiprocessing
import os
import random
import subprocess
import sys
import time
from bisect import bisect
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import accumulate

from benchmarks.live.case import ROOT, Case
from benchmarks.live.tuners import tritune_locally, tritune_on_the_cluster
from benchmarks.simulated.jobs import config, tune
from benchmarks.simulated.model import Model
from benchmarks.simulated.server import SimulatedRuntime

MOST_MEASUREMENTS = 32
LONGEST_SECONDS = 900
"""The bursts end by then, whatever becomes of this process."""
SPANS = (1, 15)
"""Seconds of a burst, and of a pause."""
MLP = Model(config("mlp"), call_ms=3, item_ms=1.7)
"""With a gain of about 2.5, as the real one has."""


def edges(seed: int) -> list[float]:
    """The seconds at which bursts begin and end, in turn."""
    rng = random.Random(seed)
    moments = accumulate((rng.uniform(*SPANS) for _ in range(LONGEST_SECONDS)), initial=-rng.uniform(0, 60))
    return [moment for moment in moments if moment < LONGEST_SECONDS]


def _spin(seed: int, began: float) -> None:
    moments = [began + each for each in edges(seed)]
    for start, end in zip(moments[::2], moments[1::2], strict=False):
        time.sleep(max(start - time.monotonic(), 0))
        while time.monotonic() < end:
            pass


@contextmanager
def bursts(seed: int) -> Iterator[None]:
    began = time.monotonic()
    spinners = [multiprocessing.Process(target=_spin, args=(seed, began)) for _ in os.sched_getaffinity(0)]
    try:
        for each in spinners:
            each.start()
        yield
    finally:
        for each in filter(multiprocessing.Process.is_alive, spinners):
            each.terminate()
            each.join()


def simulated(case: Case, seed: int) -> tuple[float | None, int]:
    """The gain, and the measurements. Each second of a burst slows the model 1.6 to 2.4 times."""
    rng, moments = random.Random(seed), edges(seed)
    seconds = [(rng.lognormvariate(0, 0.04), rng.uniform(1.6, 2.4)) for _ in range(997)]
    runtime = SimulatedRuntime({"mlp": MLP}, slowdown=lambda now: seconds[int(now) % 997][bisect(moments, now) % 2])
    status = tune(runtime, **case.job.spec.model_dump(mode="json", exclude_unset=True))
    gain = status.best.models[0].gain if status.best and status.reason == "Improved" else None
    return gain, status.spent.measurements if status.spent else 0


def real(case: Case, seed: int, *, locally: bool) -> tuple[float | None, int]:
    with bursts(seed):
        try:
            answer = (tritune_locally if locally else tritune_on_the_cluster)(case)
        except (RuntimeError, subprocess.CalledProcessError) as failure:
            print(failure)
            return None, 0
    return answer.gain, answer.measurements


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=5)
    parser.add_argument("--first-seed", type=int, default=1000)
    where = parser.add_mutually_exclusive_group()
    where.add_argument("--local", action="store_true", help="with `tritune run`")
    where.add_argument("--simulated", action="store_true")
    arguments, case, met = parser.parse_args(), Case.read(ROOT / "examples/demo"), 0
    for seed in range(arguments.first_seed, arguments.first_seed + arguments.runs):
        gain, count = simulated(case, seed) if arguments.simulated else real(case, seed, locally=arguments.local)
        is_improved = gain is not None and gain > 1
        print(
            f"seed {seed}: {f'Improved {gain:.2f}x' if is_improved else 'NOT Improved'}, {count} measurements",
            flush=True,
        )
        met += is_improved and count <= MOST_MEASUREMENTS
    print(f"Improved within {MOST_MEASUREMENTS} measurements: {met} of {arguments.runs}")
    return 0 if met == arguments.runs else 1


if __name__ == "__main__":
    sys.exit(main())
