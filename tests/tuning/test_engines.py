"""Whole jobs for an LLM, on a simulated engine."""

import json

import pytest

from benchmarks import engines
from benchmarks.simulated.engine import Engine
from benchmarks.simulated.jobs import tune
from benchmarks.simulated.llm import LlmRuntime
from benchmarks.simulated.store import MemoryStore
from tests.report import views
from tests.tuning.simulated import checks, warnings
from tritune.api.job import ProfileJob
from tritune.report import exports
from tritune.report.record import Record
from tritune.report.sections import diff

OWN = {"model": "org/chat", "max_num_seqs": 4, "max_num_batched_tokens": 2048}
SHORT = {"inputTokens": {"min": 50, "max": 150}, "outputTokens": {"min": 16, "max": 48}}
TOKENS = [{"metric": "tokenThroughput"}]


def job(llm=SHORT, space=(), **keys):
    engine = [{"name": name, "values": values} for name, values in (keys or {"max_num_seqs": [4, 32]}).items()]
    return {"models": [{"name": "chat", "llm": llm, "space": {"engine": engine, **dict(space)}}], "objectives": TOKENS}


def limits(**most):
    return [{"metric": metric, "max": f"{milliseconds}ms"} for metric, milliseconds in most.items()]


def keys_of(status):
    return json.loads(status.best.models[0].files[0].content)


@pytest.fixture(scope="module")
def tuned():
    server, store = LlmRuntime(keys=OWN), MemoryStore()
    spec = job() | {"constraints": limits(firstTokenP99=400), "capacity": {"targetRate": 500, "gpuHourPrice": 2}}
    status = tune(server, store, **spec)
    body = {"metadata": {"name": "job"}, "spec": {"repository": {"path": "models"}, **spec}, "status": status}
    whole = ProfileJob.model_validate({"apiVersion": "tritune.dev/v1alpha1", "kind": "ProfileJob", **body})
    return server, store, Record(whole, tuple(store.saved.values()))


def test_the_winner_is_the_users_file_with_one_key_changed_on_one_server(tuned):
    server, store, record = tuned
    assert store.published["chat/1/model.json"] == json.dumps(OWN | {"max_num_seqs": 32}, indent=2)
    assert (server.started, record.job.status.best.models[0].gain > 3) == (1, True)
    assert '-  "max_num_seqs": 4,\n+  "max_num_seqs": 32,' in diff.patch(record)


def test_a_capacity_gives_the_cost_of_a_million_tokens(tuned):
    capacity = tuned[2].job.status.best.models[0].capacity
    tokens_an_hour = 3600 * 500 * capacity.metrics["outputTokens"]
    assert capacity.cost_per_million_tokens == pytest.approx(2e6 * capacity.replicas / tokens_an_hour, rel=0.01)


def test_the_reports_speak_of_tokens(tuned):
    record = tuned[2]
    assert "the baseline's tokens a second" in views.markdown(record)
    assert all(words in views.page(record) for words in ("First token p99", "Inter-token p99", "max_num_seqs=32"))
    assert "tokenThroughput" in exports.measurements(record).partition("\n")[0]
    assert "max_num_seqs" in views.explanation(record, None)


def test_the_winner_keeps_its_pace_under_overload():
    """256 sequences keep the limit at a modest load, and break it when all of them run."""
    status = tune(LlmRuntime(keys=OWN), **job(max_num_seqs=[4, 32, 256]), constraints=limits(interTokenP99=25))
    assert (keys_of(status)["max_num_seqs"], checks(status)["Overload"].result) == (32, "Passed")


def test_a_cache_that_is_too_small_rules_out_larger_budgets_and_no_others():
    server = LlmRuntime(engine=Engine(memory_tokens=16_000), keys=OWN)
    status = tune(
        server,
        **job(max_num_seqs=[4, 16], max_num_batched_tokens=[2048, 4096, 8192, 16384]),
        search={"strategy": "Brute"},
    )
    assert keys_of(status) == OWN | {"max_num_seqs": 16}
    assert {each.reason for each in status.searches[0].rejected} == {"KvCacheTooSmall"}
    assert max(keys["max_num_batched_tokens"] for keys in server.loads) == 4096


def test_a_key_that_changes_the_answers_cannot_win():
    engine = Engine(effects={("quantization", "fp8"): 0.5})
    server = LlmRuntime(engine=engine, keys=OWN, answer=lambda keys, request: f"{request} {keys.get('quantization')}")
    status = tune(server, **job(quantization=["fp8"]))
    assert (status.reason, keys_of(status)) == ("KeptBaseline", OWN)
    assert "OutputMismatch" in warnings(status)


def test_the_default_space_leaves_answers_and_limits_alone():
    server = LlmRuntime(keys=OWN | {"max_model_len": 4096, "dtype": "bfloat16"})
    status = tune(
        server, models=[{"name": "chat", "llm": SHORT}], objectives=TOKENS, constraints=limits(interTokenP99=20)
    )
    changed = {key for keys in server.loads for key in keys if keys[key] != server.keys.get(key)}
    assert "max_num_seqs" in changed <= {"max_num_seqs", "max_num_batched_tokens", "gpu_memory_utilization"}
    assert (status.reason, status.best.models[0].instance_count) == ("Improved", 1)


def test_a_rate_is_served_within_the_limits():
    status = tune(
        LlmRuntime(keys=OWN), **job(space={"requestRate": {"values": [20]}}), constraints=limits(firstTokenP99=300)
    )
    best = status.best.models[0]
    assert (keys_of(status)["max_num_seqs"], best.request_rate) == (32, 20)
    assert best.metrics["tokenThroughput"] == pytest.approx(20 * 32, rel=0.1)


def test_a_check_of_the_published_winner_loads_its_file():
    server, store = LlmRuntime(keys=OWN), MemoryStore()
    tune(server, store, **job())
    status = tune(server, store, **job(), checkOnly=True, gate={})
    assert (status.phase, status.searches[0].gate.passed) == ("Succeeded", True)
    assert server.loads[-1]["max_num_seqs"] == 32


def test_a_rerun_needs_no_more_reloads():
    server, store = LlmRuntime(keys=OWN), MemoryStore()
    spec = job(max_num_seqs=[4, 16, 32, 64], max_num_batched_tokens=[512, 2048]) | {
        "constraints": limits(interTokenP99=25)
    }
    first, cold = tune(server, store, **spec), len(server.loads)
    second = tune(server, store, **spec, revision="2")
    assert len(server.loads) - cold <= cold
    assert second.spent.measurements < first.spent.measurements
    assert second.best.models[0].change.ratio > 0.93


def test_a_rerun_after_every_other_config_broke_the_pace_keeps_the_baseline():
    server, store = LlmRuntime(keys=OWN), MemoryStore()
    spec = job(max_num_seqs=[4, 256]) | {"constraints": limits(interTokenP99=20)}
    assert [tune(server, store, **spec, revision=week).reason for week in "12"] == ["KeptBaseline"] * 2


def test_long_prompts_get_small_chunks_without_a_tour_of_other_keys():
    answer = engines.with_tritune(engines.member("long prompts", 1002), at_a_rate=True)
    assert answer.keys["max_num_batched_tokens"] == 256
    assert 3.75 < answer.rate <= 5  # the most that any config sustains


def test_a_baseline_that_falls_behind_past_its_saturated_rate_is_not_excused_by_noise():
    of = engines.member("chat", 1003)
    answer = engines.with_tritune(of, at_a_rate=True)
    assert answer.keys["max_num_seqs"] > of.own["max_num_seqs"]
    assert of.keeps(of.read(answer.keys, 0, 2000, rate=answer.rate))
