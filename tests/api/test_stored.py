"""What a release stored must open whole, and must not look edited, in every later one."""

import pytest

from tests.report.records import stored
from tritune.api.job import ProfileJob
from tritune.api.trial import ProfileTrial
from tritune.tuning.records.status import run_for

# If one of these changes, an upgrade runs every finished job of a cluster again.
SPEC_HASHES = {
    "colocated": "5c863541ef90a51d",
    "ensemble": "5dcb241ffc2d1cc8",
    "rates": "1b14131de6e7d2ca",
    "several": "3770b7ce7638781d",
    "single": "9ee23259f7db010c",
}


def leaves(value, path=()):
    if not isinstance(value, dict | list):
        return {(path, value)}
    items = value.items() if isinstance(value, dict) else enumerate(value)
    return {leaf for key, item in items for leaf in leaves(item, (*path, key))}


@pytest.mark.parametrize("name", SPEC_HASHES)
def test_a_stored_job_and_its_trials_open_whole(name):
    job, *trials = stored(name)
    for kind, resource in [(ProfileJob, job), *((ProfileTrial, trial) for trial in trials)]:
        assert leaves(resource) <= leaves(kind.model_validate(resource).to_json())


@pytest.mark.parametrize(("name", "spec_hash"), SPEC_HASHES.items())
def test_a_stored_spec_keeps_its_hash(name, spec_hash):
    assert run_for(ProfileJob.model_validate(stored(name)[0]), None).spec_hash == spec_hash
