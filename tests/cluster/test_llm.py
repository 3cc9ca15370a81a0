import json

import pytest

from tests.models import sleeping_llm, space


@pytest.mark.long
def test_an_engine_is_tuned_in_one_pod_from_a_read_only_repository(namespace):
    model = {
        "name": "chat",
        "llm": {"inputTokens": {"min": 20, "max": 40}, "outputTokens": {"min": 8, "max": 16}},
        "space": {"engine": [{"name": "max_num_seqs", "values": [16]}], **space(concurrency=[16])},
    }
    repository = namespace.files("models", sleeping_llm(max_num_seqs=2))
    job = namespace.start("job", repository=repository, models=[model], objectives=[{"metric": "tokenThroughput"}])
    status = job.until(phase="Succeeded")
    assert status["best"]["models"][0]["gain"] > 3
    assert json.loads(namespace.get("configmap/job-best")["data"]["chat.1.model.json"])["max_num_seqs"] == 16
    started = namespace.get("events", "--field-selector=reason=Scheduled")["items"]
    assert sum("-server-" in event["involvedObject"]["name"] for event in started) == 1
