"""What the stages of one search share."""

import asyncio
from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import Enum, auto

from tritune.api.job import ProfileJob
from tritune.api.reasons import Reason
from tritune.api.spec import Model
from tritune.search import ranking
from tritune.search.driver import next_step
from tritune.search.steps import Observation, Step, Verdict
from tritune.tuning.budget import Meter
from tritune.tuning.gate import Reference
from tritune.tuning.measurement.server_session import ServerSession
from tritune.tuning.measurement.trial_runner import TrialRunner
from tritune.tuning.records import results
from tritune.tuning.records.progress import SearchProgress
from tritune.tuning.records.results import Findings
from tritune.tuning.records.trial_history import TrialHistory
from tritune.tuning.runtime import Store
from tritune.tuning.workload import Workload

TOP_CONFIGS = 5
CURVE_POINTS = 12


class Next(Enum):
    """Where a run goes after a stage."""

    STAGE = auto()
    SEARCH = auto()
    """Back to the search, since what it rested on has changed."""
    END = auto()


@dataclass
class Context:
    """For one model, or for all colocated ones."""

    job: ProfileJob
    models: Mapping[str, Model]
    """By their place in the job."""
    run: int
    store: Store
    progress: SearchProgress
    meter: Meter
    session: ServerSession
    reference: Reference | None
    # From preflight on:
    workload: Workload = field(init=False)
    trials: TrialHistory = field(init=False)
    runner: TrialRunner = field(init=False)
    # Once the search has ended:
    verdict: Verdict = field(init=False)
    findings: Findings = field(init=False)
    _decided: tuple[list[Observation], bool, Step] | None = None

    @property
    def searched(self) -> int:
        """The measurements that count against the budget."""
        return sum(entry.stage == "Search" for _, entry in self.trials.of_this_run())

    async def announce(self, stage: Reason, message: str) -> None:
        self.record_spending()
        await self.progress.enter(stage, message)

    def record_spending(self) -> None:
        self.progress.record(spent=self.meter.spent(len(self.trials.of_this_run())))

    async def next_step(self) -> Step:
        """What the search wants now. It computes off the event loop, and once for each state of the trials."""
        await self.trials.forget_deleted()
        problem, history, remaining = self.workload.problem, self.trials.history(), self.meter.remaining(self.searched)
        if self._decided and self._decided[:2] == (history, remaining > 0):
            return self._decided[2]
        top, curve, step = await asyncio.to_thread(
            lambda: (
                ranking.top(problem, history, TOP_CONFIGS),
                ranking.curve(problem, history, CURVE_POINTS),
                next_step(problem, history, remaining=remaining),
            )
        )
        self._decided = history, remaining > 0, step
        self.record_spending()
        self.progress.record(
            top=results.points(top, self.workload, self.trials),
            curve=results.points(curve, self.workload, self.trials),
            failed=sum(seen.failed is not None for seen in history) or None,
        )
        return step
