"""Setting any field of a config by its path."""

import difflib
from functools import reduce
from typing import Any

from google.protobuf import text_encoding, text_format
from google.protobuf.descriptor import FieldDescriptor

PARAMETER_PREFIX = "parameters."

# These have a knob of their own, whose rules a free value would get round.
_KNOBS = {
    "max_batch_size": "maxBatchSize",
    "instance_group": "instanceCount",
    "instance_group.count": "instanceCount",
    "instance_group.kind": "instanceKind",
    "dynamic_batching": "dynamicBatching",
    "dynamic_batching.max_queue_delay_microseconds": "maxQueueDelayMicroseconds",
    "dynamic_batching.preferred_batch_size": "preferredBatchSizes",
    "parameters": "parameters",
}
_OTHER_SCHEDULERS = ("sequence_batching", "ensemble_scheduling")


def set_field(config: Any, path: str, value: str) -> None:
    """Replace the field. A path through a list sets it in every item. Raises ValueError, naming the mistake."""
    if path.startswith(PARAMETER_PREFIX):
        config.parameters[path.removeprefix(PARAMETER_PREFIX)].string_value = value
    elif path in _KNOBS:
        raise ValueError(f"{path} has its own knob: use space.{_KNOBS[path]}")
    elif path == "name":
        raise ValueError("a model's name cannot be tuned")
    elif (top := path.partition(".")[0]) in _OTHER_SCHEDULERS and not config.HasField(top):
        raise ValueError(f"the config has no {top}, and adding it would make this another kind of model")
    elif path.startswith("dynamic_batching.") and not config.HasField("dynamic_batching"):
        # Setting it would switch the batcher on, so it is only checked.
        _set(type(config)(), path.split("."), value)
    else:
        _set(config, path.split("."), value)


def is_set(config: Any, path: str) -> bool:
    """Whether the config gives the field a value. The path leads through no list."""
    if path.startswith(PARAMETER_PREFIX):
        return path.removeprefix(PARAMETER_PREFIX) in config.parameters
    *parents, name = path.split(".")
    return any(field.name == name for field, _ in reduce(getattr, parents, config).ListFields())


def _set(message: Any, path: list[str], value: str) -> None:
    name, *rest = path
    fields = message.DESCRIPTOR.fields_by_name
    if name not in fields:
        nearest = difflib.get_close_matches(name, fields, n=1) or list(fields)
        raise ValueError(f"{message.DESCRIPTOR.name} has no field {name!r}; it has {', '.join(nearest)}")
    field = fields[name]
    if not rest:
        _replace(message, field, value)
        return
    if field.message_type is None or field.message_type.GetOptions().map_entry:
        raise ValueError(f"{name} has no fields of its own: end the path there, and give its whole value")
    inner = getattr(message, name)
    items = [inner] if hasattr(inner, "DESCRIPTOR") else list(inner)
    if not items:
        raise ValueError(f"the config has no {name}: end the path there, and give its whole value")
    for item in items:
        _set(item, rest, value)


def _replace(message: Any, field: FieldDescriptor, value: str) -> None:
    is_string = field.type == FieldDescriptor.TYPE_STRING
    is_list = not isinstance(getattr(message, field.name), str) and value.startswith("[")
    literal = f'"{text_encoding.CEscape(value.encode(), as_utf8=False)}"' if is_string and not is_list else value
    parsed = type(message)()
    try:
        text_format.Parse(f"{field.name}: {literal}", parsed)
    except text_format.ParseError as error:
        raise ValueError(f"{value!r} is no value for {field.name}: {error}") from error
    if any(other.name != field.name for other, _ in parsed.ListFields()):
        raise ValueError(f"{value!r} sets more than {field.name}")
    message.ClearField(field.name)
    message.MergeFrom(parsed)
