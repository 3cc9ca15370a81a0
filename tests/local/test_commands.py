"""From a model's folder to a config that Triton loads, as the README tells it."""

import os
import pty
import re
import subprocess
from contextlib import suppress

import pytest

from tests.local.conftest import TRITUNE, Project
from tests.local.programs import serving
from tests.models import sleeper


def tritune(folder, *words):
    return subprocess.run([TRITUNE, *words], cwd=folder, stdout=subprocess.PIPE, text=True, check=True).stdout


def in_a_terminal(folder, *words):
    ours, theirs = pty.openpty()
    environment = os.environ | {"TERM": "xterm", "COLUMNS": "160"}
    with subprocess.Popen([TRITUNE, *words], cwd=folder, env=environment, stdout=theirs, stderr=theirs) as process:
        os.close(theirs)
        shown = b""
        with suppress(OSError):  # how a closed terminal ends
            while chunk := os.read(ours, 65536):
                shown += chunk
    os.close(ours)
    assert process.returncode == 0, shown
    return shown.decode()


@pytest.fixture(scope="module")
def tuned(tmp_path_factory):
    """The folder, and what the run drew."""
    folder = Project(tmp_path_factory.mktemp("tuned")).add(sleeper("net", 20, 0, dims="-1")).folder
    job = tritune(folder, "init", "models/net").replace("FILL_IN", "16")
    small = "space: {maxBatchSize: {max: 8}, instanceCount: {max: 1}, concurrency: {max: 8}}"
    (folder / "job.yaml").write_text(job.replace("# space:", small) + "  verify: {soakSeconds: 2}\n")
    return folder, in_a_terminal(folder, "run", "job.yaml")


def test_a_terminal_gets_the_table_the_bar_and_at_last_the_gain_and_the_diff(tuned):
    _, shown = tuned
    assert "Throughput (/s)" in shown
    assert re.search(r"\d+ of at most \d+, .* spent, up to .* left", shown)
    assert "the baseline's throughput (95% interval" in shown
    assert "\x1b[32m+dynamic_batching" in shown


def test_a_page_is_saved_rather_than_poured_into_a_terminal(tuned):
    folder, _ = tuned
    assert in_a_terminal(folder, "report", "job.yaml", "-o", "html").strip() == "Wrote net-report.html."
    assert "the baseline&#39;s throughput" in (folder / "net-report.html").read_text()


def test_triton_loads_what_get_writes(tuned, project):
    folder, _ = tuned
    project.add(sleeper("net", 20, 0, dims="-1"))
    tritune(folder, "get", "job.yaml", "--write", project.folder / "models")
    with serving(project.folder / "models", project.folder / "triton.log") as triton:
        assert triton.load("net") == ""
        assert triton.client.get_model_config("net").config.HasField("dynamic_batching")
