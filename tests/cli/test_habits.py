"""What every command shares with kubectl."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from tests.local.conftest import TRITUNE
from tests.local.programs import free_port
from tritune.cli.exits import Exit
from tritune.cli.main import app

MANUAL = (Path(__file__).parents[2] / "docs/cli.md").read_text()


def kubeconfig(port):
    return {
        "current-context": "test",
        "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
        "clusters": [{"name": "test", "cluster": {"server": f"http://127.0.0.1:{port}"}}],
        "users": [{"name": "test", "user": {"token": "none"}}],
    }


@pytest.mark.parametrize(
    ("words", "said"),
    [
        (["get", "net"], "There is no file net, and no kubeconfig"),
        (["get", "net.yaml"], "Cannot read net.yaml"),
        (["get", "Net!"], "neither a file nor a job's name"),
        (["-n", "team", "get", "net.yaml"], "--namespace, --context and --kubeconfig are for a cluster"),
        (["get", "pj/net", "--checkpoint-dir=kept"], "--checkpoint-dir is for a local run"),
        (["get", "net", "-n", "../secrets"], "not a namespace's name"),
        (["get", "net", "--diff", "-o", "json"], "only one of"),
        (["run", "net.yaml", "--triton-grpc", "grpc://127.0.0.1:1"], "HOST:PORT"),
    ],
)
def test_a_mistake_in_the_words_is_named(tritune, words, said):
    assert said in tritune(*words, code=2).stderr


@pytest.mark.parametrize("text", ["", "[", "- a list", "current-context: absent", "current-context: a\ncontexts: 3"])
def test_a_broken_kubeconfig_is_named(tritune, tmp_path, text):
    (tmp_path / "kubeconfig").write_text(text)
    assert "Cannot use the kubeconfig" in tritune("get", "net", code=2).stderr


def test_a_cluster_that_does_not_answer_is_named(tritune, tmp_path):
    port = free_port()
    (tmp_path / "other").write_text(yaml.safe_dump(kubeconfig(port)))
    said = tritune("--kubeconfig", "other", "get", "profilejob/net", code=2).stderr
    assert f"Cannot read from the cluster at http://127.0.0.1:{port}" in said


def test_help_imports_none_of_the_slow_libraries():
    command = [sys.executable, "-X", "importtime", TRITUNE, "--help"]
    log = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    imported = {line.rpartition("|")[2].strip().partition(".")[0] for line in log.splitlines()}
    assert "typer" in imported
    assert not imported & {"pydantic", "numpy", "grpc", "kubernetes", "aiohttp", "rich", "yaml"}


def test_a_closed_pipe_ends_the_command_quietly(stored, tmp_path):
    stored("single")
    reading, writing = os.pipe()
    os.close(reading)
    done = subprocess.run([TRITUNE, "report", "job.yaml"], cwd=tmp_path, stdout=writing, stderr=subprocess.PIPE)
    os.close(writing)
    assert (done.returncode, done.stderr) == (141, b"")


@pytest.mark.parametrize(("words", "offered"), [(["ex"], ["explain"]), (["get", "j"], ["job.yaml"])])
def test_kubectl_gets_completions(tritune, stored, words, offered):
    stored("single")
    program = TRITUNE.with_name("kubectl_complete-tritune")
    assert subprocess.check_output([program, *words], text=True).split() == offered


def test_the_manual_has_every_command_and_exit_code():
    assert [command for command in app.registered_commands if f"`{command.callback.__name__}" not in MANUAL] == []
    assert [code for code in Exit if f"| {code.value} |" not in MANUAL] == []
