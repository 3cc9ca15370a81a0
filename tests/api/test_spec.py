import re

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import ValidationError

from tritune.api.job import child_name, describe
from tritune.api.metrics import Metric, parse_bound, show, to_figures
from tritune.api.spec import Spec

MINIMAL = {"repository": {"path": "models"}, "models": [{"name": "m"}]}


def model(**fields):
    return {"models": [{"name": "m", **fields}]}


@pytest.mark.parametrize(
    ("metric", "bound", "value"),
    [
        ("latencyP99", "100ms", 100),
        ("latencyP99", "1.5s", 1500),
        ("queueTime", "250us", 0.25),
        ("gpuMemory", "8Gi", 8192),
        ("hostMemory", "1G", 953.674),
        ("gpuUtilization", "80%", 80),
        ("throughput", "250.5/s", 250.5),
        ("throughput", 250, 250),
        ("meanBatchSize", "4/batch", 4),
    ],
)
def test_a_bound_is_read_in_the_unit_of_its_figure(metric, bound, value):
    assert parse_bound(Metric(metric), bound) == pytest.approx(value, rel=1e-6)


def test_figures_are_rounded_without_losing_a_small_one():
    readings = {Metric.THROUGHPUT: 0.0412345, Metric.LATENCY_P99: 24251.23456}
    assert to_figures(readings) == {"throughput": 0.04123, "latencyP99Ms": 24251.235}


@given(st.sampled_from(Metric), st.floats(0.001, 1e9))
def test_a_figure_as_shown_can_be_pasted_as_a_bound(metric, value):
    assert parse_bound(metric, show(metric, value)) == pytest.approx(value, rel=1e-3)


@pytest.mark.parametrize(
    ("change", "said"),
    [
        ({"constraints": [{"metric": "latencyP99", "max": 100}]}, "constraints[0]: a bound on latencyP99 is a number"),
        ({"constraints": [{"metric": "throughput", "min": 2.5}]}, "with its unit (/s)"),
        ({"constraints": [{"metric": "gpuMemory", "max": "8ms"}]}, "(Mi, Gi, M, G), not '8ms'"),
        ({"constraints": [{"metric": "latencyP99", "min": "1s", "max": "9ms"}]}, "min 1s is above max 9ms"),
        ({"constraints": [{"metric": "latencyP99"}]}, "set min, max or both"),
        ({"objectives": [{"metric": "speed"}]}, "objectives[0].metric: Input should be 'throughput'"),
        ({"repository": {"path": "a", "uri": "s3://b"}}, "repository: path and uri exclude each other"),
        ({"repository": {}}, "repository: set one of"),
        ({"models": [{"name": "m"}, {"name": "m"}]}, "'m' is listed twice"),
        ({"models": [{"name": "../m"}]}, "models[0].name"),
        (model(space={"maxBatchSize": {"min": 8, "max": 2}}), "space.maxBatchSize: min 8 is above max 2"),
        (model(space={"maxBatchSize": {"max": 8, "values": [1]}}), "max and values exclude each other"),
        (model(space={"maxBatchSize": {"mni": 1}}), "space.maxBatchSize.mni: unknown field"),
        (model(space={"instanceCount": {"values": [0]}}), "instanceCount must be from 1 to 128, not 0"),
        (model(inputs=[{"name": "x", "constant": 1, "text": ["a"]}]), "constant and text exclude each other"),
        (model(inputs=[{"name": "x", "file": "../secret"}]), "inputs[0].file: must be a relative path"),
        (model(space={"requestRate": {}, "concurrency": {"max": 4}}), "concurrency and requestRate exclude each"),
        (model(space={"requestRate": {"values": [0]}}), "greater than or equal to 0.01"),
        (model(space={"requestRate": {"min": 2.5, "max": 2}}), "min 2.5 is above max 2"),
        ({"capacity": {"targetRate": 100}}, "capacity needs a latency limit for 'm'"),
        ({"gate": {"maxRegressionPercent": 100}}, "gate.maxRegressionPercent"),
        ({"colocate": True, "models": [{"name": "a", "space": {"requestRate": {}}}, {"name": "b"}]}, "to all of them"),
        (model(inputs=[{"name": "x", "text": "a"}]), "inputs[0].text: give a list"),
        ({"gate": True}, "gate: give a map of fields"),
        ({"server": {"labels": ["a=b"]}}, "server.labels: give a map"),
        ({"models": []}, "models: list at least 1"),
        ({"models": [{"name": str(number)} for number in range(33)]}, "models: list at most 32"),
        ({"gate": {"maxRegressionPercent": "5%"}}, "gate.maxRegressionPercent: give a plain number with no unit"),
        ({"search": {"budget": {"seconds": "1h"}}}, "budget.seconds: give a whole number with no unit"),
        ({"server": {"hostNetwork": True}}, "server.hostNetwork: unknown field"),
    ],
)
def test_a_mistake_is_named_once_with_its_field(change, said):
    with pytest.raises(ValidationError) as error:
        Spec.model_validate(MINIMAL | change)
    (line,) = describe(error.value).splitlines()
    assert said in line


def test_a_models_load_settings_replace_the_jobs_one_by_one():
    load = {"protocol": "HTTP", "stabilityPercentile": 95, "image": "sdk"}
    spec = Spec.model_validate(MINIMAL | {"load": load} | model(load={"stabilityPercentile": 99}))
    assert spec.load_settings(spec.models[0]).to_json() == {"protocol": "HTTP", "stabilityPercentile": 99}


def test_long_and_dotted_job_names_give_distinct_labels():
    names = [child_name(job, "0123456789") for job in ("a.b", "a-b", "x" * 253, "x" * 252 + "y")]
    assert len(set(names)) == len(names)
    assert all(re.fullmatch(r"[a-z0-9][-a-z0-9]{0,61}[a-z0-9]", name) for name in names)
