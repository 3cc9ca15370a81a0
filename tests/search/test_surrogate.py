from dataclasses import replace

from benchmarks.family import config, target
from benchmarks.simulation import Model, Server, tune
from tritune.api.metrics import Metric
from tritune.search.driver import next_step
from tritune.search.problem import Axis, Problem
from tritune.search.steps import Confirm, Verdict
from tritune.search.surrogate.serving_model import BatchingModel

X = Metric.THROUGHPUT
PROBLEM = Problem((config(max_batch_size=Axis((8, 32)), instance_count=Axis((1, 2, 4))),), (target(),))
SERVER = Server({"model": Model(10, 0.5)})


def search(budget, **options):
    history = []
    while not isinstance(step := next_step(PROBLEM, history, remaining=budget - len(history), **options), Verdict):
        history.append(replace(SERVER.truth(PROBLEM, step.point), confirming=isinstance(step, Confirm)))
    return step, history


def most_instances(history):
    return max(each.point.candidate[0].instance_count for each in history)


def test_priors_steer_the_search():
    _, priors = tune(PROBLEM, Server({"model": Model(10, 0.5, cores=1, switching=1)}))
    assert most_instances(search(4)[1]) > most_instances(search(4, priors=priors)[1])


def test_a_prior_never_wins():
    earlier, priors = tune(PROBLEM, SERVER)
    verdict, history = search(1, priors=priors)
    assert earlier.best.point.candidate != PROBLEM.baseline
    assert {each.point for each in history} == {verdict.best.point}
    assert verdict.best.readings[0][X] == history[-1].readings[0][X]


def test_the_serving_model_can_be_swapped():
    class InstancesHurt(BatchingModel):
        def predict(self, features, samples):
            instances = features.instances[0, ..., None]
            return [p._replace(throughput=p.throughput / instances**3) for p in super().predict(features, samples)]

    assert most_instances(search(4)[1]) > most_instances(search(4, serving_model=InstancesHurt)[1])
