import json
import math
import random
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from statistics import mean

import pytest

from benchmarks import replay
from benchmarks.family import KINDS, best_score, config, doubling, member, p99_limit, quality, score, target
from benchmarks.simulation import Model, Server, run, tune
from benchmarks.surface import Config, Surface
from tritune.api.goals import Constraint, Objective
from tritune.api.metrics import Metric
from tritune.api.status import Outcome
from tritune.search.driver import next_step
from tritune.search.problem import Axis, Problem
from tritune.search.steps import Confirm

X, P99, MEMORY = Metric.THROUGHPUT, Metric.LATENCY_P99, Metric.GPU_MEMORY
ONE = Axis((1,), listed=True)
GPU = Server({"model": Model(10, 0.5, device_share=0.8)})
SMALL = {"max_batch_size": doubling(64, 4), "instance_count": Axis((1, 2, 3))}


def objectives(*metrics):
    return tuple(Objective(metric=metric) for metric in metrics)


def true_throughput(problem, server, point):
    return server.truth(problem, point).readings[0][X]


def test_the_simulated_family_is_tuned_well_and_cheaply():
    scores = [score(*member(kind, seed)) for kind in KINDS for seed in (1000, 1001)]
    assert mean(each["quality"] for each in scores) >= 0.95
    assert min(each["quality"] for each in scores) >= 0.75
    assert mean(each["measurements"] for each in scores) <= 18


def test_the_recorded_surfaces_are_tuned_well_and_cheaply():
    cases = json.loads((replay.SURFACES / "cases.json").read_text())
    scores = [replay.score_case(Surface(replay.SURFACES / name), limit, 2) for name in cases for limit in cases[name]]
    total = replay.averaged(scores)
    assert total["quality"] >= 0.95 and total["confirmed"] == 1
    assert total["measurements"] <= 22 and total["loads"] <= 11


def test_a_full_gpu_is_not_searched_config_by_config():
    """Two instances or more, with a batch of 32 or more, all serve about 20,000 a second."""
    server = Server({"model": Model(1.8, 0.05, device_share=1)}, overhead_ms=0.6, waiting=0.3)
    problems = [Problem((config(),), (target(constraints=p99_limit(25)),), seed=seed) for seed in range(5)]
    runs = [tune(problem, server) for problem in problems]
    assert all(true_throughput(problems[0], server, verdict.best.point) > 19_400 for verdict, _ in runs)
    assert mean(len({seen.point.candidate for seen in history}) for _, history in runs) <= 7.5


def test_the_benchmark_speaks_json_lines():
    surface = Surface(replay.SURFACES / "dinov2-vitl14-h200.csv")
    message = {"seed": 0, "budget_ms": None, "baseline": surface.baseline, "batch_sizes": [4], "instance_counts": [3]}
    command, pipe = [sys.executable, "-m", "benchmarks.search"], subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True, cwd=Path(__file__).parents[2]) as tuner:
        while True:
            print(json.dumps(message), file=tuner.stdin, flush=True)
            if "chosen" in (reply := json.loads(tuner.stdout.readline())):
                break
            message = surface.truth(Config(*reply["measure"][:3]), reply["measure"][3])
    assert (reply["chosen"][:3], tuner.returncode) == ([4, 3, True], 0)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(
    ("axes", "limit", "model", "expected"),
    [
        ({"baseline": (2, 1, True), "instance_count": ONE}, (), Model(40, 1, engine_limit=8), (8, 1)),
        ({"baseline": (0, 1, False), "instance_count": Axis((1, 2, 3))}, (), Model(0, 30), (0, 3)),
        ({"max_batch_size": Axis((1, 8), listed=True), "instance_count": ONE}, p99_limit(150), Model(30, 2), (8, 1)),
    ],
)
def test_a_clear_best_config_is_found_exactly(axes, limit, model, expected, seed):
    problem = Problem((config(**axes),), (target(constraints=limit),), seed=seed)
    verdict, history = tune(problem, Server({"model": model}))
    (settings,) = verdict.best.point.candidate
    assert (settings.max_batch_size, settings.instance_count) == expected
    assert len(history) <= 13


@pytest.mark.parametrize("strategy", ["Auto", "Brute"])
def test_a_slow_saturated_server_is_never_buried_in_requests(strategy):
    problem = Problem((config(baseline=(4, 2, False)),), (target(),), strategy)
    verdict, history = tune(problem, Server({"model": Model(0, 25, cores=1)}))
    assert verdict.outcome == Outcome.KEPT_BASELINE
    assert max(each.point.load[0].concurrency for each in history) <= 32


@pytest.mark.parametrize(
    ("axes", "traffic"),
    [
        (SMALL, {"objectives": objectives(P99), "constraints": (Constraint(metric=X, min=1000),)}),
        (SMALL, {"objectives": objectives(MEMORY), "constraints": (Constraint(metric=X, min=1500),)}),
        (SMALL, {"objectives": objectives(X, P99)}),
        (SMALL, {"objectives": objectives(X, MEMORY)}),
        (SMALL, {"constraints": (Constraint(metric=MEMORY, max="2500Mi"),)}),
        (SMALL, {"concurrency": Axis((1, 16, 200), listed=True)}),
        (SMALL | {"dynamic_batching": Axis((False,))}, {"client_batch_size": doubling(64)}),
        (SMALL | {"max_queue_delay_microseconds": Axis((0, 1000, 100_000))}, {"concurrency": Axis((16,))}),
    ],
)
def test_any_goal_and_any_knob_is_served(axes, traffic):
    problem = Problem((config(**axes),), (target(**traffic),))
    assert quality(problem, GPU, tune(problem, GPU)[0].best.point, best_score(problem, GPU)) >= 0.9


