"""Tuning one model, or all colocated ones: preflight, baseline, search, confirm, gate and size."""

import asyncio
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial

from tritune.api.job import ProfileJob
from tritune.api.metrics import to_figures
from tritune.api.reasons import Failure, Reason
from tritune.api.results import Note
from tritune.api.spec import Model
from tritune.api.status import Outcome
from tritune.search import ranking
from tritune.search.driver import next_step
from tritune.search.steps import Confirm, Measure, Observation, Verdict
from tritune.triton.figures import Activity
from tritune.tuning.budget import Meter
from tritune.tuning.gate import Reference
from tritune.tuning.measurement.measurer import Measurer
from tritune.tuning.measurement.quality_checks import idle_doubts
from tritune.tuning.measurement.server_session import Bench, CandidateFailure
from tritune.tuning.measurement.trial_runner import Taker
from tritune.tuning.measurement.windows import Effort
from tritune.tuning.preflight import planning
from tritune.tuning.records import results
from tritune.tuning.records.progress import Progress
from tritune.tuning.records.results import Findings
from tritune.tuning.records.trial_history import Ledger
from tritune.tuning.runtime import Interrupted, Runtime, Store
from tritune.tuning.stages.sizing import Sizer
from tritune.tuning.workload import Subject

TOP_CONFIGS = 5
CURVE_POINTS = 12
LONGEST_BACKOFF = 300


def label_of(models: Mapping[str, Model]) -> str:
    return ",".join(model.name for model in models.values())


