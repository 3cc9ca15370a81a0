"""What is searched for a model, and how."""

from collections.abc import Sequence
from math import prod
from typing import Any

from tritune.analyzer import keys, knobs
from tritune.analyzer.entries import Entry
from tritune.analyzer.node import Node
from tritune.api.knobs import LIMITS, Space
from tritune.triton import config as configs
from tritune.triton.config import ModelConfig
from tritune.tuning.preflight import MAX_BRUTE_CANDIDATES, MAX_BRUTE_LOADS

_MOST_VALUES = 64
_BRUTE_BUDGET, _MOST_BUDGET = 1000, 10_000
_BOUNDED = {"maxBatchSize": "model_batch_size", "instanceCount": "instance_count", "concurrency": "concurrency"}
_LOAD_KNOBS = ("clientBatchSize", "concurrency")
# These give a config with no scheduler the dynamic batcher when they load it.
_BATCH_UNASKED = ("tensorrt", "tensorflow")


def mode(top: Node, models: Sequence[Entry], *, colocate: bool) -> str:
    composed = any(model.ensemble or model.members for model in models)
    default = "quick" if composed or colocate else "brute"
    return top["run_config_search_mode"].choice("brute", "quick", "optuna") or default


def of_config(entry: Entry, top: Node, base: ModelConfig | None, *, brute: bool) -> dict[str, Any]:
    disabled = top["run_config_search_disable"].switch()
    if entry.ensemble:
        return {}
    parameters = entry.node["model_config_parameters"]
    space = knobs.listed(parameters, base or ModelConfig())
    if "instanceKind" not in space and (entry.node["cpu_only"].switch() or entry.cpu_only):
        space["instanceKind"] = {"values": ["CPU"]}
    if disabled or (brute and parameters):
        return _as_it_is(entry, base, space) | space
    batches = base is None or base.max_batch_size > 0 or not base.input
    for knob in ("maxBatchSize", "instanceCount") if batches else ("instanceCount",):
        if knob not in space and (bounds := _bounds(top, knob)):
            space[knob] = bounds
    return space


def _as_it_is(entry: Entry, base: ModelConfig | None, named: dict[str, Any]) -> dict[str, Any]:
    """A manual search changes only what it names, while a space searches what it does not name."""
    kept: dict[str, Any] = {}
    unknown = {"maxBatchSize": "max batch size", "instanceCount": "instance count", "dynamicBatching": "batcher"}
    if base is not None:
        own = configs.settings_of(base)
        kept["instanceCount"] = max(own.instance_count, 1)
        if own.max_batch_size:
            kept["maxBatchSize"] = own.max_batch_size
            unasked = own.max_batch_size > 1 and (base.backend or base.platform).startswith(_BATCH_UNASKED)
            if not configs.is_sequence(base):
                kept["dynamicBatching"] = own.dynamic_batching or unasked
        # Without inputs in the file, Triton works out from the model whether it batches.
        unknown = {knob: words for knob, words in unknown.items() if knob not in kept and not base.input}
    if left := [words for knob, words in unknown.items() if knob not in named]:
        entry.node.warn(
            f"no config.pbtxt that can be read here gives its {', '.join(left)}, so tritune tunes what Model Analyzer "
            "would keep. To fix a value, list it under model_config_parameters"
        )
    return {knob: {"values": [value]} for knob, value in kept.items()}


def of_load(entry: Entry, top: Node, flags: Node) -> dict[str, Any]:
    """perf_analyzer's flags come first, then the model's parameters, then the file's."""
    own = entry.node["parameters"].section(keys.PARAMETERS)
    space = {}
    sizes = _numbers(flags["batch-size"] or own["batch_sizes"] or top["batch_sizes"], "clientBatchSize")
    if sizes and sizes != {"values": [1]}:
        space["clientBatchSize"] = sizes
    if flags["concurrency-range"]:
        loads = _concurrency_range(flags["concurrency-range"])
    else:
        loads = _numbers(own["concurrency"] or top["concurrency"], "concurrency")
    loads = loads or ({"values": [1]} if top["run_config_search_disable"].switch() else _bounds(top, "concurrency"))
    return space | ({"concurrency": loads} if loads else {})


