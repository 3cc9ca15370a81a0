"""The Outputs check, on real Triton."""

import json
import textwrap
from contextlib import asynccontextmanager
from dataclasses import dataclass

import pytest

from benchmarks.simulated.store import MemoryStore
from tests.models import config, ensemble
from tritune.api.job import ProfileJob
from tritune.runtime.local import toolchain
from tritune.runtime.local.folders import Folders
from tritune.runtime.local.runtime import LocalRuntime
from tritune.tuning.blame import Step, StepFailure
from tritune.tuning.budget import Meter
from tritune.tuning.measurement.measurer import Measurer
from tritune.tuning.measurement.server_session import ServerSession
from tritune.tuning.outputs.checker import OutputChecker
from tritune.tuning.preflight import planning
from tritune.tuning.records.progress import Progress
from tritune.tuning.records.status import run_for
from tritune.tuning.workload import Workload, groups_of

_MODEL = """\
import time

import numpy as np
import triton_python_backend_utils as pb


class TritonPythonModel:
    def initialize(self, args):
        self.instance, self.state = args["model_instance_name"], {{}}

    def execute(self, requests):
        def inputs(name):
            return [pb.get_input_tensor_by_name(request, name).as_numpy() for request in requests]

        xs = ys = inputs("x")
        items, more = sum(map(len, xs)), {{}}
        time.sleep(0.004)
{body}
        return [
            pb.InferenceResponse([pb.Tensor(name, own[place]) for name, own in {{"y": ys, **more}}.items()])
            for place in range(len(xs))
        ]
"""
SCALED_BY_THE_BATCH = "ys = [x / max(other.max() for other in xs) for x in xs]"
LABEL = 'output [{ name: "label" data_type: TYPE_FP32 dims: [1] }]'


def model(name, body="pass", *, max_batch_size=8, **fields):
    """`body` turns the batch's `xs` into `ys`, and may put other outputs in `more`."""
    code = _MODEL.format(body=textwrap.indent(textwrap.dedent(body), " " * 8))
    return {f"{name}/config.pbtxt": config(name, max_batch_size=max_batch_size, **fields), f"{name}/1/model.py": code}


@dataclass
class Bench:
    session: ServerSession
    workload: Workload
    measurer: Measurer
    warnings: list

    def candidate(self, **changes):
        return tuple(settings.model_copy(update=changes) for settings in self.workload.problem.baseline)

    async def compare(self, **changes):
        checker = OutputChecker(self.session, self.workload, self.measurer.warm_up, tolerance_percent=2)
        return await checker.compare(self.candidate(**changes))

    async def compare_each(self, **changes):
        """The result for each colocated model, with the words for it."""
        message = (await self.compare(**changes)).check.message
        starts = sorted((message.find(f"{name!r}: "), name) for name in self.workload.clients)
        ends = [start for start, _ in starts[1:]] + [len(message)]
        return {name: message[start:end] for (start, name), end in zip(starts, ends, strict=True) if start >= 0}


@asynccontextmanager
async def bench(project, *models, **spec):
    body = {"repository": {"path": "models"}, "models": list(models), "colocate": len(models) > 1, **spec}
    job = ProfileJob.model_validate(
        {"apiVersion": "tritune.dev/v1alpha1", "kind": "ProfileJob", "metadata": {"name": "job"}, "spec": body}
    )
    (scratch := project.folder / "scratch").mkdir()
    runtime = LocalRuntime(job.spec, Folders.of(job.spec, project.folder), toolchain.find(say=print), scratch)
    progress = Progress(job, run_for(job, None), MemoryStore(), ["all"]).searches["all"]
    session = ServerSession(runtime, job.spec, Meter(job.spec.search, 1, progress.status.spent), progress)
    async with session:
        workload, _ = await planning.discover(session, job.spec, groups_of(job.spec)[0], {})
        yield Bench(session, workload, Measurer(session, workload), progress.warnings)


def named(*names):
    return [{"name": name} for name in names]


async def test_answers_that_depend_on_the_batch_are_vetoed(project):
    project.add(
        model("scaled", SCALED_BY_THE_BATCH),
        model("swapped", "ys = [1000 + x for x in xs[::-1]]"),
        model("nan", "ys = [x * np.float32('nan' if items >= 6 else 1) for x in xs]"),
        model("right"),
    )
    async with bench(project, *named("scaled", "swapped", "nan", "right")) as on:
        said = await on.compare_each(dynamic_batching=True)
    assert said.keys() == {"scaled", "swapped", "nan"}
    assert "Output 'y' moved by up to" in said["scaled"]
    assert "was another request's answer" in said["swapped"]
    assert "had a new NaN or Inf" in said["nan"]
    assert any(f"from batch size {size}." in said["nan"] for size in (6, 7, 8))


