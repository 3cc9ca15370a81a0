"""One step of a search, with its record in the trial whatever becomes of it."""

import asyncio
from collections.abc import Sequence
from contextlib import suppress
from functools import partial

from tritune.api.reasons import Failure, Reason
from tritune.api.results import Note
from tritune.api.trial import Measurement, ModelMeasurement, Stage
from tritune.search.problem import Point
from tritune.search.steps import Observation
from tritune.tuning.blame import Blame, Circumstances, Step, StepFailure, blame
from tritune.tuning.measurement.measurer import Measured, Measurer
from tritune.tuning.measurement.overload_guard import measure_at_a_rate
from tritune.tuning.measurement.server_session import ServerSession
from tritune.tuning.measurement.windows import Effort
from tritune.tuning.records.status import now
from tritune.tuning.records.trial_history import TrialHistory
from tritune.tuning.workload import Workload

# A crash of the operator counts as an attempt too, so this leaves room for a few.
MAX_ATTEMPTS = 5
UNDO_SECONDS = 2


class TrialRunner:
    def __init__(self, session: ServerSession, workload: Workload, trials: TrialHistory) -> None:
        self._session, self._workload, self._trials = session, workload, trials
        self.measurer = Measurer(session, workload)

    async def run(self, point: Point, stage: Stage, effort: Effort, history: Sequence[Observation]) -> None:
        """Raises the failures that are not the candidate's."""
        trials, candidate = self._trials, point.candidate
        attempts = trials.attempts(candidate)
        entry = partial(Measurement, index=trials.next_index(), run=trials.run, stage=stage)
        self.measurer.begin(trials.next_index())
        while True:
            try:
                if attempts >= MAX_ATTEMPTS:
                    message = f"The run was cut off {attempts} times while it tried this config, which may be the cause"
                    raise StepFailure(Reason.TOO_MANY_ATTEMPTS, f"{message}.", Step.LOADING)
                await trials.set_attempts(candidate, attempts + 1)
                measured = await self._measure(point, effort, history)
            except Failure as failure:
                is_baseline = candidate == self._workload.problem.baseline
                match blame(failure, Circumstances(is_baseline=is_baseline, server_was_reused=self._session.reused)):
                    case Blame.SERVER:
                        self._session.retire()
                        continue
                    case Blame.CONFIG | Blame.LOAD as fault:
                        failed = entry(
                            time=now(),
                            models=tuple(ModelMeasurement(**traffic.model_dump()) for traffic in point.load),
                            failure=Note(reason=failure.reason, message=failure.message),
                            failure_scope="Config" if fault is Blame.CONFIG else "Load",
                            warnings=(isinstance(failure, StepFailure) and failure.warnings) or None,
                        )
                        return await trials.record(candidate, failed, None)
                    case Blame.CLUSTER:
                        await trials.set_attempts(candidate, attempts)
                    case _:
                        await trials.abandon(candidate, failure)
                raise
            except asyncio.CancelledError:
                # A suspend, an edit or an orderly stop. If this cannot be written in time, the attempt counts.
                with suppress(Exception):
                    await asyncio.wait_for(trials.set_attempts(candidate, attempts), UNDO_SECONDS)
                raise
            facts = (await self._session.server()).facts
            details = vars(measured) | {"warnings": measured.warnings or None}
            # A server whose flags are unknown was running before the job.
            fresh = bool(facts.args) and not self._session.reused
            done = entry(time=now(), fresh_server=fresh, node=facts.node, **details)
            return await trials.record(candidate, done, facts)

    async def _measure(self, point: Point, effort: Effort, history: Sequence[Observation]) -> Measured:
        if point.load[0].request_rate:
            return await measure_at_a_rate(self.measurer, self._workload.problem, point, history, effort)
        return await self.measurer.measure(point, history, effort)
