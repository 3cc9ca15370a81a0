"""Triton and perf_analyzer of releases 22.11 and 22.05, from NVIDIA's wheels of the time."""

import subprocess
import sys

import pytest

from tests.models import ensemble, one_point, sleeper, space

pytestmark = pytest.mark.long
WHEELS = {"nvidia-pytriton==0.1.4": "manylinux_2_31_x86_64", "tritonclient==2.22.4": "manylinux1_x86_64"}
# perf_analyzer asks for these by their plain names.
LIBRARIES = ("libb64.so.0d", "libcudart.so.11.0", "libssl.so.1.1", "libcrypto.so.1.1")


@pytest.fixture(scope="module")
def old(tmp_path_factory, conda_environment):
    folder, python = tmp_path_factory.mktemp("old"), conda_environment("python=3.8", "numpy<2")
    for wheel, platform in WHEELS.items():
        pip = [sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--no-compile", "--python-version=3.8"]
        subprocess.run([*pip, f"--platform={platform}", f"--target={folder}", wheel], check=True)
    for name in LIBRARIES:
        (library,) = folder.glob(f"nvidia_pytriton.libs/{name.partition('.')[0]}-*")
        library.with_name(name).symlink_to(library)
    analyzer = folder / "perf_analyzer"
    libraries = folder / "nvidia_pytriton.libs"
    analyzer.write_text(f'#!/bin/sh\nLD_LIBRARY_PATH={libraries} exec {folder}/bin/perf_analyzer "$@"\n')
    analyzer.chmod(0o755)
    env = {"PYTHONHOME": str(python), "PATH": f"{python}/bin:/usr/bin:/bin"}
    return {
        "flags": [f"--tritonserver={folder}/pytriton/tritonserver/bin/tritonserver", f"--perf-analyzer={analyzer}"],
        "server": {"env": [{"name": name, "value": value} for name, value in env.items()]},
    }


def test_an_old_release_is_tuned_without_the_flags_that_it_lacks(project, old):
    knobs = space(maxBatchSize=[1, 8], instanceCount=[1], concurrency=[16])
    ended = project.add(sleeper("m", 30, 1)).run({"name": "m", "space": knobs}, **old).succeeded()
    assert ended.status["searches"][0]["server"]["tritonVersion"] == "2.28.0"
    assert ended.best["gain"] > 4
    assert ended.best["metrics"]["meanBatchSize"] > 4
    lacking = " ".join(note["message"] for note in ended.status["warnings"] if note["reason"] == "FeatureMissing")
    assert "--http-restricted-api" in lacking
    assert "--grpc-restricted-protocol" in lacking


def test_an_ensemble_is_refused_by_the_release_that_it_needs(project, old):
    ended = project.add(sleeper("m"), ensemble("pipeline", ["m"])).run({"name": "pipeline"}, **old)
    assert ended.status["reason"] == "UnsupportedVersion"
    assert "24.01" in ended.status["message"]


@pytest.mark.parametrize("load", [{"protocol": "HTTP"}, {"sharedMemory": "System"}])
def test_an_old_release_takes_the_load_of_the_perf_analyzer_in_the_operators_image(project, old, load):
    only_the_server = old | {"flags": old["flags"][:1]}
    ended = project.add(sleeper("m")).run(one_point("m"), load=load, **only_the_server).succeeded()
    assert ended.status["searches"][0]["server"]["tritonVersion"] == "2.28.0"
    assert ended.best["metrics"]["throughput"] > 0
