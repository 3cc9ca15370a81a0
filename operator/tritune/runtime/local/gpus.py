"""The GPUs that a local server will see."""

import os
import subprocess
from collections.abc import Mapping

from tritune.api.pods import Server


def visible_gpus(env: Mapping[str, str]) -> list[str]:
    """Their product names."""
    query = ("nvidia-smi", "--query-gpu=index,uuid,name", "--format=csv,noheader")
    try:
        listing = subprocess.run(query, capture_output=True, text=True, timeout=60, check=True).stdout
    except (OSError, subprocess.SubprocessError):
        return []
    return select(listing, {**os.environ, **env}.get("CUDA_VISIBLE_DEVICES"))


def select(listing: str, visible: str | None) -> list[str]:
    gpus = [line.split(", ", 2) for line in listing.splitlines()]
    if visible is None:
        return [name for _, _, name in gpus]
    wanted = [word.strip() for word in visible.split(",") if word.strip()]
    return [name for index, uuid, name in gpus if any(word == index or uuid.startswith(word) for word in wanted)]


def asks_for_the_cpu(server: Server) -> bool:
    limits = server.resources.limits if server.resources else None
    return str((limits or {}).get("nvidia.com/gpu")) == "0"
