"""Keeping out of every figure what a backend pays once for each batch size, as cuDNN and TensorRT do."""

from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, replace

from tritune.api.reasons import Reason
from tritune.api.results import Note, Traffic
from tritune.loadgen.probe.report import Warming, decode_warming
from tritune.loadgen.probe.task import Task
from tritune.search.problem import Candidate, Point
from tritune.tuning.measurement.probing import ProbeError, ProbeTimedOut, run_probe, task_for
from tritune.tuning.measurement.server_session import ServerSession
from tritune.tuning.measurement.windows import warming_concurrency
from tritune.tuning.records.steps import doing
from tritune.tuning.workload import Workload

SLOW_FIRST_REQUEST = 1.0
# A model whose batches cannot be steered or counted is not asked for ever.
MOST_LOOKS = 3
MOST_WARMING_REQUESTS = 512


@dataclass
class _Known:
    """Of one model on one kind of device."""

    size_cost: float | None = None
    looks: int = 0


class WarmUp:
    """Finds out once whether a model has that cost, and only then warms every size after each load."""

    def __init__(self, session: ServerSession, workload: Workload, send: Callable[[Point], Awaitable[float]]) -> None:
        """`send` has the load generator send a load for a moment, and returns how long the answers took."""
        self._session, self._workload, self._send = session, workload, send
        self._known: dict[tuple[str, ...], _Known] = {}
        self._first_requests: dict[str, float] = {}
        self._sizes: dict[str, Warming] = {}
        self._warning: Note | None = None
        self._harmed: set[Candidate] = set()

    async def prepare(self, point: Point) -> None:
        """Has the server serve its config, warm for its load."""
        await self.serve(point.candidate)

    async def serve(self, candidate: Candidate) -> None:
        """Has the server serve it, with every instance past its first request."""
        workload = self._workload
        if await self._session.serve(
            workload.texts(candidate), workload.folders(candidate), fresh=workload.needs_fresh_servers
        ):
            await self.warm(candidate)

    def batch_times(self, candidate: Candidate) -> Mapping[str, Mapping[int, float]]:
        """By model and batch size, the seconds of one warm batch on an idle server, as far as they were seen."""
        return {}

    async def warm(self, candidate: Candidate) -> None:
        """Sends every instance its first request, which may take many seconds, and then each batch size if need be."""
        problem = self._workload.problem
        needs = (warming_concurrency(problem, candidate, index) for index in range(len(problem.targets)))
        load = tuple(
            Traffic(name=target.name, concurrency=min(need, MOST_WARMING_REQUESTS), mean_rows=target.mean_rows)
            for target, need in zip(problem.targets, needs, strict=True)
        )
        seconds = await self._send(Point(candidate, load))
        if not self._workload.engine and not await self._batch_sizes(candidate, seconds):
            self._session.retire()
            await self.serve(candidate)

    async def _batch_sizes(self, candidate: Candidate, first_answers_seconds: float) -> bool:
        """To be called once every instance has answered, which took that long. Returns whether the server is still fit.

        If it is not, this candidate is left alone from then on, and its measurements show what is wrong with it.
        """
        if candidate in self._harmed:
            return True
        server, work = await self._session.server(), list[tuple[Task, _Known]]()
        for target in self._workload.problem.targets:
            kinds = (settings.instance_kind for settings in candidate if settings.name in target.path)
            known = self._known.setdefault((target.name, *kinds), _Known())
            task = task_for("warm", server, self._workload, candidate, target)
            has_sizes = any(len(sizes) > 1 for sizes in task.sizes.values())
            unknown = known.size_cost is None and known.looks < MOST_LOOKS
            began_slowly = first_answers_seconds > SLOW_FIRST_REQUEST and target.name not in self._first_requests
            if began_slowly or (has_sizes and (unknown or known.size_cost)):
                known.looks += has_sizes
                self._first_requests.setdefault(target.name, 0)
                rows = sum(task.instances[name] * sum(sizes) for name, sizes in task.sizes.items())
                seconds = self._session.deadlines.answers(rows, sum(map(len, task.sizes.values()))) / 2
                work.append((replace(task, requests=1, size_cost=known.size_cost, warming_seconds=seconds), known))
        if not work:
            return True
        try:
            tasks = [task for task, _ in work]
            deadline = 2 * max(task.warming_seconds for task in tasks)
            with doing("Warming each batch size", deadline=deadline):
                reports = await run_probe(server, self._workload, tasks, decode_warming, deadline=deadline)
        except ProbeError as error:
            # After a timeout its requests may still be running.
            reports = [Warming(broke=isinstance(error, ProbeTimedOut))] * len(work)
        for (task, known), report in zip(work, reports, strict=True):
            self._first_requests[task.model] = max(self._first_requests[task.model], report.first_request)
            if known.size_cost is None:
                known.size_cost = report.size_cost
                if report.size_cost:
                    self._sizes.setdefault(task.model, report)
        await self._warn()
        if any(report.broke for report in reports):
            self._harmed.add(candidate)
        return candidate not in self._harmed

    async def _warn(self) -> None:
        found = [
            f"The first request to an instance of {name!r} took {seconds:.1f} s longer than later ones."
            for name, seconds in self._first_requests.items()
            if seconds >= SLOW_FIRST_REQUEST
        ]
        found += [_cost_of_sizes(name, report) for name, report in self._sizes.items()]
        if not found:
            return
        what = ", with an entry for each batch size" * bool(self._sizes)
        fix = f"A new replica pays this on live requests: add model_warmup to the config{what}."
        note = Note(reason=Reason.COLD_START, message=" ".join([*found, "The figures are those once warm.", fix]))
        if note != self._warning:
            await self._session.warn(note, in_place_of=self._warning)
            self._warning = note


def _cost_of_sizes(name: str, report: Warming) -> str:
    extra, usual = 1000 * (report.size_cost or 0), 1000 * report.usual
    missed = f" {report.missed} of {report.warmed + report.missed} sizes could not be warmed." * bool(report.missed)
    return f"The first batch of each size took {name!r} {extra:.0f} ms more than the usual {usual:.0f} ms.{missed}"