async def test_harmless_differences_pass(project):
    near_tie = 'more["label"] = [np.floor(10 * x[:, :1]) + (items > 1 and 0.5 < x[0, 1] < 0.54) for x in xs]'
    noise = 'more["label"] = [np.random.rand(len(x), 1).astype("f4") for x in xs]'
    project.add(
        model("rounds", "ys = [x * np.float32(1 + 0.0005 * items) for x in xs]"),
        model("flips", near_tie, extra=LABEL),
        model("partly", noise, extra=LABEL),
        model("random", "ys = [np.random.rand(*x.shape).astype('f4') for x in xs]"),
    )
    async with bench(project, *named("rounds", "flips", "partly", "random")) as on:
        said = await on.compare_each(dynamic_batching=True)
    assert "moved by at most 0.35 % of their norm" in said["rounds"]
    assert "up to 8." in said["rounds"]
    assert "but for a label or shape in" in said["flips"]
    assert "did not move" in said["partly"]
    assert "varies from call to call: 'label'" in said["partly"]
    assert "gives other answers each time" in said["random"]


async def test_one_wrong_instance_is_vetoed_and_batching_is_not_blamed(project):
    project.add(model("m", "ys = [x + self.instance.endswith('_1') for x in xs]", max_batch_size=0))
    async with bench(project, {"name": "m"}) as on:
        found = await on.compare(instance_count=2)
    assert (found.check.result, found.check.reason, found.from_batch_size) == ("Failed", "OutputMismatch", None)


async def test_every_kind_of_model_is_asked(project):
    sequence = """
        ys = []
        for request, x in zip(requests, xs):
            ys.append(self.state.get(request.correlation_id(), 0) + x * (2 if items > 1 else 1))
            self.state[request.correlation_id()] = ys[-1]
    """
    decoupled = """
        for request, x in zip(requests, xs):
            sender = request.get_response_sender()
            for y in (x, x, x * items):
                sender.send(pb.InferenceResponse([pb.Tensor("y", y)]))
            sender.send(flags=pb.TRITONSERVER_RESPONSE_COMPLETE_FINAL)
        return None
    """
    project.add(
        model("stream", decoupled, extra="model_transaction_policy { decoupled: true }"),
        model("text", "ys = xs[::-1]", data_type="STRING", dims="1"),
        model("member", SCALED_BY_THE_BATCH),
        ensemble("chain", ["member"]),
        model("steps", sequence, max_batch_size=1, extra="sequence_batching { oldest { max_candidate_sequences: 4 } }"),
    )
    async with bench(project, *named("stream", "text", "chain", "steps")) as on:
        changes = {"steps": {"max_batch_size": 4}}
        candidate = tuple(
            settings.model_copy(update=changes.get(settings.name, {"dynamic_batching": True}))
            for settings in on.workload.problem.baseline
        )
        found = await OutputChecker(on.session, on.workload, on.measurer.warm_up, 2).compare(candidate)
    for name in ("stream", "text", "chain", "steps"):
        assert f"{name!r}: Output 'y'" in found.check.message
    assert found.from_batch_size >= 2


@pytest.mark.long
async def test_requests_of_several_shapes_with_an_optional_input_are_mixed(project):
    optional = 'input [{ name: "z" data_type: TYPE_FP16 dims: [1] optional: true }]'
    project.add(model("m", SCALED_BY_THE_BATCH, dims="-1", data_type="FP16", extra=optional))
    data = [{"x": {"content": [number + 1] * (2 + number % 3), "shape": [2 + number % 3]}} for number in range(24)]
    data = [request | {"z": [1]} if number % 2 else request for number, request in enumerate(data)]
    (project.folder / "requests.json").write_text(json.dumps({"data": data}))
    async with bench(project, {"name": "m", "inputData": {"file": "requests.json"}}) as on:
        assert (await on.compare(dynamic_batching=True)).check.result == "Failed"


@pytest.mark.long
async def test_what_the_users_own_config_does_too_is_no_veto(project):
    project.add(model("m", "ys = [x * np.float32(1.1 if items > 1 else 1) for x in xs]", extra="dynamic_batching {}"))
    async with bench(project, {"name": "m"}) as on:
        check = (await on.compare(max_batch_size=16)).check
    assert check.result == "Passed"
    assert "your own config does that too" in check.message


@pytest.mark.long
async def test_a_candidate_whose_batches_fail_is_a_failure_of_the_step(project):
    project.add(model("m", "assert items < 4, 'too many rows'"))
    async with bench(project, {"name": "m"}) as on:
        with pytest.raises(StepFailure, match="too many rows") as raised:
            await on.compare(dynamic_batching=True)
    assert raised.value.step is Step.MEASURING
