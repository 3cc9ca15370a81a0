"""Making in one config the changes that lead from a second to a third."""

from typing import Any

from tritune.triton.config import ModelConfig, copy_of
from tritune.triton.pbtxt import schema


def with_changes(written: ModelConfig, base: ModelConfig, tuned: ModelConfig) -> ModelConfig:
    """`base` is `written` as Triton completes it. What tuning left alone stays as it is written, or left out."""
    config = copy_of(written)
    _carry(config, base, tuned)
    return config


def _carry(own: Any, base: Any, tuned: Any) -> None:
    for field in own.DESCRIPTOR.fields:
        if schema.values(base, field) == (after := schema.values(tuned, field)):
            continue
        mine, old, new = (getattr(message, field.name) for message in (own, base, tuned))
        if not after:
            own.ClearField(field.name)
        elif schema.is_map(field):
            _carry_entries(mine, old, new)
        elif schema.is_list(field):
            if not (field.message_type and _carry_items(mine, old, new)):
                del mine[:]
                mine.extend(new)
        elif field.message_type:
            mine.SetInParent()
            _carry(mine, old, new)
        else:
            setattr(own, field.name, new)


def _carry_entries(own: Any, base: Any, tuned: Any) -> None:
    for key in set(own) & set(base) - set(tuned):
        del own[key]
    for key in (key for key in tuned if key not in base or base[key] != tuned[key]):
        if hasattr(tuned[key], "DESCRIPTOR"):
            own[key].CopyFrom(tuned[key])
        else:
            own[key] = tuned[key]


def _carry_items(own: Any, base: Any, tuned: Any) -> bool:
    """False if the items cannot be paired. A backend may list tensors in another order than the file."""
    if len(base) != len(tuned):
        return False
    names = [getattr(item, "name", "") for item in base]
    by_name = {getattr(item, "name", ""): item for item in own}
    if all(names) and len(set(names)) == len(names) and len(by_name) == len(own) and by_name.keys() <= set(names):
        for name, old, new in zip(names, base, tuned, strict=True):
            if name in by_name:
                _carry(by_name[name], old, new)
            elif old != new:
                own.append(new)
    elif len(own) == len(base):
        for items in zip(own, base, tuned, strict=True):
            _carry(*items)
    else:
        return False
    return True
