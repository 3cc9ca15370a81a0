"""`kubectl tritune`, on a job in the cluster."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.cluster.cluster import KUBECONFIG, ROOT


def kubectl(*words, code=0):
    programs = [str(Path(sys.executable).parent), os.environ["PATH"]]
    environment = os.environ | {"KUBECONFIG": str(KUBECONFIG), "PATH": os.pathsep.join(programs)}
    command = [ROOT / ".tools/bin/kubectl", *words]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=300)
    assert done.returncode == code, done.stderr
    return done


@pytest.fixture(scope="module")
def watched(shared_namespace):
    job = shared_namespace.start_sleeper()
    return job, kubectl("tritune", "watch", "job", "-n", shared_namespace.name, "-o", "json")


def test_watch_follows_a_job_to_its_end(watched):
    job, done = watched
    assert json.loads(done.stdout)["status"]["best"] == job.status()["best"]
    assert "baseline | concurrency 1 |" in done.stderr


def test_the_commands_read_the_job_and_its_trials(watched):
    job, _ = watched
    here = f"--namespace={job.namespace.name}"
    (published,) = job.children("configmaps")
    assert kubectl("tritune", "get", "pj/job", here).stdout in published["data"].values()
    assert len(kubectl("tritune", "report", "job", here, "-o", "csv").stdout.splitlines()) == 1 + len(
        job.measurements()
    )
    assert "perf_analyzer -m sleeper" in kubectl("tritune", "explain", "job", here).stdout
    assert "job" in kubectl("__complete", "tritune", "get", here, "jo").stdout.splitlines()


def test_a_job_that_is_not_there_is_named_with_its_namespace(watched):
    assert "no such ProfileJob in the namespace default" in kubectl("tritune", "get", "job", code=2).stderr
