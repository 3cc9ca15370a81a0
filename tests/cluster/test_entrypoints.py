"""Images with an ENTRYPOINT. A webhook gives one as a runtime does: as the command of a container that has none."""

import pytest

from tests.cluster.cluster import ON_CPU
from tests.cluster.webhook import mutate
from tests.models import one_point, sleeper

pytestmark = pytest.mark.long

ENTRYPOINTS = {
    "runs-its-arguments": ["env", "WRAPPED=yes"],
    "wraps-triton": ["env", "WRAPPED=yes", "tritonserver"],
    "ignores-its-arguments": ["sh", "-c", "exec tritonserver --model-repository=/tmp --http-port=9000"],
}
GIVE = f"""
def change(kind, labels, spec):
    if labels["app.kubernetes.io/component"] == "server":
        spec["containers"][0].setdefault("command", {ENTRYPOINTS}.get(labels["tritune.dev/job"], ["false"]))
"""


def test_an_entrypoint_is_used_if_it_lets_the_flags_through_and_a_command_replaces_it(namespace, cluster_wide):
    mutate(namespace, cluster_wide, GIVE)
    wrapped = sleeper("wrapped", on_load="assert __import__('os').environ['WRAPPED']")
    repository = namespace.files("models", wrapped | sleeper("bare"))
    script = namespace.files("script", {"start.sh": '#!/bin/sh\nWRAPPED=yes exec tritonserver "$@"\n'})
    own = ON_CPU | {"command": ["/scripts/start.sh"], "volumes": [{"mountPath": "/scripts"} | script]}
    jobs = [namespace.start("command", repository=repository, models=[one_point("wrapped")], server=own)]
    for name in ENTRYPOINTS:
        model = "bare" if name == "ignores-its-arguments" else "wrapped"
        jobs.append(namespace.start(name, repository=repository, models=[one_point(model)]))
    for job in jobs:
        warnings = str(job.until(phase="Succeeded").get("warnings"))
        assert ("started without it" in warnings) == (job.name == "ignores-its-arguments")
