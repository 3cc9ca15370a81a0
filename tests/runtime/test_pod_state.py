import pytest

from tritune.api.reasons import Failure, Reason
from tritune.runtime.kubernetes import pod_state
from tritune.runtime.kubernetes.pod_state import LOAD_ROLE, SERVER_ROLE
from tritune.tuning.blame import Evicted, Interrupted
from tritune.tuning.runtime import Ending


def pod(**status):
    return {"metadata": {}, "status": status}


def container(state, name="triton"):
    return [{"name": name, "image": "the-image", "state": state}]


def unscheduled(message):
    return pod(conditions=[{"type": "PodScheduled", "status": "False", "message": message}])


def waiting(reason, message, name="triton"):
    return pod(containerStatuses=container({"waiting": {"reason": reason, "message": message}}, name))


def event(name, second, reason, kind="Warning"):
    stamp = f"2026-01-01T00:00:0{second}Z"
    return {"metadata": {"name": name}, "lastTimestamp": stamp, "reason": reason, "type": kind, "message": "its words"}


@pytest.mark.parametrize(
    ("state", "role", "reason", "field"),
    [
        (unscheduled("its words"), SERVER_ROLE, Reason.UNSCHEDULABLE, "spec.server.resources"),
        (unscheduled("its words"), LOAD_ROLE, Reason.UNSCHEDULABLE, "spec.load.resources"),
        (unscheduled("persistentvolumeclaim: its words"), SERVER_ROLE, Reason.VOLUME_UNAVAILABLE, "spec.repository"),
        (waiting("ErrImagePull", "its words"), SERVER_ROLE, Reason.IMAGE_PULL_FAILED, "spec.server.image "),
        (waiting("ImagePullBackOff", "its words", "copy"), LOAD_ROLE, Reason.IMAGE_PULL_FAILED, "inputFiles.image"),
        (waiting("ErrImageNeverPull", "its words", "load"), LOAD_ROLE, Reason.IMAGE_PULL_FAILED, "the chart"),
        (waiting("CreateContainerConfigError", "its words"), SERVER_ROLE, Reason.VOLUME_UNAVAILABLE, "server.env"),
    ],
)
def test_a_wait_has_the_clusters_words_and_the_field_to_change(state, role, reason, field):
    note = pod_state.obstacle(state, role)
    assert note.reason == reason
    assert "its words" in note.message
    assert field in note.message


@pytest.mark.parametrize("state", [pod(), waiting("ContainerCreating", ""), waiting("PodInitializing", "")])
def test_an_ordinary_start_is_no_wait(state):
    assert pod_state.obstacle(state, SERVER_ROLE) is None
    assert not pod_state.has_started(state)


def test_an_invalid_image_name_cannot_mend_itself():
    with pytest.raises(Failure, match=r"spec\.server\.image"):
        pod_state.obstacle(waiting("InvalidImageName", "bad"), SERVER_ROLE)


@pytest.mark.parametrize(
    ("events", "reason"),
    [
        ([], None),
        ([event("a", 1, "Scheduled", "Normal"), event("b", 1, "FailedMount")], Reason.VOLUME_UNAVAILABLE),
        ([event("b", 1, "FailedMount"), event("c", 2, "Pulling", "Normal")], Reason.POD_STARTING),
        ([event("b", 1, "FailedMount"), event("c", 2, "Pulled", "Normal")], None),
    ],
)
def test_only_the_latest_event_counts(events, reason):
    note = pod_state.obstacle_in_events(events, SERVER_ROLE)
    assert (note and note.reason) == reason


def test_a_full_quota_is_waited_for_and_an_unmet_one_is_not():
    assert pod_state.obstacle_in_refusal("exceeded quota: gpus", SERVER_ROLE).reason == Reason.QUOTA_EXCEEDED
    with pytest.raises(Failure, match=r"must specify limits\.cpu\. Change spec\.load\.resources"):
        pod_state.obstacle_in_refusal("failed quota: q: must specify limits.cpu", LOAD_ROLE)


@pytest.mark.parametrize(
    "state",
    [
        None,
        {"metadata": {"deletionTimestamp": "now"}, "status": {}},
        pod(phase="Failed", reason="Evicted"),
        pod(conditions=[{"type": "DisruptionTarget", "status": "True", "reason": "EvictionByEvictionAPI"}]),
        pod(phase="Failed", reason="DeadlineExceeded", containerStatuses=container({"terminated": {"exitCode": 137}})),
        pod(conditions=[{"type": "DisruptionTarget", "status": "True", "reason": "PreemptionByScheduler"}]),
        pod(containerStatuses=container({"terminated": {"exitCode": 137, "reason": "ContainerStatusUnknown"}})),
    ],
)
def test_a_pod_that_was_taken_away_is_an_interruption(state):
    with pytest.raises(Interrupted) as raised:
        pod_state.require_present(state, SERVER_ROLE)
    assert raised.type is Interrupted


def disrupted(reason, message):
    return pod(conditions=[{"type": "DisruptionTarget", "status": "True", "reason": reason, "message": message}])


@pytest.mark.parametrize(
    ("words", "kind"),
    [
        ("The node was low on resource: memory. Container triton was using 9Gi, request is 0", Evicted),
        ("The node was low on resource: ephemeral-storage. Threshold quantity: 1Gi", Evicted),
        ("Pod ephemeral local storage usage exceeds the total limit of containers 1Gi", Evicted),
        ('Container triton exceeded its local ephemeral storage limit "1Gi"', Evicted),
        ('Usage of EmptyDir volume "shm" exceeds the limit "64Mi"', Evicted),
        ("Pod was rejected: The node had condition: [MemoryPressure]", Interrupted),
        ("Pod was terminated in response to imminent node shutdown", Interrupted),
    ],
)
def test_a_server_that_is_evicted_for_what_it_used_is_told_apart(words, kind):
    for state in (pod(phase="Failed", reason="Evicted", message=words), disrupted("TerminationByKubelet", words)):
        for role, expected in ((SERVER_ROLE, kind), (LOAD_ROLE, Interrupted)):
            with pytest.raises(Interrupted) as raised:
                pod_state.require_present(state, role)
            assert raised.type is expected
            assert words in raised.value.message


@pytest.mark.parametrize(
    ("state", "ending"),
    [
        ({"running": {}}, None),
        ({"terminated": {"exitCode": 1, "reason": "Error"}}, Ending(1)),
        ({"terminated": {"exitCode": 137, "reason": "OOMKilled"}}, Ending(137, out_of_memory=True)),
    ],
)
def test_the_ending_is_that_of_our_own_container(state, ending):
    given = pod(containerStatuses=container({"terminated": {"exitCode": 9}}, "injected") + container(state))
    assert pod_state.ending_of(pod_state.require_present(given, SERVER_ROLE)) == ending
