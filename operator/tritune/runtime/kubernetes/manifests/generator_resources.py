"""What a container that runs perf_analyzer asks for."""

import math
from collections.abc import Sequence

from tritune.api.metrics import MEBIBYTE
from tritune.loadgen.generator import Needs
from tritune.runtime.kubernetes.api.client import Json

# The container also holds a shell, or the sidecar's Python, and the generator is stopped a moment after its limit.
SPARE_BYTES = 256 * MEBIBYTE
MOST_CPUS = 1


def sized(given: Json, needs: Sequence[Needs]) -> Json:
    """The job's own resources, with what the calls need wherever the job names neither a request nor a limit."""
    requests, limits = dict(given.get("requests", {})), dict(given.get("limits", {}))
    if "cpu" not in requests | limits:
        requests["cpu"] = f"{100 * math.ceil(10 * min(sum(each.cpus for each in needs), MOST_CPUS))}m"
    if "memory" not in requests | limits:
        requests["memory"] = _mebibytes(sum(each.memory for each in needs))
        limits["memory"] = _mebibytes(sum(each.memory_limit for each in needs) + SPARE_BYTES)
    return {kind: amounts for kind, amounts in (("requests", requests), ("limits", limits)) if amounts}


def _mebibytes(size: int) -> str:
    return f"{64 * math.ceil(size / MEBIBYTE / 64)}Mi"
