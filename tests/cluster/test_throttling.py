"""CPU limits that hold pods back, through the kubelet's own counters."""

import pytest

from tests.cluster.cluster import eventually
from tests.models import sleeper, space

SPIN = "sum(range(1_000_000))"


@pytest.mark.long
@pytest.mark.quiet  # on a full node a pod may not even get its limit
def test_a_throttled_server_and_load_are_named_under_poisson_arrivals(namespace):
    job = namespace.start_sleeper(
        files=sleeper("sleeper", 0, 0, on_call=SPIN, max_batch_size=64, extra="dynamic_batching {}"),
        models=[{"name": "sleeper", "space": space(requestRate=[100])}],
        checkOnly=True,
        server={"resources": {"limits": {"cpu": "400m", "nvidia.com/gpu": 0}}},
        load={"windowMilliseconds": 4000, "resources": {"limits": {"cpu": "50m"}}},
    )
    eventually(
        lambda: "at 100 requests/s, for about" in job.status().get("message", ""),
        "word of the long windows",
    )
    status = job.until(600, phase="Succeeded")
    notes = [note for entry in job.measurements() for note in entry.get("warnings", ())]
    assert status["best"]["models"][0]["metrics"]["throughput"] == pytest.approx(100, rel=0.03)
    assert [note["reason"] for note in status["warnings"]].count("Throttled") == 1
    said = " ".join(note["message"] for note in notes if note["reason"] == "Throttled")
    assert "The server's pod job-" in said
    assert "perf_analyzer's pod was held" in said
