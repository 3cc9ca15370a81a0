"""A config that hangs on real Triton."""

import pytest

from tests.models import sleeper, space


@pytest.mark.long
def test_a_config_that_hangs_is_given_up_aloud_long_before_the_timeout(project):
    # It hangs only once, which spares the test the longer wait of the second try.
    hung = project.folder / "hung"
    model = sleeper(
        "m",
        on_load=f'self.hangs = config["max_batch_size"] > 1 and not os.path.exists({str(hung)!r})',
        on_call=f"self.hangs and (open({str(hung)!r}, 'w').close(), time.sleep(3600))",
    )
    knobs = space(maxBatchSize=[1, 8], instanceCount=[1], dynamicBatching=[True], concurrency=[8])
    ended = project.add(model).run({"name": "m", "space": knobs}, resultOnly=True).succeeded()
    assert ended.config().max_batch_size == 8
    (timed_out,) = (
        n for entry in project.measurements() for n in entry.get("warnings", ()) if n["reason"] == "TimedOut"
    )
    assert "loadTimeoutSeconds" not in timed_out["message"]
    assert ended.stderr.count(" s so far, of at most ") >= 2
