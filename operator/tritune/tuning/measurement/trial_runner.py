"""One step of a search on the bench, with its record in the ledger whatever becomes of it."""

import asyncio
from collections.abc import Sequence
from contextlib import suppress
from functools import partial

from tritune.api.reasons import Failure, Reason
from tritune.api.results import Note
from tritune.api.trial import Measurement, ModelMeasurement, Stage
from tritune.search.problem import Point
from tritune.search.steps import Observation
from tritune.tuning.measurement.backlog import FellBehind
from tritune.tuning.measurement.measurer import Measurer, Taken
from tritune.tuning.measurement.overload_guard import measure_at_a_rate
from tritune.tuning.measurement.server_session import Bench, CandidateFailure
from tritune.tuning.measurement.windows import Effort
from tritune.tuning.records.status import now
from tritune.tuning.records.trial_history import Ledger
from tritune.tuning.runtime import Interrupted
from tritune.tuning.workload import Subject

# A crash of the operator counts as an attempt too, so this leaves room for a few.
MAX_ATTEMPTS = 5
UNDO_SECONDS = 2


class Taker:
    def __init__(self, bench: Bench, subject: Subject, ledger: Ledger, *, run: int) -> None:
        self._bench, self._subject, self._ledger, self._run = bench, subject, ledger, run

    async def take(self, point: Point, stage: Stage, effort: Effort, history: Sequence[Observation]) -> None:
        ledger, candidate = self._ledger, point.candidate
        attempts = ledger.attempts(candidate)
        entry = partial(Measurement, index=ledger.next_index(), run=self._run, stage=stage)
        try:
            if attempts >= MAX_ATTEMPTS:
                message = f"The run was cut off {attempts} times while it tried this config, which may be the cause."
                raise CandidateFailure(Failure(Reason.TOO_MANY_ATTEMPTS, message), "Config")
            await ledger.set_attempts(candidate, attempts + 1)
            taken = await self._measure_fairly(point, effort, history)
        except CandidateFailure as failure:
            warnings = failure.warnings if isinstance(failure, FellBehind) else ()
            if not isinstance(failure, FellBehind):
                await self._bench.release()
            load = tuple(ModelMeasurement(**traffic.model_dump()) for traffic in point.load)
            note = Note(reason=failure.reason, message=failure.message)
            failed = entry(
                time=now(), models=load, failure=note, failure_scope=failure.scope, warnings=warnings or None
            )
            await ledger.record(candidate, failed, None)
        except Interrupted:
            await ledger.set_attempts(candidate, attempts)
            raise
        except asyncio.CancelledError:
            # A suspend, an edit or an orderly stop. If this cannot be written in time, the attempt counts.
            with suppress(Exception):
                await asyncio.wait_for(ledger.set_attempts(candidate, attempts), UNDO_SECONDS)
            raise
        except Failure as failure:
            await ledger.abandon(candidate, failure)
            raise
        else:
            facts = (await self._bench.hold()).facts
            details = vars(taken) | {"warnings": taken.warnings or None}
            # A server whose flags are unknown was running before the job.
            fresh = bool(facts.args) and not self._bench.reused
            await ledger.record(candidate, entry(time=now(), fresh_server=fresh, node=facts.node, **details), facts)

    async def _measure_fairly(self, point: Point, effort: Effort, history: Sequence[Observation]) -> Taken:
        try:
            return await self._measure(point, effort, history)
        except CandidateFailure as failure:
            # An earlier config may have left the server short of memory.
            if not self._bench.reused or isinstance(failure, FellBehind):
                raise
            await self._bench.release()
            return await self._measure(point, effort, history)

    async def _measure(self, point: Point, effort: Effort, history: Sequence[Observation]) -> Taken:
        measurer = Measurer(self._bench, self._subject)
        if point.load[0].request_rate:
            return await measure_at_a_rate(measurer, self._subject.problem, point, history, effort)
        return await measurer.measure(point, history, effort)
