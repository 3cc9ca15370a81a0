"""perf_analyzer for a simulated model: it takes the real flags, and writes the real log and report."""

import math
from collections.abc import Callable, Sequence
from itertools import accumulate, cycle, islice, takewhile

import numpy as np

from benchmarks.simulated.model import ROUND_TRIP, SENDING, Batch, Loaded
from tritune.loadgen.generator import MERGED_WINDOWS, WINDOW_STRETCH, Answered, LoadCall, LoadOutput

START_SECONDS = 0.15


def run(
    call: LoadCall, model: Loaded, now: float, deadline: float, executed: Callable[[Batch, int], None]
) -> LoadOutput:
    flags = dict(zip(call.args, call.args[1:], strict=False))
    size, seconds, start = int(flags["-b"]), int(flags["-p"]) / 1000 * WINDOW_STRETCH, now + START_SECONDS
    count = int(flags.get("--request-count", 0))
    end = math.inf if count else start + MERGED_WINDOWS * seconds
    if level := flags.get("--concurrency-range"):
        sent = [start + place * SENDING for place in range(int(level.partition(":")[0]))]
    else:
        sent = _arrivals(flags, call.gaps, start, end, count)
    batches, answered = [], 0
    for batch in model.serve(sent, size, again_until=end if level else -math.inf):
        executed(batch, size)
        if batch.error:
            log = f"Failed to maintain requested inference load.\nThread [0] had error: {batch.error}\n"
            return LoadOutput(99, log, "", now, batch.ended)
        batches.append(batch)
        answered += len(batch.sent)
        if 0 < count <= answered:
            break
    if count:
        return _counted(batches, size, flags.get("--percentile"), now, deadline)
    ended = max(end, *(batch.ended for batch in batches), start)
    if ended > now + deadline:
        return LoadOutput(None, "", "", now, now + deadline)
    windows = [
        [batch for batch in batches if 0 <= batch.ended - start - index * seconds < seconds]
        for index in range(MERGED_WINDOWS)
    ]
    log = "".join(_window(index, own, size / seconds, flags.get("--percentile")) for index, own in enumerate(windows))
    if not all(windows):
        return LoadOutput(3, log, "", now, ended)
    report, summary = _report([batch for own in windows for batch in own], size / (end - start))
    return LoadOutput(0, log + summary, report, now, ended)


def _counted(batches: Sequence[Batch], size: int, percentile: str | None, now: float, deadline: float) -> LoadOutput:
    """It looks once a second whether all have been answered, and takes that for their time."""
    seconds = math.ceil(max(batch.ended for batch in batches) - now - START_SECONDS)
    if seconds > deadline:
        return LoadOutput(None, "", "", now, now + deadline)
    answered = [Answered(now, 0, 0)]
    for batch in sorted(batches, key=lambda batch: batch.ended):
        _, requests, spent = answered[-1]
        answered.append(
            Answered(batch.ended, requests + len(batch.sent), spent + sum(batch.ended - sent for sent in batch.sent))
        )
    report, summary = _report(batches, size / seconds)
    log = _window(0, batches, size / seconds, percentile) + summary
    return LoadOutput(0, log, report, now, now + START_SECONDS + seconds, answered=tuple(answered[1:]))


def _arrivals(flags: dict[str, str], schedule: Sequence[int], start: float, end: float, count: int) -> list[float]:
    gaps = [gap / 1e6 for gap in schedule] or [1 / float(flags["--request-rate-range"].partition(":")[0])]
    moments = islice(accumulate(cycle(gaps), initial=start), 1, count + 1 if count else None)
    return list(takewhile(lambda moment: moment < end, moments))


def _microseconds(batches: Sequence[Batch]) -> list[float]:
    return [1e6 * (batch.ended + ROUND_TRIP - sent) for batch in batches for sent in batch.sent]


def _percentile(latencies: list[float], percent: int) -> float:
    return float(np.percentile(latencies, percent, method="nearest"))


def _window(index: int, batches: Sequence[Batch], per_request: float, percentile: str | None) -> str:
    if not (latencies := _microseconds(batches)):
        return f"  Pass [{index + 1}] cb::Error: No valid requests recorded within time interval.\n"
    name = f"p{percentile}" if percentile else "Avg"
    latency = _percentile(latencies, int(percentile)) if percentile else np.mean(latencies)
    throughput = len(latencies) * per_request
    return f"  Pass [{index + 1}] throughput: {throughput:.6g} infer/sec. {name} latency: {latency:.0f} usec\n"


def _report(batches: Sequence[Batch], per_request: float) -> tuple[str, str]:
    latencies = _microseconds(batches)
    compute = 1e6 * sum(len(batch.sent) * (batch.ended - batch.began) for batch in batches) / len(latencies)
    columns = {
        "Inferences/Second": len(latencies) * per_request,
        "Network+Server Send/Recv": 1e6 * ROUND_TRIP,
        "Server Queue": max(float(np.mean(latencies)) - compute - 1e6 * ROUND_TRIP, 0),
        "Server Compute Infer": compute,
        **dict.fromkeys(("Client Send", "Client Recv", "Server Compute Input", "Server Compute Output"), 0),
        **{f"p{percent} latency": _percentile(latencies, percent) for percent in (50, 90, 95, 99)},
    }
    report = ",".join(columns) + "\n" + ",".join(f"{value:.3f}" for value in columns.values()) + "\n"
    return report, f"    Request count: {len(latencies)}\n    Successful request count: {len(latencies)}\n"
