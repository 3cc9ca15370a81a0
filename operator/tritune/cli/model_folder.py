"""What Triton would refuse in a model's folder on this machine."""

import re
from collections.abc import Iterator
from pathlib import Path

from tritune.api.reasons import Failure, Reason
from tritune.triton.config import ModelConfig

_POINTER_START = b"version https://git-lfs.github.com/spec/"
_POINTER_BYTES = 1024
# Each backend's default.
_MODEL_FILE = re.compile(r"model\.(?:onnx|plan|pt|xml|bin|graphdef|py)")
_PULL = "Run `git lfs pull` in its repository."


def check(folder: Path, config: ModelConfig, version: int | None, field: str) -> list[str]:
    """Raises Failure, and returns warnings. `version` is the one that the job asks for."""
    if config.name not in ("", folder.name):
        message = f"{field}: the config of {folder} is named {config.name!r}. Triton needs the name of its folder."
        raise Failure(Reason.INVALID_CONFIG, message)
    _check_batching(config, f"{field}: in the config of {folder}")
    # It makes the model's files when it is loaded.
    if config.model_repository_agents.agents:
        return []
    served = _served_versions(folder, config, field)
    if version is not None and version not in served:
        message = f"{field}.version: Triton would serve version {', '.join(map(str, served))} of {folder}"
        raise Failure(Reason.VERSION_MISSING, f"{message}. Correct it, or the config's version_policy.")
    pointers = [file for number in served for file in _pointers(folder / str(number))]
    for file in pointers:
        name = config.default_model_filename
        if file.parent.parent == folder and (file.name == name if name else _MODEL_FILE.fullmatch(file.name)):
            raise Failure(Reason.MODEL_LOAD_FAILED, f"{field}: {file} is a Git LFS pointer, not the model. {_PULL}")
    return [
        f"{field}: {file} is a Git LFS pointer, which fails if the model reads it. {_PULL}" for file in pointers[:3]
    ]


def _check_batching(config: ModelConfig, place: str) -> None:
    if config.max_batch_size < 0:
        raise Failure(Reason.INVALID_CONFIG, f"{place}, max_batch_size is negative. Use 0 for no batching.")
    # With 0, a backend may fill in another.
    preferred = max(config.dynamic_batching.preferred_batch_size, default=0)
    if 0 < config.max_batch_size < preferred:
        message = f"{place}, the preferred batch size {preferred} is above max_batch_size. Lower it."
        raise Failure(Reason.INVALID_CONFIG, message)


def _served_versions(folder: Path, config: ModelConfig, field: str) -> list[int]:
    # Triton passes over a name that starts with 0, unless it is 0.
    names = (entry.name for entry in folder.iterdir() if entry.is_dir())
    present = sorted(int(name) for name in names if re.fullmatch(r"0|[1-9][0-9]{0,17}", name))
    match config.version_policy.WhichOneof("policy_choice"):
        case "all":
            served = present
        case "specific":
            served = [number for number in present if number in config.version_policy.specific.versions]
        case _:
            served = present[-max(config.version_policy.latest.num_versions, 1) :]
    if not served:
        fix = (
            "Correct its version_policy."
            if present
            else "Put its files in 1/. An ensemble needs that too, though empty."
        )
        raise Failure(Reason.VERSION_MISSING, f"{field}: {folder} has no version to load. {fix}")
    return served


def _pointers(folder: Path) -> Iterator[Path]:
    for file in sorted(folder.rglob("*")):
        if file.is_file() and file.stat().st_size < _POINTER_BYTES and file.read_bytes().startswith(_POINTER_START):
            yield file
