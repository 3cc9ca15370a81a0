import pytest

from tests.local.test_model_kinds import STREAMER
from tests.models import config, ensemble, one_point, sleeper, space

P99 = "latencyP99"


def test_a_rate_that_is_not_achieved_fails_its_point(project):
    project.add(sleeper("m", 40, 0, max_batch_size=8, extra="dynamic_batching {}"))  # serves at most 200 a second
    knobs = space(maxBatchSize=[8], instanceCount=[1], dynamicBatching=[True], maxQueueDelayMicroseconds=[0])
    knobs["requestRate"] = {"values": [50, 260, 5000], "arrivals": "Constant"}
    ended = project.run({"name": "m", "space": knobs}, search={"strategy": "Brute"}).succeeded()
    best = ended.best

    assert (best["requestRate"], best["arrivals"], best.get("concurrency")) == (50, "Constant", None)
    assert best["metrics"]["throughput"] == pytest.approx(50, rel=0.03)
    failures = {entry["models"][0]["requestRate"]: entry.get("failure") for entry in project.measurements()}
    assert (failures[50], failures[260]["reason"]) == (None, "RateNotAchieved")
    assert failures.get(5000, failures[260])["reason"] == "RateNotAchieved"


@pytest.mark.long
def test_configs_are_compared_at_a_fixed_rate_that_the_baseline_cannot_serve(project):
    project.add(sleeper("m", 20, 0))
    knobs = space(maxBatchSize=[1, 8], instanceCount=[1], requestRate=[90])
    limit = [{"metric": P99, "max": "400ms"}]
    spec = {"constraints": limit, "capacity": {"targetRate": 500}, "verify": {"soakSeconds": 3, "outputs": "Off"}}
    ended = project.run({"name": "m", "space": knobs}, **spec).succeeded()

    (baseline,) = ended.status["baseline"]["models"]
    assert (ended.best["outcome"], ended.best["maxBatchSize"], ended.best["requestRate"]) == ("Improved", 8, 90)
    assert "metrics" not in baseline
    assert baseline["capacity"]["replicas"] > 10 > 4 > ended.best["capacity"]["replicas"]


@pytest.mark.long
def test_every_kind_of_model_takes_a_rate(project):
    batcher = "sequence_batching { oldest { max_candidate_sequences: 4 } max_sequence_idle_microseconds: 5000000 }"
    decoupled = config("stream", extra="model_transaction_policy { decoupled: true }")
    project.add(sleeper("step", 2, 0, max_batch_size=4), ensemble("chain", ["step"], max_batch_size=4))
    project.add(sleeper("stateful", 2, 0, extra=batcher), sleeper("slow", 700, 0, instances=4))
    project.add({"stream/config.pbtxt": decoupled, "stream/1/model.py": STREAMER.replace("0.050", "0.005")})
    rates = {"chain": 50, "stateful": 50, "stream": 15, "slow": 1.5}
    models = [{"name": name, "space": space(requestRate=[rate])} for name, rate in rates.items()]
    models[0] |= {"load": {"protocol": "HTTP"}, "space": space(requestRate=[50], clientBatchSize=[4])}
    ended = project.run(*models, checkOnly=True).succeeded()
    served = {model["name"]: model["metrics"]["throughput"] for model in ended.status["best"]["models"]}
    assert served == pytest.approx(rates | {"chain": 200, "slow": served["slow"]}, rel=0.05)
    assert served["slow"] == pytest.approx(1.5, rel=0.15), "up to four of its 45 requests are unanswered at the end"


@pytest.mark.long
def test_colocated_models_are_sized_together(project):
    project.add(sleeper("a", 12, 0), sleeper("b", 6, 0))
    models = one_point("a", capacity={"targetRate": 900}), one_point("b", capacity={"targetRate": 450})
    ended = project.run(*models, colocate=True, constraints=[{"metric": P99, "max": "600ms"}]).succeeded()
    a, b = (model["capacity"] for model in ended.status["best"]["models"])
    assert 35 < a["sustainedRate"] < 1000 / 12
    assert b["sustainedRate"] == pytest.approx(a["sustainedRate"] / 2, rel=0.1)
    assert a["replicas"] == b["replicas"]
