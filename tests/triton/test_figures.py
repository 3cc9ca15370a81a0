from pathlib import Path

import pytest

from tritune.api.metrics import Metric
from tritune.triton.figures import Activity
from tritune.triton.samples import Sample, parse_samples

RECORDED = (Path(__file__).with_name("samples") / "triton-2.51-h200.metrics.txt").read_text()


def series(name, values, **labels):
    return [Sample(name, labels, time, value) for time, value in enumerate(values)]


def test_gpu_figures_are_read_from_a_real_scrape():
    assert Activity(parse_samples(RECORDED, 0)).of_server() == {
        Metric.GPU_MEMORY: 11939,
        Metric.GPU_FREE_MEMORY: 131832,
        Metric.GPU_UTILIZATION: 22,
        Metric.GPU_POWER: 241.744,
    }


def test_counters_keep_tritons_own_names():
    assert "nv_inference_count" in {sample.name for sample in parse_samples(RECORDED, 0)}


def test_gauges_are_of_the_load_alone_and_cover_every_gpu():
    samples = [
        *series("nv_gpu_utilization", [0, 0.5, 0.7, 0], gpu_uuid="a"),
        *series("nv_gpu_utilization", [0, 0.2, 0.2, 0], gpu_uuid="b"),
        *series("nv_gpu_power_usage", [50, 100, 200, 50], gpu_uuid="a"),
        *series("nv_gpu_power_usage", [50, 100, 100, 50], gpu_uuid="b"),
    ]
    assert Activity(samples, 0.5, 2.5).of_server() == pytest.approx({"gpuUtilization": 40, "gpuPower": 250})


def test_mean_batch_size_is_a_ratio_of_increases():
    samples = [
        *series("nv_inference_count", [100, 180], model="m"),
        *series("nv_inference_exec_count", [100, 110], model="m"),
        *series("nv_inference_request_success", [100, 180], model="m"),
        *series("nv_inference_exec_count", [0, 999], model="other"),
    ]
    assert Activity(samples, 0, 1).of_model("m")[Metric.MEAN_BATCH_SIZE] == 8


def test_what_was_not_sampled_is_absent_and_not_zero():
    activity = Activity(series("nv_gpu_power_usage", [float("nan")]), 0, 1)
    assert (activity.of_server(), activity.of_model("m")) == ({}, {})
