"""The Outputs check: a candidate gives the answers of the user's own config, also when requests share a batch."""

import secrets
from contextlib import suppress
from dataclasses import dataclass, replace

from tritune.api.reasons import Failure, Reason
from tritune.api.verification import Check
from tritune.loadgen.probe.report import Answers, decode_answers, encode
from tritune.loadgen.probe.task import Task
from tritune.search.problem import Candidate
from tritune.tuning.blame import Step, StepFailure
from tritune.tuning.measurement.probing import ProbeError, ProbeTimedOut, run_probe, task_for
from tritune.tuning.measurement.server_session import ServerSession
from tritune.tuning.measurement.warm_up import WarmUp
from tritune.tuning.outputs import comparison
from tritune.tuning.outputs.comparison import Outcome
from tritune.tuning.records.steps import doing
from tritune.tuning.workload import Workload

KEPT_BYTES = 100_000
RARE_FAILURES = 0.1
"""If the baseline fails no larger a share of its requests, the rest are still compared."""


@dataclass(frozen=True)
class OutputComparison:
    check: Check
    from_batch_size: int | None
    """If it failed and batching is the cause, the smallest batch size that showed it."""
    mixed: bool = False
    """Whether different requests were compared in one batch."""


class _Skipped(Failure):
    """The answers could not be had, which the job is warned of."""


class OutputChecker:
    """Keeps the baseline's answers, so there is one for each pass through preflight."""

    def __init__(
        self,
        session: ServerSession,
        workload: Workload,
        warm_up: WarmUp,
        tolerance_percent: float,
        standard: Candidate | None = None,
        seed: int | None = None,
    ) -> None:
        """`standard` is the config whose answers count as right. Default: the baseline.

        Sketches with the same `seed` can be compared with another job's.
        """
        self._standard = workload.problem.baseline if standard is None else standard
        self._session, self._workload, self._warm_up = session, workload, warm_up
        self._tolerance_percent = tolerance_percent
        # Not the job's seed: without this one, a sketch in a log cannot be turned back.
        self._seed = secrets.randbits(63) if seed is None else seed
        self._baseline: list[Answers] = []
        self._candidates: dict[Candidate, list[Answers]] = {}

    def packed(self, candidate: Candidate) -> list[str]:
        """The answers that it last gave, small enough for its trial."""
        heard = self._baseline if candidate == self._standard else self._candidates.get(candidate, [])
        return [encode(each, KEPT_BYTES // len(heard)) for each in heard]

    async def listen_to_the_baseline(self) -> None:
        """While it is loaded. If that fails, `compare` tries again and says why."""
        with suppress(_Skipped):
            self._baseline = await self._of_the_baseline()

    async def compare(self, candidate: Candidate) -> OutputComparison:
        """Leaves the candidate loaded. Raises StepFailure only for what the candidate did."""
        try:
            self._baseline = self._baseline or await self._of_the_baseline()
            answers = self._candidates[candidate] = await self._of_a_candidate(candidate)
        except _Skipped as skipped:
            await self._warm_up.serve(candidate)
            message = f"The winner's answers were not checked. {skipped.message}"
            return OutputComparison(
                Check(name="Outputs", result="Skipped", message=message, reason=skipped.reason), None
            )
        pairs = zip(self._workload.problem.targets, self._baseline, answers, strict=True)
        ties = comparison.NEAR_TIES_OF_AN_LLM if self._workload.engine else comparison.NEAR_TIES
        found = _joined({t.name: comparison.compare(own, new, self._tolerance_percent, ties) for t, own, new in pairs})
        return replace(found, mixed=all(each.mixed for each in answers))

    async def _of_the_baseline(self) -> list[Answers]:
        baseline, workload = self._standard, self._workload
        try:
            await self._warm_up.serve(baseline)
            server = await self._session.server()
            tasks = [task_for("reference", server, workload, baseline, target) for target in workload.problem.targets]
            found = await self._probe(tasks, "Collecting the answers of your own config")
            await self._require_answers(found, [RARE_FAILURES] * len(found))
        except StepFailure as failure:
            message = f"Your own config gave none to compare with. {failure.message}"
            raise _Skipped(failure.reason, message) from failure
        return found

    async def _of_a_candidate(self, candidate: Candidate) -> list[Answers]:
        await self._warm_up.serve_bursts(candidate)
        server, workload = await self._session.server(), self._workload
        tasks = [
            replace(task_for("answers", server, workload, candidate, target), requests=own.requests)
            for target, own in zip(workload.problem.targets, self._baseline, strict=True)
        ]
        found = await self._probe(tasks, "Collecting the answers of the winner")
        await self._require_answers(found, [2 * RARE_FAILURES if own.failed else 0 for own in self._baseline])
        return found

    async def _probe(self, tasks: list[Task], what: str) -> list[Answers]:
        server, seeded = await self._session.server(), [replace(task, seed=self._seed) for task in tasks]
        deadline = max(map(self._deadline, tasks))
        try:
            with doing(what, deadline=deadline):
                return await run_probe(server, self._workload, seeded, decode_answers, deadline=deadline)
        except ProbeTimedOut as error:
            raise await self._session.timed_out("Answering a burst of requests", deadline, Step.MEASURING) from error
        except ProbeError as error:
            if await server.ending():
                raise await self._session.diagnose("", Reason.SERVER_CRASHED, Step.MEASURING) from error
            raise _Skipped(Reason.LOAD_GENERATOR_FAILED, f"The probe could not run. {error}") from error

    async def _require_answers(self, found: list[Answers], may_fail: list[float]) -> None:
        for each, share in zip(found, may_fail, strict=True):
            too_many = each.failed > share * (each.failed + len(each.answers))
            if each.error and (too_many or await (await self._session.server()).ending()):
                raise await self._session.diagnose(each.error, Reason.INFERENCE_FAILED, Step.MEASURING)

    def _deadline(self, task: Task) -> float:
        """Each request is sent alone and then in bursts, which may meet any batch size for the first time."""
        requests = 2 * task.requests + 4 * task.most_instances * (task.batch_limit + 1)
        return self._session.deadlines.answers(requests, task.batch_limit) + 1000 * task.queue_delay


def _joined(outcomes: dict[str, Outcome]) -> OutputComparison:
    failed = {name: outcome for name, outcome in outcomes.items() if outcome.result == "Failed"}
    message = " ".join(
        f"{name!r}: " * (len(outcomes) > 1) + outcome.message for name, outcome in (failed or outcomes).items()
    )
    if failed:
        check = Check(name="Outputs", result="Failed", message=message, reason=Reason.OUTPUT_MISMATCH)
        return OutputComparison(check, min(outcome.from_batch_size or 0 for outcome in failed.values()) or None)
    passed = any(outcome.result == "Passed" for outcome in outcomes.values())
    return OutputComparison(Check(name="Outputs", result="Passed" if passed else "Skipped", message=message), None)
