"""`init`, `validate` and `convert`, which need no server."""

import json

import pytest
import yaml

from tests.local.conftest import Project
from tests.models import ensemble, sleeper


def searches(result):
    return json.loads(result.stdout)["searches"]


def test_init_marks_what_only_the_user_knows_and_validate_points_at_it(tritune, tmp_path):
    Project(tmp_path).add(sleeper("net", dims="3, -1"))
    assert "FILL_IN" in tritune("init", "models/net", "--write", "job.yaml").stderr
    file = tmp_path / "job.yaml"
    line = file.read_text().splitlines().index("          shape: [3, FILL_IN]") + 1
    said = tritune("validate", "job.yaml", code=2).stderr
    assert f"job.yaml:{line}: spec.models[0].inputs[0].shape[1]: replace FILL_IN" in said
    file.write_text(file.read_text().replace("FILL_IN", "224"))
    assert tritune("validate", "job.yaml").stdout.startswith("job.yaml is valid.")
    assert "was left as it is" in tritune("init", "models/net", "--write", "job.yaml", code=2).stderr
    assert "224" in file.read_text()


@pytest.mark.parametrize("name", ["y", "1.10", "null", "a: b # c", "größe"])
def test_init_keeps_any_name_as_text(tritune, tmp_path, name):
    Project(tmp_path).add(sleeper(name))
    tritune("init", f"models/{name}", "--write", "job.yaml")
    assert [search["model"] for search in searches(tritune("validate", "job.yaml", "-o", "json"))] == [name]


def test_init_on_a_repository_leaves_out_the_members_of_ensembles(tritune, tmp_path):
    Project(tmp_path).add(sleeper("a"), sleeper("b"), sleeper("alone"), ensemble("both", ["a", "b"]))
    job = yaml.safe_load(tritune("init", "models").stdout)
    assert [model["name"] for model in job["spec"]["models"]] == ["alone", "both"]
    assert "holds no model" in tritune("init", "models/a/1", code=2).stderr


def write_job(folder, model, **spec):
    job = {"apiVersion": "tritune.dev/v1alpha1", "kind": "ProfileJob", "metadata": {"name": "job"}}
    job["spec"] = {"repository": {"path": "models"}, "models": [model], **spec}
    (folder / "job.yaml").write_text(yaml.safe_dump(job, sort_keys=False))


def test_validate_counts_the_space_and_the_most_that_it_costs(tritune, tmp_path):
    Project(tmp_path).add(sleeper("net"))
    values = {"maxBatchSize": [1, 4, 8], "instanceCount": [1, 2], "dynamicBatching": [False], "concurrency": [1, 9]}
    space = {knob: {"values": listed} for knob, listed in values.items()}
    write_job(tmp_path, {"name": "net", "space": space}, search={"strategy": "Brute"})
    (search,) = searches(tritune("validate", "job.yaml", "-o", "json"))
    assert (search["configs"], search["loads"], search["atMost"]["measurements"]) == (6, 2, 12)


@pytest.mark.parametrize(
    ("model", "said"),
    [
        ({"name": "nett"}, r"job.yaml:9: spec.models[0].name: "),
        ({"name": "net", "inputs": [{"name": "xx"}]}, "job.yaml:11: spec.models[0].inputs[0]"),
        ({"name": "net", "inputs": [{"name": "x", "file": "absent.npy"}]}, "absent.npy"),
    ],
)
def test_validate_checks_the_job_against_the_files(tritune, tmp_path, model, said):
    Project(tmp_path).add(sleeper("net"))
    write_job(tmp_path, model)
    result = tritune("validate", "job.yaml", code=2)
    assert said in result.stderr
    assert result.stdout == ""


def test_a_converted_file_is_the_same_job_and_what_it_cannot_hold_is_said(tritune, tmp_path):
    Project(tmp_path).add(sleeper("net"))
    settings = "model_repository: models\nprofile_models: net\nlatency_budget: 50\ncheckpoint_directory: kept\n"
    (tmp_path / "config.yaml").write_text(settings)
    converted = tritune("convert", "config.yaml")
    assert "--checkpoint-dir=kept" in converted.stderr
    (tmp_path / "job.yaml").write_text(converted.stdout)
    assert yaml.safe_load(converted.stdout)["spec"]["constraints"] == [{"metric": "latencyP99", "max": "50ms"}]
    sizes = [searches(tritune("validate", file, "-o", "json")) for file in ("job.yaml", "config.yaml")]
    assert sizes[0] == sizes[1]
    assert "already a ProfileJob" in tritune("convert", "job.yaml", code=2).stderr
