"""The load pod's script, run by this machine's own sh around a program whose behaviour each test dictates."""

import os
import signal
import subprocess
import sys
from contextlib import suppress
from datetime import UTC, datetime

from tritune.loadgen.generator import KILLED, LoadCall, Needs
from tritune.runtime.kubernetes.manifests.generator_script import Transcript, load_command


def run(folder, program, *argument_lists, deadline=600, files=(), needs=None):
    (folder / "perf_analyzer").write_text(f"#!/bin/sh\n{program}\n")
    (folder / "perf_analyzer").chmod(0o755)
    (folder / "data").write_text("the inputs")
    calls = [LoadCall(tuple(args), None, files=files, needs=needs or Needs()) for args in argument_lists]
    command = load_command(calls, [str(folder / "data")] * len(calls), deadline)
    environment = {"PATH": f"{folder}:{os.environ['PATH']}"}
    transcript = Transcript()
    with subprocess.Popen(
        command, cwd=folder, env=environment, stdout=subprocess.PIPE, start_new_session=True
    ) as shell:
        try:
            for line in shell.stdout:
                transcript.read(f"{datetime.now(UTC).isoformat()} {line.decode()[:-1]}")
                if transcript.finished:
                    break
        finally:
            with suppress(ProcessLookupError):
                os.killpg(shell.pid, signal.SIGKILL)  # as the end of a container does
    return [transcript.output(number) for number in range(len(calls))]


def test_arguments_arrive_unchanged_and_output_cannot_pass_for_a_marker(tmp_path):
    words = ["a b", "$(id)", "`id`", "'\";", "*", "", "名前", "finished", "ended 0 0", *map(str, range(10))]
    (output,) = run(tmp_path, 'printf "%s\\n" "$@"; exit 3', words)
    assert output.log == "".join(f"{word}\n" for word in words)
    assert (output.exit_code, output.report) == (3, "")


def test_calls_run_together_each_in_its_own_folder(tmp_path):
    program = 'touch "../$1"; until [ -f "../$2" ]; do sleep 0.05; done; cat inputs.json >&2; printf "$1" >report.csv'
    outputs = run(tmp_path, program, ["a", "b"], ["b", "a"])
    assert [(output.exit_code, output.log, output.report) for output in outputs] == [
        (0, "the inputs", "a"),
        (0, "the inputs", "b"),
    ]


def test_a_calls_files_are_in_its_folder(tmp_path):
    outputs = run(tmp_path, 'cat "$1"', ["a b"], ["c"], files=(("a b", "1\n%s $x\n"), ("c", "2\n" * 5000)))
    assert [output.log for output in outputs] == ["1\n%s $x\n", "2\n" * 5000]


def test_a_call_that_outlives_the_deadline_has_its_log_and_no_exit_code(tmp_path):
    (output,) = run(tmp_path, "echo so far; sleep 600", [], deadline=2)
    assert (output.exit_code, output.log) == (None, "so far\n")
    assert output.ended > output.started


def test_the_peak_memory_counts_a_wrappers_child_and_a_call_past_its_limit_is_killed(tmp_path):
    program = f"""{sys.executable} -c "import time; held = b'x' * $1 * 2**20; time.sleep($2)"; echo done"""
    small, large = run(tmp_path, program, ["60", "2"], ["300", "600"], needs=Needs(memory_limit=200 * 2**20))
    assert (small.exit_code, small.log, large.exit_code) == (0, "done\n", KILLED)
    assert 60 < small.peak_memory / 2**20 < 100


def test_times_are_the_kubelets():
    transcript = Transcript()
    for line in (
        "1970-01-01T00:00:01.500000000Z started 0",
        "no timestamp",
        "1970-01-01T00:00:04.250000001Z ended 0 0",
    ):
        transcript.read(line)
    assert transcript.output(0) is None
    transcript.read("1970-01-01T00:00:05Z finished")
    assert (transcript.output(0).started, transcript.output(0).ended) == (1.5, 4.25)
