"""The names and keys of the ConfigMaps that hold a job's result."""

import re
from collections.abc import Mapping
from typing import Literal

from tritune.api.job import child_name, digest

MAX_NAME_LENGTH = 253


def config_map_name(job: str) -> str:
    """Of the one that always holds the latest result."""
    return name if len(name := f"{job}-best") <= MAX_NAME_LENGTH else child_name(job, "best")


def immutable_name(job: str, configs: Mapping[str, str], maker: Literal["config", "overlay"] = "config") -> str:
    """An overlay's has another name than the operator's, so that the two never manage one object."""
    return child_name(job, f"{maker}-{digest(dict(configs))[:10]}")


def is_a_result(job: str, config_map: str) -> bool:
    suffix = re.search(r"(config|overlay)-[0-9a-f]{10}$", config_map)
    return config_map == (child_name(job, suffix[0]) if suffix else config_map_name(job))


def config_key(name: str) -> str:
    """Takes a model's name for its config, or a file's path in the repository."""
    plain, ending = name.replace("/", "."), "" if "/" in name else ".pbtxt"
    legal = re.sub(r"[^-._a-zA-Z0-9]", "_", plain)
    return f"{legal}{ending}" if legal == plain else f"{legal}-{digest(name)[:6]}{ending}"
