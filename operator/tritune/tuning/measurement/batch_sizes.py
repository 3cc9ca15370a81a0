"""Which batch sizes each model can meet under a load."""

import math
from collections.abc import Sequence

from tritune.api.results import Settings
from tritune.search.problem import Candidate, Point
from tritune.triton import config as configs
from tritune.tuning.workload import Workload

Sizes = dict[str, set[int]]
"""By model."""


def executing(workload: Workload, candidate: Candidate, *targets: str) -> dict[str, Settings]:
    """The models that run the requests of these targets, or of all."""
    tuned = {settings.name: settings for settings in candidate}
    names = (name for target in targets or workload.clients for name in workload.path(target))
    bases = {name: workload.bases[name] for name in names}
    return {
        name: tuned.get(name) or configs.settings_of(base)
        for name, base in bases.items()
        if not configs.is_ensemble(base)
    }


def instances(workload: Workload, settings: Settings) -> int:
    return max(settings.instance_count, 1) * (workload.problem.gpus if settings.instance_kind == "GPU" else 1)


def forms_batches(workload: Workload, settings: Settings) -> bool:
    return settings.dynamic_batching or configs.is_sequence(workload.bases[settings.name])


def request_rows(workload: Workload, candidate: Candidate, target: str) -> int:
    """What a request of one row counts for, once the candidate has declared its first dimension."""
    for config, settings in zip(workload.problem.configs, candidate, strict=True):
        if settings.name == target and settings.max_batch_size > 0 == config.baseline.max_batch_size:
            return config.rows_per_request
    return 1


def possible(workload: Workload, candidate: Candidate) -> Sizes:
    """Under requests of any rows."""
    found = {}
    for target in workload.clients:
        rows = request_rows(workload, candidate, target)
        for name, settings in executing(workload, candidate, target).items():
            found[name] = set(range(rows, settings.max_batch_size + 1, rows)) or {1}
    return found


def met(workload: Workload, point: Point, in_flight: Sequence[float]) -> Sizes:
    """With at most so many requests of each target in the server at once."""
    candidate, found = point.candidate, dict[str, set[int]]()
    for name, settings in executing(workload, candidate).items():
        rows, waiting = set[int](), 0.0
        for traffic, requests in zip(point.load, in_flight, strict=True):
            client, caller = workload.clients[traffic.name], workload.bases[traffic.name]
            if name == traffic.name or (name in client.members and _hands_on_its_rows(workload, caller)):
                sent = client.survey.bodies if client.relay else [traffic.client_batch_size]
                own = {each * request_rows(workload, candidate, traffic.name) for each in sent}
                calls = [step.model_name for step in caller.ensemble_scheduling.step].count(name)
                rows, waiting = rows | own, waiting + requests * max(own) * max(calls, 1)
            elif name in client.members:
                rows, waiting = {*rows, *range(1, settings.max_batch_size + 1)}, math.inf
        if rows and forms_batches(workload, settings):
            rows |= set(range(min(rows), int(min(settings.batch_limit, waiting)) + 1, math.gcd(*rows)))
        if rows or waiting:
            found[name] = {size for size in rows if size <= settings.max_batch_size} or {1}
    return found


def _hands_on_its_rows(workload: Workload, caller: configs.ModelConfig) -> bool:
    """Code that calls a model may send it any rows, any number of times, and so may a step that does not batch."""
    steps = [workload.bases[name] for name in configs.steps_of(caller)]
    members = workload.clients[caller.name].members
    return caller.max_batch_size > 0 and len(steps) == len(members) and all(step.max_batch_size for step in steps)
