"""Any field of a message, seen as the list of values that its text gives."""

from typing import Any

LISTS = ("input", "output", "instance_group", "step", "model_warmup", "control_input")
"""The usual fields that hold several messages."""


def is_map(field: Any) -> bool:
    return field.message_type is not None and bool(field.message_type.GetOptions().map_entry)


def is_list(field: Any) -> bool:
    # `label` gave way to `is_repeated` in protobuf 7.
    repeated = field.is_repeated if hasattr(field, "is_repeated") else field.label == field.LABEL_REPEATED
    return bool(repeated) and not is_map(field)


def values(message: Any, field: Any) -> list[Any]:
    """None or one, unless the field is repeated. A map gives its entries, by key."""
    value = getattr(message, field.name)
    if is_map(field):
        return [value.GetEntryClass()(key=key, value=value[key]) for key in sorted(value)]
    if is_list(field):
        return list(value)
    is_set = message.HasField(field.name) if field.has_presence else value != field.default_value
    return [value] if is_set else []
