"""Real Triton and real perf_analyzer, through `tritune run`."""

import json
import platform
import subprocess
import sys
from dataclasses import dataclass, field
from pathlib import Path

import pytest
import yaml

from tests.models import QUICK
from tritune.triton import config as configs

TRITUNE = Path(sys.executable).with_name("tritune")


@pytest.fixture(autouse=True, scope="session")
def _machine_runs_triton():
    if (platform.system(), platform.machine()) != ("Linux", "x86_64"):
        pytest.skip("NVIDIA's PyPI build of Triton runs only on x86-64 Linux")


@dataclass
class Ended:
    code: int
    status: dict
    stderr: str

    @property
    def best(self):
        return self.status["best"]["models"][0]

    @property
    def warnings(self):
        return {note["reason"]: note["message"] for note in self.status.get("warnings", ())}

    @property
    def checks(self):
        return {check["name"]: check for check in self.best["checks"]}

    def config(self, name=None):
        models = self.status["best"]["models"]
        entries = {entry["name"]: entry for model in models for entry in (model, *model["members"])}
        return configs.parse(entries[name or self.best["name"]]["config"])

    def succeeded(self):
        assert (self.code, self.status.get("phase")) == (0, "Succeeded"), self.stderr
        return self


@dataclass
class Project:
    """A folder with a job and its repository."""

    folder: Path
    program: Path = TRITUNE
    usual: dict = field(default_factory=lambda: {"verify": QUICK})

    def add(self, *models):
        for path, text in (file for model in models for file in model.items()):
            file = self.folder / "models" / path
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_bytes(text.encode())
        return self

    def start(self, *models, flags=(), **spec):
        job = {"apiVersion": "tritune.dev/v1alpha1", "kind": "ProfileJob", "metadata": {"name": "job"}}
        job["spec"] = {"repository": {"path": "models"}, "models": list(models), **self.usual, **spec}
        (self.folder / "job.yaml").write_text(yaml.safe_dump(job))
        command = [self.program, "run", "job.yaml", "-o", "json", *flags]
        return subprocess.Popen(command, cwd=self.folder, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)

    def run(self, *models, **options):
        with self.start(*models, **options) as process:
            try:
                stdout, stderr = process.communicate(timeout=480)
            finally:
                process.terminate()
        assert f'File "{self.program}"' not in stderr, stderr
        return Ended(process.returncode, json.loads(stdout)["status"] if stdout else {}, stderr)

    def trials(self):
        return [json.loads(path.read_text()) for path in self.folder.glob(".tritune/job/trials/*.json")]

    def measurements(self):
        found = (entry for trial in self.trials() for entry in trial["status"]["measurements"])
        return sorted(found, key=lambda entry: entry["index"])


@pytest.fixture
def project(tmp_path):
    return Project(tmp_path)


@pytest.fixture(scope="session")
def conda_environment(tmp_path_factory):
    """Installs packages from conda-forge, and gives their prefix."""

    def create(*packages):
        prefix = tmp_path_factory.mktemp("conda") / "env"
        subprocess.run(["micromamba", "create", "-qy", "-p", prefix, "-c", "conda-forge", *packages], check=True)
        return prefix

    return create
