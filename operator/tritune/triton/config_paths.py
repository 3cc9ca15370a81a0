"""Which file of a model's folder Triton reads as its config."""

import os
import re
from collections.abc import Iterable
from pathlib import Path

DEFAULT = "config.pbtxt"
# getopt takes any start of a flag's name that no other flag shares.
_FLAG = "--model-config-name"
_SHORTEST = "--model-conf"


def config_name(args: Iterable[str] | None) -> str | None:
    """The value of --model-config-name among tritonserver's arguments."""
    name, words = None, iter(args or ())
    for word in words:
        flag, joined, value = word.partition("=")
        if flag.startswith(_SHORTEST) and _FLAG.startswith(flag):
            name = value if joined else next(words, None)
    return name or None


def paths(name: str | None) -> tuple[str, ...]:
    """Inside a model's folder. Triton reads the first that exists, and does not say which."""
    is_inside = name and not re.search(r"(^|/)\.\./|[\0\n]", name)
    return (f"configs/{name}.pbtxt", DEFAULT) if is_inside else (DEFAULT,)


def config_file(folder: Path, name: str | None) -> Path:
    """The one that Triton reads in this model's folder. It need not exist."""
    # Path.exists raises for a name that is too long.
    return next(filter(os.path.exists, (folder / path for path in paths(name))), folder / DEFAULT)


def text_of(file: Path) -> str:
    """With its own line ends."""
    return file.read_bytes().decode(errors="replace")
