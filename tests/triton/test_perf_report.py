import math
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tritune.api.metrics import Metric
from tritune.loadgen.perf_analyzer.report import read_report, request_failed

SAMPLES = Path(__file__).with_name("samples")
REPORT = (SAMPLES / "perf_analyzer-2.60.csv").read_text()
LOG = (SAMPLES / "perf_analyzer-2.60.stdout.txt").read_text()


def test_the_whole_result_is_read():
    report = read_report(REPORT, LOG)
    assert (report.requests, report.served_requests) == (169, 169)
    assert report.readings == {
        "throughput": 116.672,
        "latencyMean": 121.854,
        "latencyP50": 117.935,
        "latencyP90": 138.980,
        "latencyP95": 149.185,
        "latencyP99": 161.517,
        "clientTime": 1.179,
        "networkTime": 9.169,
        "responseWait": 120.673,
        "queueTime": 47.834,
        "computeTime": 63.670,
        "computeInputTime": 10.705,
        "computeInferTime": 52.307,
        "computeOutputTime": 0.658,
    }


def test_under_a_percentile_the_mean_is_the_sum_of_its_parts():
    report = read_report((SAMPLES / "perf_analyzer-24.10-percentile.csv").read_text(), "")
    assert report.readings[Metric.LATENCY_MEAN] == pytest.approx(6.913)


def test_only_the_windows_that_were_merged_count():
    log = "".join(f"  Pass [{n}] throughput: {n}0.5 infer/sec. p95 latency: 9000 usec\n" for n in range(1, 6))
    assert [window.throughput for window in read_report(REPORT, log).windows] == [30.5, 40.5, 50.5]


@pytest.mark.parametrize("report", ["", REPORT.splitlines()[0], REPORT.replace("116.672", "nan"), REPORT[:300]])
def test_a_report_without_a_whole_row_is_no_result(report):
    assert read_report(report, LOG) is None


NO_START = (
    "Thread [0] had error: inference request for sequence 41 to model 's' must specify the START flag on the first "
    "request of the sequence\n"
)


@pytest.mark.parametrize(
    ("log", "failed"),
    [
        (LOG, False),
        (LOG + NO_START, False),
        ("Request concurrency: 1\nFailed to retrieve results from inference request.\n" + NO_START, True),
        ("Request concurrency: 1\nFailed to maintain requested inference load.\n" + NO_START, True),
        (LOG + NO_START + "Thread [1] had error: Socket closed\n", True),
    ],
    ids=["clean", "at the end", "in a window", "in a window, with --sync", "beside another error"],
)
def test_a_sequence_that_perf_analyzer_ends_out_of_order_is_no_failed_request(log, failed):
    assert request_failed(log) is failed


@given(st.integers(0, len(REPORT)), st.text(), st.text())
def test_any_damage_gives_finite_figures_or_no_result(place, damage, log):
    report = read_report(REPORT[:place] + damage + REPORT[place:], log)
    assert report is None or all(map(math.isfinite, report.readings.values()))
