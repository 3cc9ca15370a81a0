"""A job's checkpoint as files: the same resources that a cluster would hold."""

import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TypeVar

from pydantic import ValidationError

from tritune.api.job import ProfileJob
from tritune.api.part import Part
from tritune.api.reasons import Reason
from tritune.api.status import Status
from tritune.api.trial import ProfileTrial

Resource = TypeVar("Resource", bound=Part)
Listener = Callable[[str, bool], None]
"""Is told a line of progress, and whether it is a warning."""


class CheckpointError(Exception):
    """The checkpoint cannot be used. The message names the cause and the fix."""


class FileStore:
    def __init__(self, folder: Path, job: ProfileJob, say: Listener, measured: Callable[[ProfileTrial], None]) -> None:
        self._folder, self._job, self._say, self._measured = folder, job, say, measured
        self._counts: dict[str, int] = {}

    def last_job(self) -> ProfileJob | None:
        path = self._folder / "job.json"
        return _read(ProfileJob, path) if path.exists() else None

    async def trials(self) -> Sequence[ProfileTrial]:
        trials = [_read(ProfileTrial, path) for path in sorted(self._folder.glob("trials/*.json"))]
        self._counts = {trial.metadata.name: len(trial.status.measurements) for trial in trials}
        return trials

    async def trial_names(self) -> set[str]:
        return {path.stem for path in self._folder.glob("trials/*.json")}

    async def save_trial(self, trial: ProfileTrial) -> None:
        name, count = trial.metadata.name, len(trial.status.measurements)
        _write(self._folder / "trials" / f"{name}.json", _json(trial))
        if count > self._counts.get(name, 0):
            self._counts[name] = count
            self._measured(trial)

    async def save_status(self, status: Status) -> None:
        _write(self._folder / "job.json", _json(self._job.model_copy(update={"status": status})))

    async def publish(self, configs: Mapping[str, str]) -> None:
        files = {self._folder / "best" / f"{model}.pbtxt": text for model, text in configs.items()}
        for path, text in files.items():
            _write(path, text)
        for stale in set(self._folder.glob("best/*.pbtxt")) - set(files):
            stale.unlink()

    async def announce(self, reason: Reason, message: str, *, warning: bool = False) -> None:
        self._say(f"{reason}: {message}", warning)


def _json(resource: Part) -> str:
    return resource.model_dump_json(indent=2, exclude_none=True) + "\n"


def _read(kind: type[Resource], path: Path) -> Resource:
    try:
        return kind.model_validate_json(path.read_bytes())
    except ValidationError as error:
        raise CheckpointError(
            f"{path} is damaged, or from a later tritune ({error.errors()[0]['msg']}). Upgrade, or delete that file."
        ) from error


def _write(path: Path, text: str) -> None:
    """The old file stays whole until the new one is."""
    partial = path.with_suffix(".partial")
    path.parent.mkdir(exist_ok=True)
    with partial.open("w", encoding="utf-8") as file:
        file.write(text)
        file.flush()
        os.fsync(file.fileno())
    partial.replace(path)
