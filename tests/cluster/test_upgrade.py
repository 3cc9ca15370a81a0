"""Jobs that an earlier operator and chart left behind."""

import subprocess

import pytest

from tests.cluster.cluster import OPERATOR, ROOT, SYSTEM, eventually
from tests.cluster.test_operator_faults import finish_under_watch, start
from tests.earlier import LAST, OLDEST, unpack_source

pytestmark = [pytest.mark.long, pytest.mark.alone]


def until_operators_are(*images):
    def running():
        return tuple(pod["spec"]["containers"][0]["image"] for pod in SYSTEM.items("pods", OPERATOR))

    eventually(lambda: running() == images, f"the operator's pods to be of {images}")


@pytest.fixture
def install(tmp_path_factory):
    """Installs a release, CRDs and all, or by default today's code."""

    def install(commit=None):
        action = ["earlier", unpack_source(commit, tmp_path_factory.mktemp(commit))] if commit else ["up"]
        subprocess.run([ROOT / "hack/cluster.sh", *action], check=True)
        until_operators_are("localhost/tritune-earlier:test" if commit else "localhost/tritune-operator:test")

    yield install
    install()


def versions(job):
    objects = [job.namespace.get(f"profilejob/{job.name}"), *job.children("configmaps,profiletrials,pods")]
    return {(entry["kind"], entry["metadata"]["name"]): entry["metadata"]["resourceVersion"] for entry in objects}


def test_finished_jobs_are_untouched_and_interrupted_ones_resume(install, namespace, scale):
    finished, interrupted = [], []
    for commit in (OLDEST, LAST):
        install(commit)
        finished.append(job := namespace.start_sleeper(f"finished-{commit}", verify=None))
        job.until(phase="Succeeded")
        interrupted.append(job := start(namespace, name=f"interrupted-{commit}", verify=None))
        eventually(job.measurements, "a measurement")
        if commit != LAST:  # or the next release would finish it
            job.edit(suspend=True)
            job.until(phase="Suspended")
        scale(0)
        until_operators_are()
    stored = [(versions(job), job.status()) for job in finished]
    left = [(job.measurements(), job.status()) for job in interrupted]
    assert all(("ConfigMap", f"{job.name}-best") in versions(job) for job in finished)
    assert [status["phase"] for _, status in left] == ["Suspended", "Running"]

    install()
    for job, (before, status) in reversed(list(zip(interrupted, left, strict=True))):
        if status["phase"] == "Suspended":
            job.edit(suspend=False)
        finish_under_watch(job, before)
        assert job.status()["run"].items() >= status["run"].items()
    assert [(versions(job), job.status()) for job in finished] == stored
