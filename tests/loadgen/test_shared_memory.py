from types import SimpleNamespace

import pytest

from tritune.api.reasons import Failure
from tritune.api.results import Traffic
from tritune.api.spec import Spec
from tritune.loadgen import shared_memory
from tritune.loadgen.generator import Windows
from tritune.loadgen.perf_analyzer import flags
from tritune.loadgen.perf_analyzer.generator import PerfAnalyzer

SHARED = {"sharedMemory": "System", "outputSharedMemoryBytes": 64}


def spec(*models, **fields):
    return Spec.model_validate({"repository": {"path": "models"}, "models": models, "load": SHARED, **fields})


def test_a_model_may_opt_out_of_the_jobs_shared_memory():
    job = spec({"name": "a"}, {"name": "b", "load": {"sharedMemory": "None"}}, colocate=True)
    shared_memory.check(job)
    server = SimpleNamespace(grpc="g:1", http="h:1")
    generators = (PerfAnalyzer(flags.Options.of(job.load_settings(model), 1, streaming=False)) for model in job.models)
    shared, plain = (each.call(server, None, Traffic(name="m", concurrency=1), Windows(50)) for each in generators)
    assert "--shared-memory system --output-shared-memory-size 64" in " ".join(shared.args)
    assert (shared.shared_memory, plain.shared_memory, "shared-memory" in " ".join(plain.args)) == (True, False, False)


def test_it_is_refused_where_perf_analyzer_would_unregister_the_regions_of_another_client():
    shared_memory.check(spec({"name": "a"}, {"name": "b"}))
    with pytest.raises(Failure, match="'a' and 'b' are colocated"):
        shared_memory.check(spec({"name": "a"}, {"name": "b"}, colocate=True))
    with pytest.raises(Failure, match="a server of the job's own"):
        shared_memory.refuse_for_a_running_server(spec({"name": "a"}))
