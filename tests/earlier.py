"""The earliest commit whose checkpoints and jobs must still open."""

import subprocess
from pathlib import Path

import pytest

COMMIT = "d3e7f0f"


def unpack_earlier_source(folder):
    archive = subprocess.run(["git", "archive", COMMIT], cwd=Path(__file__).parents[1], capture_output=True)
    if archive.returncode != 0:
        said = archive.stderr.decode().strip()
        pytest.fail(f"This test needs commit {COMMIT}. In a shallow clone, run `git fetch --unshallow`. ({said})")
    subprocess.run(["tar", "--extract", "--directory", folder], input=archive.stdout, check=True)
    return folder
