"""What the stages of one search share."""

import asyncio
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial

from tritune.api.goals import CheckName
from tritune.api.job import ProfileJob
from tritune.api.reasons import Reason
from tritune.api.spec import Model
from tritune.api.trial import AFTER_THE_VERDICT, Measurement, Stage
from tritune.search import evidence, space
from tritune.search.driver import next_step
from tritune.search.problem import Candidate, Load, Point
from tritune.search.steps import Estimate, Observation, Step, Verdict
from tritune.tuning.budget import Meter
from tritune.tuning.gate import GateReference
from tritune.tuning.measurement.measurer import Measurer
from tritune.tuning.measurement.server_session import ServerSession
from tritune.tuning.measurement.trial_runner import TrialRunner
from tritune.tuning.measurement.windows import Effort
from tritune.tuning.outputs.checker import OutputChecker, Reports
from tritune.tuning.published import Published
from tritune.tuning.records.observations import load_of
from tritune.tuning.records.priors import observations_of
from tritune.tuning.records.progress import SearchProgress
from tritune.tuning.records.results import Findings, measured_point, rejections, settings_in_words
from tritune.tuning.records.steps import doing
from tritune.tuning.records.trial_history import TrialHistory
from tritune.tuning.runtime import Store
from tritune.tuning.workload import Workload

TOP_CONFIGS = 5
CURVE_POINTS = 12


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
    reference: GateReference | None
    # From preflight on:
    published: Published | None = None
    """Set if the config that is checked is a published winner."""
    workload: Workload = field(init=False)
    trials: TrialHistory = field(init=False)
    runner: TrialRunner = field(init=False)
    measurer: Measurer = field(init=False)
    outputs: OutputChecker = field(init=False)
    # Once the search has ended:
    verdict: Verdict = field(init=False)
    findings: Findings = field(init=False)
    _decided: tuple[list[Observation], int, Step] | None = None

    @property
    def winner(self) -> Estimate:
        """For the stages after `conclude`, which has made sure that there is one."""
        assert self.verdict.best
        return self.verdict.best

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
        if self._decided and self._decided[:2] == (history, remaining):
            return self._decided[2]
        priors = observations_of(self.trials.priors)
        with doing("Choosing what to measure next"):
            top = await asyncio.to_thread(evidence.top, problem, history, TOP_CONFIGS)
            curve = await asyncio.to_thread(evidence.curve, problem, history, CURVE_POINTS)
            step = await asyncio.to_thread(next_step, problem, history, remaining=remaining, priors=priors)
        self._decided = history, remaining, step
        self.record_spending()
        self.progress.record(
            top=tuple(measured_point(seen, self.workload, self.trials) for seen in top) or None,
            curve=tuple(measured_point(seen, self.workload, self.trials) for seen in curve) or None,
            rejected=tuple(rejections(self.trials)) or None,
            failed=sum(seen.failed is not None for seen in history) or None,
        )
        return step

    async def measure(
        self,
        point: Point,
        stage: Stage,
        effort: Effort = Effort.SEARCH,
        *,
        also_known: Sequence[Observation] = (),
        check: CheckName | None = None,
        soak: float = 0,
    ) -> None:
        """Adds a measurement, or its failure, to the candidate's trial."""
        # The loads of Sharing may mix rates with a concurrency, and their rates are given.
        is_probed_first = point.load[0].request_rate and stage != "Sharing"
        measure = self.measurer.measure_at_a_rate if is_probed_first else self.measurer.measure
        work = partial(measure, point, [*self.trials.history(), *also_known], effort, soak)
        self.measurer.sender.begin(self.trials.next_index())
        is_own = point.candidate == self.workload.problem.baseline
        with doing(f"Trying {'your own config' if is_own else settings_in_words(point.candidate)}"):
            await self.runner.run(point, stage, check, work)
        self.record_spending()
        if stage not in AFTER_THE_VERDICT:
            await self._see_if_the_baseline_fails_too(point.candidate)

    async def ensure(self, point: Point, stage: Stage, effort: Effort = Effort.SEARCH, soak: float = 0) -> Measurement:
        """This run's measurement of the point for the stage. It is taken unless it is stored already."""
        while not (stored := [entry for entry in self.trials.at(point) if entry.stage == stage]):
            await self.measure(point, stage, effort, soak=soak)
        return stored[0]

    async def stress(self, point: Point) -> Measurement:
        """Sends the load for a moment, once in a run, only to see whether a request fails."""
        while not (stored := [entry for entry in self.trials.at(point) if entry.check == "Overload"]):
            await self.runner.run(point, "Verify", "Overload", partial(self.measurer.stress, point))
            await self._see_if_the_baseline_fails_too(point.candidate)
        return stored[0]

    async def keep_answers(self, candidate: Candidate, heard: Reports) -> None:
        if self.job.spec.verification.keep_answers:
            await self.trials.record_answers(candidate, self.outputs.sealed(heard))

    def is_ruled_out(self, candidate: Candidate) -> bool:
        return any(seen.failed == "config" and seen.point.candidate == candidate for seen in self.trials.history())

    def baseline_under(self, load: Load) -> Point:
        """The user's own config under this load, with requests no larger than it accepts."""
        problem, accepted = self.workload.problem, []
        for target, traffic in zip(problem.targets, load, strict=True):
            largest = max(space.client_batch_sizes(target, problem.baseline), default=1)
            accepted.append(traffic.model_copy(update={"client_batch_size": min(traffic.client_batch_size, largest)}))
        return Point(problem.baseline, tuple(accepted))

    async def _see_if_the_baseline_fails_too(self, candidate: Candidate) -> None:
        """A failure under load rules a config out, unless the user's own config fails under that load as well."""
        last = self.trials.of(candidate)[-1]
        if last.failure_scope != "Load" or not self.trials.observations().rules_out_the_config(candidate, last):
            return
        own = self.baseline_under(load_of(last))
        withstood = (load_of(entry) for entry in self.trials.of(own.candidate) if not entry.failure)
        is_known = any(space.is_at_least(load, own.load) for load in withstood if not load[0].arrivals)
        if not (own.load[0].request_rate or is_known):
            await self.stress(own)
