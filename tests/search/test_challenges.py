"""Servers on which the serving model expects no gain where there is one."""

from dataclasses import replace

from benchmarks.family import config, doubling, target
from benchmarks.simulation import run
from tritune.api.metrics import Metric
from tritune.search.problem import Axis, Problem
from tritune.search.steps import Observation

ONE = Axis((1,))


def tuned(axes, throughput):
    def measure(point, confirming):
        rate = throughput(point.candidate[0], concurrency := point.load[0].concurrency)
        latency = 1000 * concurrency / rate
        readings = {Metric.THROUGHPUT: rate, Metric.LATENCY_MEAN: latency, Metric.LATENCY_P99: latency}
        readings |= {Metric.COMPUTE_TIME: 10, Metric.QUEUE_TIME: latency - 10}
        return Observation(point, (readings,), confirming=confirming)

    return run(Problem((axes,), (target(),)), measure)[0]


def sequences(**axes):
    return replace(config(baseline=(1, 1, False), dynamic_batching=Axis((False,)), **axes), sequence_batching=True)


def test_a_baseline_that_gains_only_under_much_more_load_is_measured_there():
    axes = sequences(max_batch_size=ONE, instance_count=ONE)
    verdict = tuned(axes, lambda _, concurrency: 80 if concurrency < 4 else 160)
    assert verdict.baseline.readings[0][Metric.THROUGHPUT] == 160


def test_every_knob_is_moved_before_the_search_stops():
    axes = sequences(max_batch_size=doubling(8), instance_count=Axis((1, 2, 3)))
    assert tuned(axes, lambda settings, _: 50 if settings.max_batch_size < 4 else 90).gain > 1.7
    assert tuned(axes, lambda settings, _: 50 if settings.instance_count < 3 else 90).gain > 1.7
