"""The user's text survives a pod's log, the status and the ConfigMap."""

import pytest

from tests.cluster.cluster import ON_CPU
from tests.local.test_own_text import COMPLETING, PARTIAL
from tests.models import one_point, sleeper, space


@pytest.mark.long
def test_a_kept_baseline_is_the_same_bytes_and_a_named_partial_config_changes_in_two_lines(namespace):
    files = sleeper("kept") | sleeper("m") | {"m/configs/short.pbtxt": PARTIAL}
    files["m/1/model.py"] += COMPLETING
    files["kept/config.pbtxt"] = f"# größe |\t\n\n {files['kept/config.pbtxt']}".replace("\n", "\r\n") + "# end"
    tuned = {"name": "m", "space": space(maxBatchSize=[8], instanceCount=[1], dynamicBatching=[True], concurrency=[8])}
    job = namespace.start_sleeper(
        files=files, models=[one_point("kept"), tuned], server=ON_CPU | {"args": ["--model-config-name=short"]}
    )
    status = job.until(phase="Succeeded")
    expected = [files["kept/config.pbtxt"], PARTIAL.replace("size: 1", "size: 8") + "\r\ndynamic_batching { }"]
    assert [model["config"] for model in status["best"]["models"]] == expected
    (published,) = job.children("configmaps")
    assert [published["data"][key] for key in ("kept.pbtxt", "m.pbtxt")] == expected
