"""A model's folder, as far as it can travel through Triton's load API.

The files that are sent replace the whole folder, so an engine's file cannot be sent alone. The repository itself is
never written to.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

MOST_BYTES_LOCALLY = 256 * 2**20
MOST_BYTES_ON_A_CLUSTER = 4 * 2**20
"""They reach the operator through a pod's log."""


@dataclass(frozen=True)
class ModelFolder:
    files: Mapping[str, bytes] = field(default_factory=dict)
    """By their path in the folder."""
    left_out: tuple[str, ...] = ()
    """Those that did not fit, such as weights."""
    is_changed: bool = False
    """Whether it differs from the repository's."""

    def with_files(self, files: Mapping[str, bytes]) -> "ModelFolder":
        return ModelFolder({**self.files, **files}, self.left_out, is_changed=True)


def is_sent(path: str) -> bool:
    """The config is sent by itself."""
    return path != "config.pbtxt" and not path.startswith("configs/") and "__pycache__" not in path.split("/")


def read(folder: Path, found: Iterable[Path]) -> ModelFolder:
    """The smallest files first. Raises OSError."""
    files, left_out, room = {}, [], MOST_BYTES_LOCALLY
    for size, file in sorted((file.stat().st_size, file) for file in found):
        if is_sent(path := file.relative_to(folder).as_posix()):
            if (room := room - size) >= 0:
                files[path] = file.read_bytes()
            else:
                left_out.append(path)
    return ModelFolder(files, tuple(left_out))
