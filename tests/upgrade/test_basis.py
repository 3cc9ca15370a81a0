"""The hashes that 0d7e057 gave to the kinds of request and server that no sample has."""

import pytest

from tests.models import config
from tritune.api.results import ServerFacts
from tritune.api.spec import Spec
from tritune.triton import config as configs
from tritune.triton.inputs.survey import Survey
from tritune.tuning.preflight import planning
from tritune.tuning.preflight.basis import with_basis
from tritune.tuning.workload import groups_of

BASES = {
    "inputs": "d75485a058941274",
    "requests": "48bb56a5a9b42c5a",
    "load": "25f732445c82ddcc",
    "sequence": "28f464007ed7e680",
    "tensors": "47e177aa7b20b287",
}
CASES = {
    "inputs": ({"inputs": [{"name": "x", "range": {"min": 0, "max": 9}}], "version": 2}, {"search": {"seed": 7}}, ""),
    "requests": ({"inputData": {"file": "bodies.jsonl", "keepBatches": True}}, {"inputFiles": {"path": "in"}}, ""),
    "load": ({"load": {"protocol": "HTTP"}}, {"load": {"arrivals": {"burstSize": 4}, "image": "sdk"}}, ""),
    "sequence": ({}, {}, "sequence_batching {}"),
    "tensors": (
        {"inputs": [{"name": "s", "constant": 1}]},
        {},
        'input [{ name: "i" data_type: TYPE_FP32 format: FORMAT_NCHW dims: [3, 2, 2] optional: true },'
        '{ name: "s" data_type: TYPE_INT32 dims: [1] is_shape_tensor: true }]',
    ),
}
FACTS = ServerFacts(
    triton_version="2.51.0", image="triton", image_digest="sha256:0", load_image="tritune", gpus=1, gpu_product="H100"
)


def outlined(model, spec, extra):
    spec = Spec.model_validate({"repository": {"path": "models"}, "models": [{"name": "m", **model}], **spec})
    (models,), bases = groups_of(spec), {"m": configs.parse(config("m", max_batch_size=8, extra=extra))}
    found = Survey(bodies={1: 3, 4: 1}, given=("x",)) if "inputData" in model else Survey()
    return spec, models, planning.outline(spec, models, bases, lambda plan: found)[0]


@pytest.mark.parametrize("name", CASES)
def test_the_basis_is_the_releases(name):
    spec, models, workload = outlined(*CASES[name])
    assert with_basis(workload, spec, models, FACTS, ()).basis == BASES[name]
