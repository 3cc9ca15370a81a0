"""What every report is made from."""

from dataclasses import dataclass

from tritune.api.job import ProfileJob
from tritune.api.trial import ProfileTrial


class NothingToReport(Exception):
    """The job does not hold what was asked for. The message says why, and what to do."""


@dataclass(frozen=True)
class Record:
    """A job with its trials, in any order. Trials that its current run does not rest on may be among them."""

    job: ProfileJob
    trials: tuple[ProfileTrial, ...]
