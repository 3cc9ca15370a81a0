"""How input data reaches a load pod: in a ConfigMap, as it is if it is small, and otherwise as a plan."""

import math
import tempfile
from dataclasses import dataclass
from pathlib import Path

from tritune.api.inputs import Input
from tritune.loadgen.generator import INPUT_FILE
from tritune.triton.inputs.generation import shape_of
from tritune.triton.inputs.plan import InputPlan
from tritune.triton.inputs.render import render

PLAN_FILE = "plan.json"
MAX_RENDERED_BYTES = 900_000  # a ConfigMap holds 1 MiB
MAX_ELEMENTS = 20_000  # in one request; more would not fit, and would cost the operator memory to find out


@dataclass(frozen=True)
class StagedInputs:
    config_map: str
    rendered: bool
    needs_files: bool


def config_map_data(plan: InputPlan) -> dict[str, str]:
    """Rendering here saves an init container, about two seconds of every load. Raises Failure."""
    if not plan.needs_files and _elements(plan) <= MAX_ELEMENTS and not plan.to_compare:
        with tempfile.TemporaryDirectory() as folder:
            out = Path(folder, INPUT_FILE)
            render(plan, out, None)
            if out.stat().st_size <= MAX_RENDERED_BYTES:
                return {INPUT_FILE: out.read_text(encoding="utf-8")}
    return {PLAN_FILE: plan.model_dump_json()}


def _elements(plan: InputPlan) -> int:
    entries, total = {entry.name: entry for entry in plan.inputs}, 0
    for tensor in plan.tensors:
        entry = entries.get(tensor.name) or Input.model_construct(name=tensor.name)
        longest = max(map(len, entry.text)) if entry.text else 1
        if entry.length:  # of which more requests are made
            longest = 4 * (entry.length.ends[1] if tensor.datatype == "BYTES" else 1)
        total += math.prod(shape_of(tensor, entry)) * longest
    return total