def test_batch_sizes_are_not_searched_when_no_batches_form():
    problem, server = Problem((config(),), (target(),)), Server({"model": Model(10, 0.5, cores=3)})

    def measure(point, confirming):
        unbatched = (point.candidate[0].model_copy(update={"dynamic_batching": False}),)
        return replace(server.truth(problem, replace(point, candidate=unbatched)), point=point, confirming=confirming)

    verdict, history = run(problem, measure)
    assert verdict.best.point.candidate[0].instance_count >= 3
    assert len({each.point.candidate for each in history if each.point.candidate[0].max_batch_size > 1}) <= 3


def test_instances_are_for_each_gpu():
    problem = Problem((config(**SMALL),), (target(),), gpus=4)
    assert true_throughput(problem, GPU, tune(problem, GPU)[0].best.point) >= 0.95 * 4 * 2500


def test_the_baseline_is_compared_at_its_own_best_load():
    problem = Problem((config(baseline=(64, 2, True)),), (target(),))
    assert true_throughput(problem, GPU, tune(problem, GPU)[0].baseline.point) >= 0.95 * 2500


@pytest.mark.parametrize("kind", ["MODEL", "GPU"])
def test_an_engine_that_batches_by_itself_gets_enough_load(kind):
    problem = Problem((config(baseline=(0, 1, False), instance_count=ONE, instance_kind=Axis((kind,))),), (target(),))
    server = Server({"model": Model(0, 30, lanes=48)})
    assert true_throughput(problem, server, tune(problem, server)[0].best.point) >= 0.95 * 1600


def test_opaque_knobs_are_searched_in_a_hundredth_of_their_space():
    rng, values = random.Random(0), ("a", "b", "c", "d")
    effects = {(path, value): rng.uniform(0.75, 1.3) for path in "pqrs" for value in values}
    fields = dict.fromkeys("pqrstu", Axis(values, listed=True))
    problem = Problem((config(max_batch_size=Axis((8,)), instance_count=ONE, fields=fields),), (target(),))
    server = Server({"model": Model(10, 0.5, effects=effects)})
    verdict, history = tune(problem, server)
    best = 8000 / 14 / math.prod(min(effects[path, value] for value in values) for path in "pqrs")
    assert true_throughput(problem, server, verdict.best.point) >= 0.93 * best
    assert len(history) <= 4**6 / 100


@pytest.mark.parametrize("reports_members", [True, False])
def test_an_ensemble_of_four_reaches_nine_tenths_of_its_best_in_forty_measurements(reports_members):
    models = {"a": Model(0, 4), "b": Model(2, 0.1, cores=1), "c": Model(25, 0.8, cores=2), "d": Model(0, 1, cores=2)}
    problem = Problem(tuple(map(config, models)), (target("pipeline", list(models)),))
    server = Server(models, reports_members=reports_members)
    verdict, history = tune(problem, server, budget=36)
    assert true_throughput(problem, server, verdict.best.point) >= 0.9 * 5 / 0.004
    assert len(history) <= 40


@pytest.mark.parametrize("slow", "ab")
def test_the_slowest_member_is_changed_first(slow):
    members = [config(name, (0, 1, False)) for name in "ab"]
    server = Server({name: Model(0, 40 if name == slow else 1) for name in "ab"})
    problem = Problem(tuple(members), (target("pipeline", "ab"),))
    first = next(e.point.candidate for e in tune(problem, server, 4)[1] if e.point.candidate != problem.baseline)
    assert {settings.name for settings in first if settings.instance_count > 1} == {slow}


@pytest.mark.parametrize("strategy", ["Auto", "Brute"])
def test_colocated_targets_each_keep_their_own_limit(strategy):
    configs = tuple(config(name, max_batch_size=Axis((4, 16)), instance_count=Axis((2,))) for name in "ab")
    targets = target("a", constraints=p99_limit(40)), target("b", constraints=p99_limit(200))
    server = Server({"a": Model(10, 0.5), "b": Model(30, 4)})
    best = mean(best_score(Problem((c,), (t,)), server) for c, t in zip(configs, targets, strict=True))
    problem = Problem(configs, targets, strategy)
    assert quality(problem, server, tune(problem, server)[0].best.point, best) >= 0.9


def test_a_finished_search_costs_only_confirming_when_it_is_run_again():
    problem = Problem((config(**SMALL),), (target(),))
    history = [each for each in tune(problem, GPU)[1] if not each.confirming]
    assert isinstance(next_step(problem, history, remaining=100), Confirm)


def test_a_point_outside_a_narrower_space_never_wins():
    history = [replace(each, confirming=False) for each in tune(Problem((config(),), (target(),)), GPU)[1]]
    narrow, rng = Problem((config(max_batch_size=doubling(2), instance_count=ONE),), (target(),)), random.Random(0)
    while not isinstance(step := next_step(narrow, history, remaining=100), Confirm):
        history.append(GPU.measure(narrow, step.point, rng))
    assert step.point.candidate[0].max_batch_size == 2
