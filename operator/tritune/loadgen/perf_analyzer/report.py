"""Reading what perf_analyzer wrote."""

import csv
import io
import math
import re

from tritune.api.metrics import Metric
from tritune.loadgen.generator import MERGED_WINDOWS, Report, Window

_SEND_AND_RECEIVE = ("Client Send", "Client Recv")
_COMPUTE = ("Server Compute Input", "Server Compute Infer", "Server Compute Output")
_WAIT = ("Network+Server Send/Recv", "Server Queue", *_COMPUTE)
# Each time is the sum of these columns, which are in microseconds.
_TIMES = {
    Metric.LATENCY_MEAN: (*_SEND_AND_RECEIVE, *_WAIT),
    Metric.LATENCY_P50: ("p50 latency",),
    Metric.LATENCY_P90: ("p90 latency",),
    Metric.LATENCY_P95: ("p95 latency",),
    Metric.LATENCY_P99: ("p99 latency",),
    Metric.CLIENT_TIME: _SEND_AND_RECEIVE,
    Metric.NETWORK_TIME: ("Network+Server Send/Recv",),
    Metric.RESPONSE_WAIT: _WAIT,
    Metric.QUEUE_TIME: ("Server Queue",),
    Metric.COMPUTE_TIME: _COMPUTE,
    Metric.COMPUTE_INPUT_TIME: ("Server Compute Input",),
    Metric.COMPUTE_INFER_TIME: ("Server Compute Infer",),
    Metric.COMPUTE_OUTPUT_TIME: ("Server Compute Output",),
}
_NUMBER = r"(\d{1,18}(?:\.\d+)?(?:e[-+]?\d\d?)?)"
_WINDOW = re.compile(rf"Pass \[\d+\] throughput: {_NUMBER} infer/sec\. \w+ latency: {_NUMBER} usec")
_NO_RESULT = ("Failed to obtain stable measurement", "No valid requests recorded")
_GAVE_UP = ("Failed to maintain", "Failed to retrieve results")
# After its last window perf_analyzer ends each open sequence at once, and that request may overtake a step in flight.
_OVERTAKEN = "must specify the START flag"


def read_report(report: str, log: str) -> Report | None:
    """None if there is no result, which the exit code does not tell: it can be 0 without one."""
    cells = _numbers(report)
    if cells.get("Inferences/Second", 0) <= 0 or "p99 latency" not in cells:
        return None
    readings = {Metric.THROUGHPUT: cells["Inferences/Second"]}
    for metric, columns in _TIMES.items():
        if all(column in cells for column in columns):
            readings[metric] = sum(cells[column] for column in columns) / 1000
    # With --percentile this line is not printed, and the sum of the parts stands.
    if mean := _first(rf"(?m)^\s*Avg latency: {_NUMBER}", log):
        readings[Metric.LATENCY_MEAN] = mean / 1000
    return Report(
        readings=readings,
        requests=_first(rf"Request count: {_NUMBER}", log),
        served_requests=_first(rf"Successful request count: {_NUMBER}", log),
        windows=read_windows(log)[-MERGED_WINDOWS:],
    )


def read_windows(log: str) -> tuple[Window, ...]:
    return tuple(Window(float(rate), float(latency) / 1000) for rate, latency in _WINDOW.findall(log))


def members_queue_ms(log: str) -> float:
    """An ensemble's report counts the wait in its members as network time. Only the log gives it."""
    return (_first(rf"Avg request latency: .*? queue {_NUMBER} usec", log) or 0) / 1000


def only_lacked_time(log: str) -> bool:
    """Whether a run without a result had nothing wrong but windows that were empty or differed."""
    return any(words in log for words in _NO_RESULT) and not request_failed(log)


def request_failed(log: str) -> bool:
    errors = (line for line in log.splitlines() if "had error" in line)
    return any(words in log for words in _GAVE_UP) or any(_OVERTAKEN not in line for line in errors)


def _numbers(report: str) -> dict[str, float]:
    try:
        row = next(csv.DictReader(io.StringIO(report.strip())), None) or {}
    except csv.Error:
        return {}
    cells = {name: float(cell) for name, cell in row.items() if name and cell and re.fullmatch(_NUMBER, cell)}
    return {name: value for name, value in cells.items() if math.isfinite(value)}


def _first(pattern: str, log: str) -> int | None:
    match = re.search(pattern, log)
    return round(float(match[1])) if match else None
