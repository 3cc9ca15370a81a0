"""The releases whose checkpoints and jobs must still open."""

import subprocess
from pathlib import Path

import pytest

OLDEST, LAST = "d3e7f0f", "0d7e057"


def unpack_source(commit, folder):
    archive = subprocess.run(["git", "archive", commit], cwd=Path(__file__).parents[1], capture_output=True)
    if archive.returncode != 0:
        said = archive.stderr.decode().strip()
        pytest.fail(f"This test needs commit {commit}. In a shallow clone, run `git fetch --unshallow`. ({said})")
    subprocess.run(["tar", "--extract", "--directory", folder], input=archive.stdout, check=True)
    return folder
