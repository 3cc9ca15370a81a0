"""From a Model Analyzer config to a ProfileJob."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any


class Refusal(Exception):
    """The file cannot be converted. The message has each problem on a line of its own, led by the key's path."""


@dataclass(frozen=True)
class Remote:
    """A Triton that is already running. `grpc` and `http` are host:port, and `metrics` is a whole URL."""

    grpc: str
    http: str
    metrics: str


@dataclass(frozen=True)
class Conversion:
    """A ProfileJob whose paths are relative to the file's folder, and what only `tritune run` can use."""

    manifest: dict[str, Any]
    warnings: tuple[str, ...] = ()
    tritonserver: Path | None = None
    perf_analyzer: Path | None = None
    remote: Remote | None = None
    checkpoint_dir: Path | None = None
    export_dir: Path | None = None


def is_analyzer_config(document: dict[Any, Any]) -> bool:
    return "kind" not in document and bool({"model_repository", "profile_models", "model_names"} & document.keys())


def convert(document: dict[Any, Any], *, home: Path, name: str) -> Conversion:
    """`home` is the file's folder, and `name` any text to make the job's name from, such as the file's stem."""
    raise Refusal("Model Analyzer's config files cannot be read yet.")
