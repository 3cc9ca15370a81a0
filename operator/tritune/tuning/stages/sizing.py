"""The last stage of a search that is asked for a capacity: what the winner and the baseline sustain."""

from collections.abc import Awaitable, Callable, Iterable, Sequence

from tritune.api.goals import Capacity
from tritune.api.reasons import Reason
from tritune.api.results import Note
from tritune.api.status import CapacityResult, ModelResult
from tritune.search.capacity.sizing import Size, Sized, Sizing
from tritune.search.problem import Candidate, Point
from tritune.tuning.capacity import replicas
from tritune.tuning.measurement.trial_runner import Taker
from tritune.tuning.measurement.windows import Effort
from tritune.tuning.records import results
from tritune.tuning.records.results import Findings
from tritune.tuning.records.trial_history import Ledger
from tritune.tuning.workload import Subject


class Sizer:
    def __init__(
        self,
        subject: Subject,
        ledger: Ledger,
        taker: Taker,
        asked: Sequence[Capacity],
        *,
        announce: Callable[[], Awaitable[None]],
        warn: Callable[[Iterable[Note]], Awaitable[None]],
    ) -> None:
        """`asked` has one for each target. `announce` is called before each measurement."""
        self._subject, self._ledger, self._taker, self._asked = subject, ledger, taker, asked
        self._announce, self._warn = announce, warn

    async def size(self, findings: Findings, winner: Candidate) -> Findings:
        own = self._subject.problem.baseline
        plans = {candidate: await self._plans(candidate) for candidate in dict.fromkeys((winner, own))}
        if plans[winner] is None:
            message = f"No rate of Poisson arrivals keeps the latency limits of {', '.join(self._subject.callers)}."
            await self._warn([Note(reason=Reason.NO_CAPACITY, message=message)])
        # A baseline that did not achieve a fixed rate has no figures, yet sustains a lower one.
        baseline = _with(findings.baseline or results.of_configs(own, self._subject, self._ledger), plans[own])
        best = []
        for after, before, asked in zip(_with(findings.best, plans[winner]), baseline, self._asked, strict=True):
            words = replicas.in_words(after, None if winner == own else before, asked)
            best.append(after.model_copy(update={"message": f"{after.message} {words}"}))
        return Findings(tuple(best), baseline)

    async def _plans(self, candidate: Candidate) -> list[CapacityResult] | None:
        sized = await self._settle(candidate)
        # The server may sustain more than perf_analyzer could send.
        if sized.above and sized.above.failed:
            await self._warn(self._doubts(sized.above.point))
        if sized.sustained is None:
            return None
        await self._warn(self._doubts(sized.sustained.point))
        return replicas.plan(sized.sustained, self._asked, gpus=max(1, self._subject.problem.gpus))

    def _doubts(self, point: Point) -> Sequence[Note]:
        """Of its last reading."""
        rates = [traffic.request_rate for traffic in point.load]
        readings = [
            entry
            for candidate, entry in self._ledger.of_this_run()
            if candidate == point.candidate and [model.request_rate for model in entry.models] == rates
        ]
        return readings[-1].warnings or ()

    async def _settle(self, candidate: Candidate) -> Sized:
        history = self._ledger.history()
        sizing = Sizing(self._subject.problem, candidate, [own.target_rate for own in self._asked], history)
        while True:
            sizings = [seen for seen in self._ledger.capacity_history() if seen.point.candidate == candidate]
            if not isinstance(step := sizing.next_step(sizings), Size):
                return step
            await self._announce()
            effort = Effort.SETTLE if step.long else Effort.SEARCH
            await self._taker.take(step.point, "Capacity", effort, [*history, *sizings])


def _with(models: Sequence[ModelResult], plans: Sequence[CapacityResult] | None) -> tuple[ModelResult, ...]:
    if plans is None:
        return tuple(models)
    return tuple(model.model_copy(update={"capacity": plan}) for model, plan in zip(models, plans, strict=True))
