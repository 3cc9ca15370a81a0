"""The commands, in this process, in an empty folder and with no kubeconfig."""

import pytest
import yaml
from typer.testing import CliRunner

from tests.report.records import sample
from tritune.cli.main import app


@pytest.fixture
def tritune(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("KUBECONFIG", str(tmp_path / "kubeconfig"))

    def call(*words, code=0):
        result = CliRunner().invoke(app, words, prog_name="tritune", catch_exceptions=False)
        assert result.exit_code == code, result.output
        return result

    return call


@pytest.fixture
def stored(tmp_path):
    """Writes job.yaml and the checkpoint of a sample run."""

    def store(*arguments, **options):
        record = sample(*arguments, **options)
        name = record.job.metadata.name
        job = {"apiVersion": "tritune.dev/v1alpha1", "kind": "ProfileJob", "metadata": {"name": name}}
        (tmp_path / "job.yaml").write_text(yaml.safe_dump(job | {"spec": record.job.spec.to_json()}))
        folder = tmp_path / ".tritune" / name
        (folder / "trials").mkdir(parents=True)
        (folder / "job.json").write_text(record.job.model_dump_json(exclude_none=True))
        for trial in record.trials:
            (folder / "trials" / f"{trial.metadata.name}.json").write_text(trial.model_dump_json(exclude_none=True))
        return record

    return store
