import pytest

from tritune.cli.job_file import JobFileError, read_job_file

JOB = """\
apiVersion: tritune.dev/v1alpha1
kind: ProfileJob
metadata: {name: j}
spec:
  revision: "2026-01-31"
  repository: {path: modèles}
  models:
    - name: m
"""


def read(tmp_path, content):
    path = tmp_path / "job.yaml"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_job_file(path).job


@pytest.mark.parametrize(
    "saved",
    [
        JOB.replace("\n", "\r\n"),
        JOB.encode("utf-8-sig"),
        JOB.encode("utf-16"),
        f"# größe\n---\n{JOB}---\n",
        f"kind: ConfigMap\n---\n{JOB}",
        JOB + "  server:\n",
        JOB + "status: {phase: FromAnotherTime}\n",
        JOB.replace('"2026-01-31"', "2026-01-31"),
    ],
)
def test_a_file_as_users_save_it_is_the_same_job(tmp_path, saved):
    assert read(tmp_path, saved) == read(tmp_path, JOB)


@pytest.mark.parametrize(
    ("saved", "said"),
    [
        ("", "holds 0 ProfileJobs"),
        (f"{JOB}---\n{JOB}", "holds 2 ProfileJobs"),
        (JOB.encode("latin-1"), "Save it as UTF-8"),
        (JOB + "  models: []\n", "job.yaml:9: not valid YAML: models is given twice"),
        (JOB.replace("  models", "\tmodels"), "job.yaml:7: not valid YAML.*Line 7 is indented with a tab"),
        (JOB.replace("kind: ", "kind:\xa0"), "Line 2 has a no-break or other special space"),
        (f"```yaml\n{JOB}```\n", "Line 1 is a Markdown fence"),
        (JOB.replace("name: j", "name: My_Job"), "job.yaml:3: metadata.name: use only a-z"),
        (JOB + "  server: {shmSize: 2 GB}\n", "job.yaml:9: spec.server.shmSize: write a quantity"),
        (JOB + "  objective: []\n", "job.yaml:9: spec.objective: unknown field. Did you mean objectives"),
        (JOB + "#" * 5_000_000, "over 4 MiB"),
    ],
    ids=lambda value: value[:12],
)
def test_a_file_that_is_no_job_is_refused_with_the_cause(tmp_path, saved, said):
    with pytest.raises(JobFileError, match=said):
        read(tmp_path, saved)
