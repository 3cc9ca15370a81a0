"""Jobs from `kubectl apply` to `kubectl delete`."""

import json

import pytest

from benchmarks.cluster import node
from benchmarks.cluster.access import operator_metric, running_pod
from tests.cluster.cluster import ENDLESS, OPERATOR, RELEASE, SYSTEM, eventually
from tests.models import space

EVERYTHING = "pods,jobs,secrets,configmaps,profiletrials"
BATCHING = {"name": "sleeper", "space": space(maxBatchSize=[8], instanceCount=[1], concurrency=[16])}


def table(text):
    header, *rows = text.splitlines()
    starts = [header.index(f" {name}") + 1 if index else 0 for index, name in enumerate(header.split())]
    spans = list(zip(starts, [*starts[1:], None], strict=True))
    return [{header[a:b].strip(): row[a:b].strip() for a, b in spans} for row in rows]


@pytest.fixture(scope="module")
def tuned(shared_namespace):
    job = shared_namespace.start_sleeper("tuned", models=[BATCHING])
    job.until(phase="Succeeded")
    return job


def test_the_best_config_is_published(tuned):
    status = tuned.status()
    (best,) = status["best"]["models"]
    assert (best["outcome"], best["maxBatchSize"]) == ("Improved", 8)
    assert best["gain"] > 2
    assert tuned.namespace.get(f"configmap/{status['best']['configMap']}")["data"] == {"sleeper.pbtxt": best["config"]}
    assert {"Preflight", "Searching", "Published"} <= {event["reason"] for event in tuned.events()}
    tuned.namespace.kubectl("wait", "--for=condition=Ready", "profilejob/tuned", "--timeout=0")


def test_mean_batch_size_comes_through_prometheus(tuned):
    sizes = {
        trial["spec"]["baseline"]: trial["status"]["best"]["metrics"]["meanBatchSize"]
        for trial in tuned.children("profiletrials")
    }
    assert sizes[True] == 1
    assert 4 < sizes[False] <= 8


def test_kubectl_shows_the_results(tuned):
    (job,) = table(tuned.namespace.kubectl("get", "pj"))
    assert list(job) == ["NAME", "PHASE", "REASON", "PROGRESS", "THROUGHPUT", "P99-MS", "GAIN", "MODELS", "AGE"]
    assert all(job.values())
    trials = table(tuned.namespace.kubectl("get", "pt", "--selector=tritune.dev/job=tuned"))
    assert sorted((trial["MAX-BATCH"], trial["BATCHING"], trial["PHASE"]) for trial in trials) == [
        ("1", "false", "Measured"),
        ("8", "true", "Measured"),
    ]
    assert all(float(trial[name]) > 0 for trial in trials for name in ("THROUGHPUT", "P99-MS", "MEAN-BATCH"))


def test_a_finished_job_leaves_only_its_results(tuned):
    assert tuned.children("pods,jobs") == []
    eventually(lambda: len(tuned.children("secrets,configmaps")) == 1, "the key and the inputs to go")


def test_the_operators_metrics_and_log_tell_of_the_job(tuned):
    assert operator_metric("tritune_measurements_total", namespace=tuned.namespace.name) == len(tuned.measurements())
    assert operator_metric("tritune_jobs", phase="Succeeded") >= 1
    assert operator_metric("tritune_queue_wait_seconds_count") >= 1
    lines = map(json.loads, SYSTEM.kubectl("logs", f"deployment/{RELEASE}").splitlines())
    assert {"Preflight", "Published"} <= {
        line.get("reason") for line in lines if line["job"] == f"{tuned.namespace.name}/tuned"
    }


def test_a_deleted_config_map_is_rebuilt(tuned):
    before = tuned.namespace.get("configmap/tuned-best")
    tuned.namespace.kubectl("delete", "configmap/tuned-best")
    (after,) = eventually(lambda: tuned.children("configmaps", "result"), "the ConfigMap")
    assert after["data"] == before["data"]


def test_suspending_a_finished_job_runs_nothing(tuned):
    before = tuned.status()
    for suspend in (True, False):
        tuned.edit(suspend=suspend)
        status = tuned.until(phase="Succeeded")
        assert (status["run"], status["best"]) == (before["run"], before["best"])


def test_a_job_waits_for_a_gpu_and_runs_once_a_node_has_one(namespace, advertise_gpu):
    job = namespace.start_sleeper(server={})
    assert "Insufficient nvidia.com/gpu" in job.until(phase="Pending", reason="Unschedulable")["message"]
    advertise_gpu("1")
    status = job.until(phase="Succeeded")
    assert {"gpus": 1, "gpuProduct": "Test-SHARED"}.items() <= status["searches"][0]["server"].items()
    assert "SharedGpu" in json.dumps(status["warnings"])
    counted = operator_metric("tritune_gpu_seconds_total", namespace=namespace.name)
    assert 0 < counted == pytest.approx(status["spent"]["gpuSeconds"])


@pytest.mark.alone
def test_a_killed_operator_loses_no_measurement(namespace):
    job = namespace.start_sleeper(models=[BATCHING])
    before = eventually(job.measurements, "a measurement")
    node.signal_container(running_pod(OPERATOR), "KILL")
    job.until(phase="Succeeded")
    assert running_pod(OPERATOR)["status"]["containerStatuses"][0]["lastState"]["terminated"]["exitCode"] == 137
    after = job.measurements()
    assert after[: len(before)] == before
    assert [entry["stage"] for entry in after].count("Search") == 2
    assert job.children("pods") == []


@pytest.mark.long
def test_suspend_frees_the_server_and_an_edit_reuses_what_was_measured(namespace):
    job = namespace.start_sleeper(models=[BATCHING])
    eventually(job.measurements, "a measurement")
    job.edit(suspend=True)
    assert job.until(phase="Suspended")["run"]["number"] == 1
    assert job.children("pods,jobs") == []
    before = job.measurements()
    job.edit(suspend=False, constraints=[{"metric": "latencyP99", "max": "1ms"}])
    assert job.until(phase="ConstraintsNotMet")["run"]["number"] == 2
    after = job.measurements()
    assert after[: len(before)] == before
    assert [entry["stage"] for entry in after].count("Search") == 2


def test_a_deleted_job_leaves_nothing(namespace):
    job = namespace.start_sleeper()
    job.until(phase="Succeeded")
    job.edit(load=ENDLESS)
    job.until_measuring()
    assert {"Pod", "Job", "Secret", "ConfigMap", "ProfileTrial"} <= {
        child["kind"] for child in job.children(EVERYTHING)
    }
    namespace.kubectl("delete", "profilejob/job")
    eventually(lambda: not job.children(EVERYTHING), "the children to go")
