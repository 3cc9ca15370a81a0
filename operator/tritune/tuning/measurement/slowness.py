"""Why a measurement takes as long as it does, in words for the job's status."""

from collections.abc import Sequence

from tritune.loadgen.generator import Windows
from tritune.search.problem import Point
from tritune.tuning.measurement.windows import Effort, Timing
from tritune.tuning.workload import Workload

LATE = "it waits for perf_analyzer to start or end, for the answers in flight, or for Triton's metrics"


def what(point: Point) -> str:
    loads = " and ".join(f"{traffic.name!r} at {traffic.in_words}" for traffic in point.load)
    return f"Measuring {loads}"


def why(
    workload: Workload, point: Point, timings: Sequence[Timing], effort: Effort, windows: Windows, soak: float
) -> str:
    """What set the length of the windows."""
    if windows.requests:
        return f"it takes {windows.requests} requests in a steady state, each with all its tokens"
    needed, timing, traffic = max(
        (
            (timing.window(traffic, effort, pattern=workload.clients[traffic.name].pattern), timing, traffic)
            for timing, traffic in zip(timings, point.load, strict=True)
        ),
        key=lambda entry: entry[0],
    )
    if any(client.settings.window_milliseconds == windows.milliseconds for client in workload.clients.values()):
        return "load.windowMilliseconds asks for windows this long"
    if windows.milliseconds > 1000 * needed + 1:
        if soak and windows.seconds < soak + 1:
            return "it must hold up under a long load"
        return "the goal's GPU figures need several samples"
    if not timing.latency:
        return "it is not known yet how long an answer takes"
    pace = f"a batch takes {_duration(timing.burst)} and an answer {_duration(timing.latency)}"
    if traffic.request_rate:
        return f"a tail latency needs hundreds of arrivals and many batches, and {pace}"
    return f"{pace}, and each window needs several" + " for the p99" * (effort is not Effort.SEARCH)


def _duration(seconds: float) -> str:
    return f"{seconds:.1f} s" if seconds >= 1 else f"{1000 * seconds:.3g} ms"