def _concurrency_range(node: Node) -> dict[str, Any]:
    if isinstance(node.value, int) and node.value > 60:
        node.warn(f"is the one load {node.value}. YAML reads an unquoted 1:16 in base 60, so quote a range")
    parts = (node.text() or "1").split(":")
    if len(parts) > 3:
        node.expected("start:end:step")
    if parts[1:2] == ["0"]:
        return {"min": node.holding(parts[0]).integer(*LIMITS["concurrency"]) or 1}
    ends = {"stop": parts[0]} | dict(zip(("start", "stop", "step"), parts, strict=False))
    return _numbers(node.holding(ends), "concurrency")


def _numbers(node: Node, knob: str) -> dict[str, Any]:
    values = node.integers(*LIMITS[knob])
    if len(values) > _MOST_VALUES:
        node.warn(f"has over {_MOST_VALUES} values, so it is searched as a range from {values[0]} to {values[-1]}")
        return {"min": values[0], "max": values[-1]}
    return {"values": list(values)} if values else {}


def _bounds(top: Node, knob: str) -> dict[str, Any]:
    nodes = {end: top[f"run_config_search_{end}_{_BOUNDED[knob]}"] for end in ("min", "max")}
    ends = {end: value for end, node in nodes.items() if node and (value := node.integer(1, LIMITS[knob][1]))}
    if len(ends) == 2 and ends["min"] > ends["max"]:
        nodes["min"].refuse(f"{ends['min']} is above the maximum, {ends['max']}. Swap them")
        return {}
    return ends


def in_order(space: dict[str, Any]) -> dict[str, Any]:
    return {field.alias: space[field.alias] for field in Space.model_fields.values() if field.alias in space}


def search(top: Node, mode: str, models: Sequence[dict[str, Any]], *, colocate: bool) -> dict[str, Any]:
    """spec.search, for the models as a ProfileJob has them."""
    # A cap is shared equally by the models that are tuned apart.
    groups = [models] if colocate else [[model] for model in models]
    if mode != "brute":
        trials = top["optuna_max_trials"].integer(0) if mode == "optuna" else None
        return {"strategy": "Auto"} | _budget((trials or 0) * len(groups))
    sizes = [_listed_size(group) for group in groups]
    if any(candidates > MAX_BRUTE_CANDIDATES or loads > MAX_BRUTE_LOADS for candidates, loads in sizes):
        top["run_config_search_mode"].warn(
            f"Brute takes at most {MAX_BRUTE_CANDIDATES} configs and {MAX_BRUTE_LOADS} loads for each, "
            "so Auto searches this space"
        )
        return {"strategy": "Auto"}
    # Model Analyzer has no cap, so the default one must not cut a listed grid short.
    most = max(((candidates + 1) * loads for candidates, loads in sizes), default=0)
    return {"strategy": "Brute"} | _budget(most * len(groups) if most > _BRUTE_BUDGET else 0)


def _budget(measurements: int) -> dict[str, Any]:
    return {"budget": {"measurements": min(measurements, _MOST_BUDGET)}} if measurements else {}


def _listed_size(models: Sequence[dict[str, Any]]) -> tuple[int, int]:
    """The configs, and the loads for each, that the listed values span."""
    candidates, loads = [1], [1]
    for entry in (entry for model in models for entry in (model, *model.get("members", ()))):
        for name, knob in entry.get("space", {}).items():
            for axis in knob if isinstance(knob, list) else [knob]:
                (loads if name in _LOAD_KNOBS else candidates).append(len(axis.get("values", [0])))
    return prod(candidates), prod(loads)
