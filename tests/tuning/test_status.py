import pytest

from tritune.api.job import ProfileJob
from tritune.api.status import Defaults, Phase, Status
from tritune.tuning.records.status import run_for, with_state


def job(status=None, **spec):
    spec = {"repository": {"path": "models"}, "models": [{"name": "m"}], **spec}
    fields = {"apiVersion": "tritune.dev/v1alpha1", "kind": "ProfileJob", "metadata": {"name": "j"}, "spec": spec}
    return ProfileJob.model_validate(fields | {"status": status or Status()})


def defaults(image):
    return Defaults(server_image=image, load_image=image, gpu_resource="nvidia.com/gpu")


@pytest.mark.parametrize(
    ("phase", "ready", "true"),
    [
        (Phase.PENDING, "Unknown", {"Reconciling"}),
        (Phase.RUNNING, "Unknown", {"Reconciling"}),
        (Phase.SUSPENDED, "Unknown", set()),
        (Phase.SUCCEEDED, "True", {"Ready", "Finished"}),
        (Phase.CONSTRAINTS_NOT_MET, "False", {"Stalled", "Finished"}),
        (Phase.FAILED, "False", {"Stalled", "Finished"}),
    ],
)
def test_conditions_are_as_kstatus_reads_them(phase, ready, true):
    status = with_state(Status(), generation=3, phase=phase, reason="Why", message="Because.")
    conditions = {condition.type: condition.status for condition in status.conditions}
    assert conditions["Ready"] == ready
    assert {kind for kind, truth in conditions.items() if truth == "True"} == true
    assert status.observed_generation == 3


@pytest.mark.parametrize(
    ("edit", "number", "image"),
    [
        ({}, 1, "old"),
        ({"suspend": True}, 1, "old"),
        ({"search": {"strategy": "Auto"}, "colocate": False}, 1, "old"),
        ({"revision": "2"}, 2, "new"),
        ({"constraints": [{"metric": "latencyP99", "max": "1s"}]}, 2, "new"),
    ],
)
def test_only_an_edit_starts_a_run_and_takes_new_defaults(edit, number, image):
    first = run_for(job(), defaults("old"))
    run = run_for(job(Status(run=first), **edit), defaults("new"))
    assert (run.number, run.defaults.server_image) == (number, image)
