"""Jobs that an earlier operator and chart left behind."""

import subprocess

import pytest

from tests.cluster.cluster import OPERATOR, ROOT, SYSTEM, eventually
from tests.cluster.test_operator_faults import finish_under_watch, start
from tests.earlier import unpack_earlier_source

pytestmark = [pytest.mark.long, pytest.mark.alone]


def until_operators_are(*images):
    def running():
        return tuple(pod["spec"]["containers"][0]["image"] for pod in SYSTEM.items("pods", OPERATOR))

    eventually(lambda: running() == images, f"the operator's pods to be of {images}")


@pytest.fixture
def upgrade(tmp_path):
    """Installs the earlier release, CRDs and all. The function that it gives installs today's."""

    def to_today():
        subprocess.run([ROOT / "hack/cluster.sh", "up"], check=True)
        until_operators_are("localhost/tritune-operator:test")

    source = unpack_earlier_source(tmp_path)
    try:
        subprocess.run([ROOT / "hack/cluster.sh", "earlier", source], check=True)
        until_operators_are("localhost/tritune-earlier:test")
        yield to_today
    finally:
        to_today()


def versions(job):
    objects = [job.namespace.get(f"profilejob/{job.name}"), *job.children("configmaps,profiletrials,pods")]
    return {(entry["kind"], entry["metadata"]["name"]): entry["metadata"]["resourceVersion"] for entry in objects}


def test_a_finished_job_is_untouched_and_an_interrupted_one_resumes(upgrade, namespace, scale):
    finished = namespace.start_sleeper("finished", verify=None)
    status = finished.until(phase="Succeeded")
    interrupted = start(namespace, verify=None)
    eventually(interrupted.measurements, "a measurement")
    scale(0)
    until_operators_are()
    stored, before, left = versions(finished), interrupted.measurements(), interrupted.status()
    assert ("ConfigMap", "finished-best") in stored
    assert left["phase"] == "Running"

    upgrade()
    finish_under_watch(interrupted, before)
    assert interrupted.status()["run"].items() >= left["run"].items()
    assert (versions(finished), finished.status()) == (stored, status)
