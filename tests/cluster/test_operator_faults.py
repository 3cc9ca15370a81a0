"""An operator that is upgraded, doubled, stuck, gone, or short of a right."""

import pytest

from benchmarks.cluster import node
from benchmarks.cluster.access import running_pod
from tests.cluster.cluster import ENDLESS, OPERATOR, RELEASE, SYSTEM, eventually
from tests.models import one_point

pytestmark = [pytest.mark.long, pytest.mark.alone]

LOADS = [1, 2, 3, 4]


def start(namespace, **spec):
    model = one_point("sleeper")
    model["space"]["concurrency"]["values"] = LOADS
    return namespace.start_sleeper(models=[model], load={"windowMilliseconds": 1500}, **spec)


def finish_under_watch(job, before):
    def succeeded():
        assert len(job.running("server")) <= 1
        assert len(job.running("load")) <= 1
        return job.status()["phase"] == "Succeeded"

    eventually(succeeded, "the job to end")
    assert job.measurements()[: len(before)] == before
    assert (job.searched(), job.failures(), job.children("pods")) == (len(LOADS), [], [])


def test_an_upgrade_in_mid_run_keeps_the_runs_defaults_and_measurements(namespace, install):
    job = start(namespace)
    before = eventually(job.measurements, "a measurement")
    install(defaults={"serverImage": "localhost:1/absent:1"})
    finish_under_watch(job, before)
    assert job.status()["run"]["number"] == 1


def test_a_second_operator_takes_over_from_a_stuck_one_which_fails_its_probe(namespace, scale):
    scale(2)
    job = start(namespace)
    before = eventually(job.measurements, "a measurement")
    holder = f"pod/{SYSTEM.get(f'lease/{RELEASE}')['spec']['holderIdentity']}"
    stuck = SYSTEM.get(holder)
    node.signal_container(stuck, "STOP")
    finish_under_watch(job, before)

    def restarts(pod):
        return pod["status"]["containerStatuses"][0]["restartCount"]

    eventually(lambda: restarts(SYSTEM.get(holder)) > restarts(stuck), "the kubelet to restart it")


def test_an_operator_that_wakes_without_its_lease_stops_at_once(namespace, scale):
    scale(2)
    job = start(namespace)
    before = eventually(job.measurements, "a measurement")

    def holder():
        return SYSTEM.get(f"lease/{RELEASE}")["spec"]["holderIdentity"]

    first = holder()
    with node.frozen(SYSTEM.get(f"pod/{first}")):
        eventually(lambda: holder() != first, "the other to take over")
    finish_under_watch(job, before)
    assert "the lease could not be renewed" in SYSTEM.kubectl("logs", first, "--previous")


def test_without_an_operator_pods_end_and_things_delete(namespace, shared_namespace, scale):
    finished = namespace.start_sleeper("finished")
    finished.until(phase="Succeeded")
    orphan, doomed = namespace.start_sleeper(load=ENDLESS), shared_namespace.start_sleeper(load=ENDLESS)
    orphan.until_measuring()
    doomed.until_measuring()
    # Stopped first, since it would use a SIGTERM to delete its pods.
    operator = running_pod(OPERATOR)
    node.signal_container(operator, "STOP")
    scale(0)
    node.signal_container(operator, "KILL")

    pods = orphan.children("pods")
    assert [0 < pod["spec"]["activeDeadlineSeconds"] < 4 * 3600 for pod in pods] == [True, True]
    namespace.patch(*orphan.running("server"), {"spec": {"activeDeadlineSeconds": 1}})
    eventually(lambda: not orphan.running("server") + orphan.running("load"), "the server to end, and then its agent")
    namespace.kubectl("delete", "profilejob/job")
    eventually(lambda: not orphan.children("pods,jobs,secrets,configmaps,profiletrials"), "the children to go")
    shared_namespace.kubectl("delete", f"namespace/{shared_namespace.name}")

    namespace.kubectl("delete", "configmap/finished-best")
    scale(1)
    (rebuilt,) = eventually(lambda: finished.children("configmaps"), "the ConfigMap")
    assert rebuilt["data"] == {"sleeper.pbtxt": finished.status()["best"]["models"][0]["config"]}


def test_a_fault_that_recurs_ends_the_job_and_one_of_the_same_name_starts_afresh(namespace):
    role = f"clusterrole/{RELEASE}-{SYSTEM.name}"
    rules = SYSTEM.get(role)["rules"]
    fewer = [rule for rule in rules if "profiletrials" not in rule["resources"]]
    SYSTEM.patch(role, {"rules": fewer}, "--field-manager=helm")
    try:
        broken = namespace.start_sleeper()
        message = broken.until(phase="Failed", reason="InternalError")["message"]
        assert "profiletrials.tritune.dev is forbidden" in message
        assert broken.children("pods") == []
    finally:
        SYSTEM.patch(role, {"rules": rules}, "--field-manager=helm")
    namespace.kubectl("delete", "profilejob/job")
    assert namespace.start_sleeper().until(phase="Succeeded")["run"]["number"] == 1