class Tuner:
    def __init__(
        self,
        job: ProfileJob,
        models: Mapping[str, Model],
        *,
        run: int,
        runtime: Runtime,
        store: Store,
        progress: Progress,
        reference: Reference | None = None,
    ) -> None:
        """`models` are by their place in the job."""
        self._job, self._models, self._run, self._store, self._progress = job, models, run, store, progress
        self._label, self._reference = label_of(models), reference
        shares = 1 if job.spec.colocate else len(job.spec.models)
        self._meter = Meter(job.spec.search, shares, progress.search(self._label).spent)
        self._warn = partial(progress.warn, self._label)
        self._wait = partial(progress.wait, self._label)
        self._bench = Bench(runtime, job.spec, self._meter, wait=self._wait, warn=self._warn)
        self._interruptions = 0

    async def tune(self) -> Findings:
        try:
            planning.check_spec(self._job.spec, self._models)
            while True:
                try:
                    return await self._search(await self._preflight())
                except Interrupted as interruption:
                    await self._back_off(interruption)
        except Failure as failure:
            return results.of_failure((model.name for model in self._models.values()), failure)
        finally:
            await self._bench.release()
            measurements = self._progress.search(self._label).spent.measurements
            self._progress.record(self._label, spent=self._meter.spent(measurements))
            self._progress.leave(self._label)

    async def _preflight(self) -> Subject:
        held = await self._bench.hold()
        await self._progress.enter(self._label, Reason.PREFLIGHT, f"Loading {self._label} and checking its inputs.")
        self._progress.record(self._label, server=held.facts)
        if held.facts.gpus:
            _, observed = await held.server.observe((), deadline=self._bench.timeout, need_host_memory=False)
            idle = Activity(observed.samples).of_server()
            self._progress.record(self._label, idle=to_figures(idle) or None)
            await self._warn(idle_doubts(idle))
        subject, notes = await planning.study(self._bench, self._job.spec, self._models)
        await self._warn(notes)
        try:
            await Measurer(self._bench, subject).warm(subject.problem.baseline)
        except CandidateFailure as failure:
            raise self._blame_inputs(failure) from failure
        if self._reference is None:
            return subject
        return replace(subject, problem=replace(subject.problem, pass_mark=self._reference.pass_mark(subject.problem)))

    async def _search(self, subject: Subject) -> Findings:
        ledger = Ledger(self._store, await self._store.trials(), subject, job=self._job.metadata.name, run=self._run)
        taker, confirming = Taker(self._bench, subject, ledger, run=self._run), False
        while True:
            await ledger.forget_deleted()
            history = ledger.history()
            searched = sum(entry.stage == "Search" for _, entry in ledger.of_this_run())
            remaining = self._meter.remaining(searched)
            step = await asyncio.to_thread(self._decide, subject, ledger, history, remaining)
            if isinstance(step, Verdict):
                await self._bench.release()
                findings = await self._conclude(step, subject, ledger, self._meter.reached(searched))
                return await self._finish(step, findings, subject, ledger, taker)
            await self._announce(step, subject, history)
            if isinstance(step, Confirm) and not confirming:
                confirming = True
                await self._bench.release()
            if isinstance(step, Confirm):
                await taker.take(step.point, "Confirm", Effort.to_confirm(step.point), history)
            else:
                await taker.take(step.point, "Search", Effort.SEARCH, history)
            self._interruptions = 0

    def _decide(
        self, subject: Subject, ledger: Ledger, history: Sequence[Observation], remaining: int
    ) -> Measure | Confirm | Verdict:
        """Brings the summary up to date and picks the next step. Both compute, so they stay off the event loop."""
        self._progress.record(
            self._label,
            spent=self._meter.spent(len(ledger.of_this_run())),
            top=results.points(ranking.top(subject.problem, history, TOP_CONFIGS), subject, ledger),
            curve=results.points(ranking.curve(subject.problem, history, CURVE_POINTS), subject, ledger),
            failed=sum(seen.failed is not None for seen in history) or None,
        )
        return next_step(subject.problem, history, remaining=remaining)

    async def _announce(self, step: Measure | Confirm, subject: Subject, history: Sequence[Observation]) -> None:
        if any(seen.confirming for seen in history) or isinstance(step, Confirm):
            stage, message = Reason.CONFIRMING, f"Measuring the winner and the baseline of {self._label} again."
        elif all(point.candidate == subject.problem.baseline for point in (step.point, *(s.point for s in history))):
            stage, message = Reason.BASELINE, f"Measuring {self._label} with its own config."
        else:
            stage, message = Reason.SEARCHING, f"Trying other configs for {self._label}."
        await self._progress.enter(self._label, stage, message)

    async def _finish(
        self, verdict: Verdict, findings: Findings, subject: Subject, ledger: Ledger, taker: Taker
    ) -> Findings:
        """The gate, then the capacity. Neither is for a result that is not published."""
        if verdict.best is None or verdict.outcome is Outcome.CONSTRAINTS_NOT_MET:
            return findings
        gate = self._reference and self._reference.judge(subject.problem, verdict.best.readings)
        self._progress.record(self._label, gate=gate)
        if gate and not gate.passed:
            return results.regressed(findings, gate)
        if not (asked := list(filter(None, map(self._job.spec.capacity_of, self._models.values())))):
            return findings

        async def announce() -> None:
            self._progress.record(self._label, spent=self._meter.spent(len(ledger.of_this_run())))
            await self._progress.enter(self._label, Reason.SIZING, f"Measuring the rate that {self._label} sustains.")

        sizer = Sizer(subject, ledger, taker, asked, announce=announce, warn=self._warn)
        findings = await sizer.size(findings, verdict.best.point.candidate)
        self._progress.record(self._label, spent=self._meter.spent(len(ledger.of_this_run())))
        return findings

    async def _conclude(self, verdict: Verdict, subject: Subject, ledger: Ledger, cap: Note | None) -> Findings:
        await ledger.close(verdict.pruned)
        stopped = cap if cap and verdict.stopped.reason == Reason.BUDGET_SPENT else verdict.stopped
        pruned = sum(len(entry.loads) for entry in verdict.pruned) or None
        self._progress.record(self._label, stopped=stopped, pruned=pruned)
        if verdict.best is None:
            failure = ledger.last_failure() or Note(reason=Reason.INTERNAL_ERROR, message=verdict.message)
            raise Failure(Reason(failure.reason), f"Nothing could be measured. {failure.message}")
        published = [estimate.point.candidate for estimate in (verdict.best, verdict.baseline) if estimate]
        doubts = {
            note.reason: note
            for candidate, entry in ledger.of_this_run()
            if entry.stage == "Confirm" and candidate in published
            for note in entry.warnings or ()
        }
        await self._warn([*([stopped] if stopped is cap else []), *verdict.warnings, *doubts.values()])
        return results.of_verdict(verdict, verdict.best, subject, ledger)

    async def _back_off(self, interruption: Interrupted) -> None:
        await self._bench.release()
        seconds = min(2**self._interruptions, LONGEST_BACKOFF)
        self._interruptions += 1
        await self._wait(Note(reason=Reason.INTERRUPTED, message=f"{interruption} Trying again in {seconds} s."))
        await asyncio.sleep(seconds)
        await self._wait(None)

    def _blame_inputs(self, failure: Failure) -> Failure:
        """The user's own config failed its first requests, so what was sent is the likely cause."""
        if failure.reason is not Reason.INFERENCE_FAILED:
            return failure
        fields = " or ".join(f"{field}.inputs" for field in self._models)
        fix = f"Give values that it accepts in {fields}: a shape, and one of constant, range, text or file."
        return Failure(Reason.INPUT_REJECTED, f"{self._label} refused its first requests. {failure.message}\n{fix}")
