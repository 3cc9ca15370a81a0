"""What speaks against a measurement."""

from collections.abc import Iterator, Mapping, Sequence
from statistics import fmean, stdev

from tritune.api.metrics import Metric, Readings
from tritune.api.reasons import Reason
from tritune.api.results import Note, Traffic
from tritune.loadgen.generator import Report
from tritune.triton.figures import Activity
from tritune.triton.gpu_figures import TOO_FEW
from tritune.tuning.measurement.windows import FEW_REQUESTS, Timing

# These may pass, so a measurement that has one is made again before it is kept.
PASSING = (Reason.COUNT_MISMATCH, Reason.FAILED_REQUESTS)
# A client that keeps fewer of its requests in flight than this spends the rest of the time on itself.
_BUSY_SHARE = 0.7
_IDLE_GPU_PERCENT = 10
_NEARLY = 0.9


def noise(report: Report, timing: Timing, seconds: float) -> float:
    """The standard error of the throughput, as a share of it."""
    rates = [window.throughput for window in report.windows]
    between_windows = stdev(rates) / fmean(rates) / len(rates) ** 0.5 if len(rates) > 1 and any(rates) else 0
    # Each end of the measurement cuts a burst at a random place, even when the windows happen to agree.
    from_the_ends = timing.burst / seconds / 6**0.5
    return round(float(max(between_windows, from_the_ends)), 4)


def of_a_reading(
    report: Report, traffic: Traffic, activity: Activity, members: Sequence[str], *, stability_percent: int
) -> Iterator[Note]:
    def note(reason: Reason, message: str) -> Note:
        return Note(reason=reason, message=f"{traffic.name!r} at {traffic.in_words}: {message}")

    rates = [window.throughput for window in report.windows]
    # Random arrivals differ between windows by design.
    if not traffic.is_random and rates and max(rates) > min(rates) * (1 + stability_percent / 100):
        spread = f"throughput went from {min(rates):.4g} to {max(rates):.4g}/s between windows"
        yield note(Reason.UNSTABLE, f"{spread}. Look for other work on the node, or raise load.windowMilliseconds.")
    sent, served = report.requests, report.served_requests
    if sent is not None and sent < FEW_REQUESTS:
        yield note(Reason.FEW_REQUESTS, f"the p99 rests on {sent} requests. Raise load.windowMilliseconds.")
    timing = Timing.of(report.readings, traffic)
    in_flight = timing.latency / timing.request_gap
    # The two sides count at different moments, so they may differ by what is in flight.
    if sent and served is not None and abs(sent - served) > 0.1 * sent + 2 * (traffic.concurrency or 1 + in_flight):
        counts = f"the client counted {sent} requests and the server {served}"
        yield note(Reason.COUNT_MISMATCH, f"{counts}. Something else may be calling the server.")
    if sent and sent > 10 * traffic.concurrency and in_flight < _BUSY_SHARE * traffic.concurrency:
        busy = f"perf_analyzer kept only {in_flight:.1f} requests in flight, so the server may do more"
        yield note(Reason.CLIENT_LIMITED, f"{busy}. Give it more CPU in spec.load.resources.")
    if failed := activity.failures(traffic.name):
        yield note(Reason.FAILED_REQUESTS, f"the server counted {failed} failed requests. Its log says why.")
    if hits := sum(activity.cache_hits(name) for name in (traffic.name, *members)):
        cached = f"{hits} answers came from the response cache, since the inputs repeat"
        yield note(Reason.CACHE_HITS, f"{cached}. To measure the model, take the cache out of spec.server.args.")


def of_the_highest_load(traffic: Traffic, most_concurrency: int | None) -> Iterator[Note]:
    if most_concurrency and traffic.concurrency >= _NEARLY * most_concurrency:
        held = f"{traffic.name!r} at {traffic.in_words}: perf_analyzer's memory holds no higher load"
        message = f"{held}, so the server may do more. Raise the memory limit in spec.load.resources."
        yield Note(reason=Reason.CLIENT_LIMITED, message=message)


def of_absent_figures(gaps: Mapping[Metric, str]) -> Iterator[Note]:
    """One note for each reason. Too few samples are no fault: a measurement is only as long as the goal needs."""
    notes: dict[Reason, list[str]] = {}
    for why in dict.fromkeys(gaps.values()):
        reason = Reason.FEW_SAMPLES if why == TOO_FEW else Reason.METRIC_UNAVAILABLE
        metrics = ", ".join(metric for metric in gaps if gaps[metric] == why)
        notes.setdefault(reason, []).append(f"There is no {metrics}: {why}.")
    return (Note(reason=reason, message=" ".join(sentences)) for reason, sentences in notes.items())


def of_an_idle_server(idle: Readings) -> Iterator[Note]:
    if (busy := idle.get(Metric.GPU_UTILIZATION, 0)) > _IDLE_GPU_PERCENT:
        message = f"The GPU was {busy:.0f} % busy before a model was loaded, so other work shares it and its figures."
        yield Note(reason=Reason.SHARED_GPU, message=message)
