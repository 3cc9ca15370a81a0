import os
import signal
import subprocess
import time
from pathlib import Path

import psutil
import pytest

from tests.models import sleeper, space

MODEL = {"name": "m", "space": space(maxBatchSize=[1], instanceCount=[1], dynamicBatching=[False], concurrency=[1, 2])}
BRUTE = {"strategy": "Brute"}
DISK_BYTES = 8 * 2**20


def read_until_measured(process):
    assert any("| concurrency" in line for line in process.stderr)


def nothing_is_left_and_it_resumes(project, children):
    _, alive = psutil.wait_procs(children, timeout=20)
    assert [child for child in alive if child.status() != psutil.STATUS_ZOMBIE] == []
    before = project.measurements()
    project.run(MODEL, search=BRUTE).succeeded()
    after = project.measurements()
    assert before
    assert after[: len(before)] == before
    assert [entry for entry in after if "failure" in entry] == []
    assert [entry["models"][0]["concurrency"] for entry in after if entry["stage"] == "Search"] == [1, 2]


@pytest.fixture
def small_disk(tmp_path_factory):
    if os.geteuid() != 0:
        pytest.skip("Only root can mount a small disk to fill")
    folder = tmp_path_factory.mktemp("disk")
    subprocess.run(["mount", "-t", "tmpfs", "-o", f"size={DISK_BYTES}", "tmpfs", folder], check=True)
    yield folder
    subprocess.run(["umount", folder], check=True)


@pytest.mark.parametrize(
    ("number", "code"),
    [
        (signal.SIGINT, 130),
        pytest.param(signal.SIGTERM, 130, marks=pytest.mark.long),
        pytest.param(signal.SIGKILL, -9, marks=pytest.mark.long),
    ],
)
def test_a_run_that_is_ended_leaves_no_process_and_resumes(project, number, code):
    with project.add(sleeper("m", 10, 0)).start(MODEL, search=BRUTE) as process:
        read_until_measured(process)
        children = psutil.Process(process.pid).children(recursive=True)
        (server,) = (child for child in children if child.name() == "tritonserver")
        listening = {socket.laddr.ip for socket in server.net_connections() if socket.status == psutil.CONN_LISTEN}
        process.send_signal(number)
        process.communicate()
    assert process.returncode == code
    assert listening
    assert listening <= {"127.0.0.1", "::ffff:127.0.0.1"}
    nothing_is_left_and_it_resumes(project, children)


@pytest.mark.parametrize("step", ["on_load", pytest.param("on_call", marks=pytest.mark.long)])
def test_a_run_that_is_killed_outright_leaves_nothing(project, tmp_path_factory, monkeypatch, step):
    scratch, busy = tmp_path_factory.mktemp("scratch"), project.folder / "busy"
    monkeypatch.setenv("TMPDIR", str(scratch))
    # A stub that is at work does not see that Triton has gone.
    work = f"open({str(busy)!r}, 'w').close(); os.system('sleep 300')"
    with project.add(sleeper("m", **{step: work})).start(MODEL) as process:
        while not busy.exists():
            assert process.poll() is None
            time.sleep(0.05)
        children = psutil.Process(process.pid).children(recursive=True)
        stubs = [child for child in children if child.name().startswith("triton_python")]
        regions = {Path(m.path) for stub in stubs for m in stub.memory_maps() if m.path.startswith("/dev/shm/")}
        assert regions
        assert list(scratch.iterdir())
        process.kill()
    _, alive = psutil.wait_procs(children, timeout=20)
    assert [child for child in alive if child.status() != psutil.STATUS_ZOMBIE] == []
    assert [path for path in (*regions, *scratch.iterdir()) if path.exists()] == []


@pytest.mark.long
@pytest.mark.parametrize("full", ["checkpoint", "scratch"])
def test_a_full_disk_blames_no_candidate_and_loses_nothing(project, small_disk, monkeypatch, full):
    if full == "checkpoint":
        (project.folder / ".tritune").symlink_to(small_disk)
    else:
        monkeypatch.setenv("TMPDIR", str(small_disk))
    with project.add(sleeper("m", 10, 0)).start(MODEL, search=BRUTE) as process:
        read_until_measured(process)
        children = psutil.Process(process.pid).children(recursive=True)
        with pytest.raises(OSError, match="No space left"):
            (small_disk / "filler").write_bytes(bytes(DISK_BYTES))
        _, stderr = process.communicate()
    assert process.returncode == 2
    assert "No space left on device" in stderr
    assert "Traceback" not in stderr
    (small_disk / "filler").unlink()
    nothing_is_left_and_it_resumes(project, children)


def test_a_second_run_of_the_same_job_is_refused(project):
    with project.add(sleeper("m", 10, 0, on_load="time.sleep(60)")).start(MODEL) as first:
        assert any("Preflight" in line for line in first.stderr)
        second = project.run(MODEL)
        first.terminate()
        first.communicate()
    assert (first.returncode, second.code) == (130, 2)
    assert "Another `tritune run`" in second.stderr
