"""Telling the probe about a model under one config, and running it."""

import json
from collections.abc import Callable, Sequence
from dataclasses import asdict
from typing import Literal, TypeVar

from tritune.api.metrics import MEBIBYTE
from tritune.api.reasons import Failure
from tritune.loadgen.generator import INPUT_FILE, KILLED, PROBE_MODULE, REPORT_FILE, LoadCall, Needs
from tritune.loadgen.probe.task import Task
from tritune.search.problem import Candidate, Target
from tritune.triton import config as configs
from tritune.triton.config import ModelConfig
from tritune.tuning.blame import Interrupted
from tritune.tuning.runtime import Server
from tritune.tuning.workload import Workload

Report = TypeVar("Report")
# It holds all the inputs as Python's objects.
_NEEDS = Needs(memory=192 * MEBIBYTE, memory_limit=4096 * MEBIBYTE)
_CORRELATION_ID, _STRING = 3, 13  # CONTROL_SEQUENCE_CORRID and TYPE_STRING


LLM_BURST = 8
"""Requests at once, which an engine batches by itself."""


class ProbeError(Exception):
    """The probe gave no report."""


class ProbeTimedOut(ProbeError):
    pass


def task_for(
    purpose: Literal["reference", "answers", "warm"],
    server: Server,
    workload: Workload,
    candidate: Candidate,
    target: Target,
) -> Task:
    client, tuned = workload.clients[target.name], {settings.name: settings for settings in candidate}
    bases = {name: workload.bases[name] for name in (target.name, *client.members)}
    settings = {name: tuned.get(name) or configs.settings_of(base) for name, base in bases.items()}
    executing = [settings[name] for name, base in bases.items() if not configs.is_ensemble(base)]
    forming = [each for each in executing if each.dynamic_batching or configs.is_sequence(bases[each.name])]
    limits = {each.name: max(each.batch_limit, 1) if each in forming else 1 for each in executing}
    if client.inputs.llm:
        limits = dict.fromkeys(limits, LLM_BURST)
    sent = client.survey.bodies if client.relay else target.client_batch_size.values
    return Task(
        purpose=purpose,
        address=server.grpc,
        model=target.name,
        version=client.version,
        datatypes={tensor.name: tensor.datatype for tensor in client.inputs.tensors},
        batched=[t.name for t in client.inputs.tensors if client.inputs.batched and not t.is_shape_tensor],
        instances={
            each.name: max(each.instance_count, 1) * (workload.problem.gpus if each.instance_kind == "GPU" else 1)
            for each in executing
        },
        sizes={
            each.name: sorted({*range(1, limits[each.name] + 1), *(n for n in sent if n <= each.max_batch_size)})
            for each in executing
        },
        batch_limit=max(limits.values(), default=1),
        most_rows=1 if client.inputs.sequence else max(settings[target.name].max_batch_size, 1),
        queue_delay=max((each.max_queue_delay_microseconds for each in forming), default=0) / 1e6,
        streaming=client.streaming,
        sequence=client.inputs.sequence,
        string_ids=any(map(_has_string_ids, bases.values())),
    )


async def run_probe(
    server: Server, workload: Workload, tasks: Sequence[Task], decode: Callable[[str], Report], *, deadline: float
) -> list[Report]:
    """All at once. Raises ProbeError and Interrupted."""
    calls = [
        LoadCall(
            (json.dumps(asdict(task)), INPUT_FILE, REPORT_FILE),
            workload.clients[task.model].probe_inputs,
            PROBE_MODULE,
            needs=_NEEDS,
        )
        for task in tasks
    ]
    try:
        outputs = await server.generate(calls, deadline=deadline)
    except Interrupted:
        raise
    except Failure as failure:
        raise ProbeError(failure.message) from failure
    for output in outputs:
        if output.exit_code is None:
            raise ProbeTimedOut(f"It took more than {deadline:.0f} s.")
        if output.exit_code == KILLED:
            raise ProbeError("It ran out of memory. Use fewer inputs, or raise the limit in spec.load.resources.")
        if output.exit_code:
            last_line = output.log.strip().rpartition("\n")[2][:300]
            raise ProbeError(f"It exited with code {output.exit_code}. {last_line}".strip())
    try:
        return [decode(output.report) for output in outputs]
    except ValueError as error:
        raise ProbeError("Its report could not be read.") from error


def _has_string_ids(config: ModelConfig) -> bool:
    controls = (control for entry in config.sequence_batching.control_input for control in entry.control)
    return any((control.kind, control.data_type) == (_CORRELATION_ID, _STRING) for control in controls)
