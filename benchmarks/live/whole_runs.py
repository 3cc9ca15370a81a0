"""Jobs that are hard to bring to an end, each through `tritune run` on real Triton.

Run `python -m benchmarks.live.whole_runs [NAME...]`, with names from `cases/`. It exits 1 if a target is missed.
"""

import json
import re
import shutil
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path
from tempfile import TemporaryDirectory

import psutil

from tritune.api.metrics import MEBIBYTE
from tritune.api.reasons import Reason
from tritune.api.status import Phase, Status

CASES = Path(__file__).with_name("cases")
TRITUNE = Path(sys.executable).with_name("tritune")
LONGEST_SILENCE = 30
MOST_MEBIBYTES = 2048
_LOOK_SECONDS = 0.2


@dataclass
class Seen:
    """One run, from outside."""

    status: Status = field(default_factory=Status)
    moments: list[float] = field(default_factory=lambda: [time.monotonic()])
    """Of its start, of each line on stderr, and of its end."""
    servers: set[int] = field(default_factory=set)
    """`tritune run` starts one for each load."""
    mebibytes: float = 0
    """The most that one perf_analyzer held."""

    @property
    def seconds(self) -> float:
        return self.moments[-1] - self.moments[0]

    @property
    def silence(self) -> float:
        return max(later - earlier for earlier, later in pairwise(self.moments))

    @property
    def gain(self) -> float:
        return (self.status.best.models[0].gain or 1) if self.status.best else 0

    def look_at(self, run: psutil.Process) -> None:
        for process in run.children(recursive=True):
            with suppress(psutil.Error, OSError):
                if (name := process.name()) == "tritonserver":
                    self.servers.add(process.pid)
                elif name == "perf_analyzer":
                    peak = re.search(r"VmHWM:\s*(\d+) kB", Path(f"/proc/{process.pid}/status").read_text())
                    self.mebibytes = max(self.mebibytes, 1024 * int(peak[1]) / MEBIBYTE if peak else 0)


def _gives_up_the_hung_config(seen: Seen) -> bool:
    rejected = (each for search in seen.status.searches or () for each in search.rejected or ())
    return seen.status.reason == "KeptBaseline" and any(each.reason == Reason.TIMED_OUT for each in rejected)


def _credits_no_gain_to_the_cache_unsaid(seen: Seen) -> bool:
    return seen.gain < 1.3 or any(note.reason == Reason.CACHE_HITS for note in seen.status.warnings or ())


TARGETS: dict[str, tuple[float, Callable[[Seen], bool]]] = {
    "like-bert": (240, lambda seen: seen.gain >= 2),
    "like-resnet": (240, lambda seen: seen.gain >= 1.5),
    "like-dinov2": (240, lambda seen: seen.gain >= 0.97),
    "bls-deadlock": (280, _gives_up_the_hung_config),
    "response-cache": (900, _credits_no_gain_to_the_cache_unsaid),
}
"""The seconds after which a run is stopped, and whether its result is right."""


def run(case: Path, seconds: float) -> Seen:
    with TemporaryDirectory() as scratch:
        folder, printed = shutil.copytree(case, Path(scratch) / case.name), Path(scratch) / "stdout"
        command, seen = [str(TRITUNE), "run", "job.yaml", "-o", "json"], Seen()
        with (
            printed.open("w") as stdout,
            subprocess.Popen(command, cwd=folder, stdout=stdout, stderr=subprocess.PIPE, text=True) as process,
        ):

            def read() -> None:
                for line in process.stderr or ():
                    seen.moments.append(time.monotonic())
                    print(f"{seen.seconds:4.0f} {line}", end="", file=sys.stderr)

            (reader := threading.Thread(target=read)).start()
            try:
                while process.poll() is None and time.monotonic() < seen.moments[0] + seconds:
                    seen.look_at(psutil.Process(process.pid))
                    time.sleep(_LOOK_SECONDS)
            finally:
                process.terminate()
                reader.join()
        seen.moments.append(time.monotonic())
        if text := printed.read_text().strip():
            seen.status = Status.model_validate(json.loads(text)["status"])
    return seen


def misses(seen: Seen, is_right: Callable[[Seen], bool]) -> Iterator[str]:
    if seen.status.phase is not Phase.SUCCEEDED:
        yield seen.status.reason or "did not end"
    elif not is_right(seen):
        yield "wrong result"
    if seen.silence > LONGEST_SILENCE:
        yield "silent"
    if seen.mebibytes > MOST_MEBIBYTES:
        yield "too much memory"


def main(names: list[str]) -> int:
    if unknown := set(names) - set(TARGETS):
        sys.exit(f"There is no case {min(unknown)}. Choose from {', '.join(TARGETS)}.")
    print("| Case | Wall time | Measurements | Loads | Gain | Longest silence | perf_analyzer's peak | Targets |")
    print("|---" * 8 + "|", flush=True)
    has_missed = False
    for name in names or TARGETS:
        seconds, is_right = TARGETS[name]
        seen = run(CASES / name, seconds)
        missed, spent = ", ".join(misses(seen, is_right)), seen.status.spent
        has_missed |= bool(missed)
        print(
            f"| `{name}` | {seen.seconds:.0f} s | {spent.measurements if spent else '-'} | {len(seen.servers)} "
            f"| {seen.gain:.2f} | {seen.silence:.0f} s | {seen.mebibytes:.0f} MiB | {missed or 'met'} |",
            flush=True,
        )
    return int(has_missed)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
