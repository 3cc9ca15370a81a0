"""The Store in memory."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from benchmarks.simulated.faults import Faults, StoreUnavailable
from tritune.api.job import ProfileJob
from tritune.api.reasons import Reason
from tritune.api.status import Status
from tritune.api.trial import Measurement, ProfileTrial
from tritune.tuning.runtime import ConfigMaps


@dataclass
class MemoryStore:
    faults: Faults = field(default_factory=Faults)
    status: Status = field(default_factory=Status)
    saved: dict[str, ProfileTrial] = field(default_factory=dict)
    published: Mapping[str, str] = field(default_factory=dict)
    events: list[tuple[Reason, str]] = field(default_factory=list)
    others: dict[str, ProfileJob] = field(default_factory=dict)
    others_trials: dict[str, Sequence[ProfileTrial]] = field(default_factory=dict)

    def measurements(self) -> list[Measurement]:
        found = (entry for trial in self.saved.values() for entry in trial.status.measurements)
        return sorted(found, key=lambda entry: entry.index)

    async def trials(self) -> Sequence[ProfileTrial]:
        await self._call("trials")
        return list(self.saved.values())

    async def trials_of(self, other: ProfileJob) -> Sequence[ProfileTrial]:
        await self._call("trials_of")
        return self.others_trials.get(other.metadata.name, ())

    async def trial_names(self) -> set[str]:
        await self._call("trial_names")
        return set(self.saved)

    async def save_trial(self, trial: ProfileTrial) -> None:
        await self._call("save_trial")
        self.saved[trial.metadata.name] = trial

    async def save_status(self, status: Status) -> None:
        await self._call("save_status")
        self.status = status

    async def publish(self, configs: Mapping[str, str]) -> ConfigMaps:
        await self._call("publish")
        self.published = configs
        return ConfigMaps("best")

    async def other_job(self, name: str) -> ProfileJob | None:
        await self._call("other_job")
        return self.others.get(name)

    async def announce(self, reason: Reason, message: str, *, warning: bool = False) -> None:
        self.events.append((reason, message))

    async def _call(self, name: str) -> None:
        await self.faults.at(name, StoreUnavailable(name))
