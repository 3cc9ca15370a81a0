"""Serving a config so that no figure has a first-time cost in it, and paying only those that its load would meet.

Triton warms itself through model_warmup where that is quicker and has been seen to work. The probe sends the rest.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Awaitable, Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from tritune.api.reasons import Reason
from tritune.api.results import Note, Settings, Traffic
from tritune.loadgen.probe.report import BatchTime, Warming, decode_warming
from tritune.loadgen.probe.task import Purpose
from tritune.search.problem import Candidate, Point
from tritune.triton import server_flags, warmup
from tritune.tuning.blame import Step, StepFailure
from tritune.tuning.budget import clock
from tritune.tuning.measurement import batch_sizes
from tritune.tuning.measurement.batch_sizes import Sizes
from tritune.tuning.measurement.first_time_costs import Costs
from tritune.tuning.measurement.probing import ProbeError, ProbeTimedOut, run_probe, task_for
from tritune.tuning.measurement.server_session import ServerSession
from tritune.tuning.records.steps import doing
from tritune.tuning.workload import Workload

# A model whose batches cannot be steered or counted is not asked for ever.
MOST_LOOKS = 3
MOST_FIRST_REQUESTS = 512
PROBE_BYTES_A_SECOND = 150e6
LONGEST_FILL = 60
"""Seconds. A cache that takes longer to fill hardly changes during one measurement."""
_CHECKED_SIZES = 4

Samples = Mapping[str, Sequence[warmup.Sample]]
"""By model."""


class _Harmed(Exception):
    """The probe's requests broke the model, or may still be running."""

    def __init__(self, missed_deadline: float = 0) -> None:
        self.missed_deadline = missed_deadline


@dataclass
class _Loaded:
    warm: Sizes = field(default_factory=lambda: defaultdict(set))
    """On every instance."""
    cached: set[tuple[str, int]] = field(default_factory=set)
    """The targets whose requests of so many rows have all been sent."""
    seconds: float = 0
    """What it took to load."""


class WarmUp:
    """Raises StepFailure if a config does not load or answer. What only the probe's requests cause is not its fault."""

    def __init__(self, session: ServerSession, workload: Workload, send: Callable[[Point], Awaitable[float]]) -> None:
        """`send` has the load generator send a load for a moment, and returns how long the answers took."""
        self._session, self._workload, self._send = session, workload, send
        self._costs: dict[tuple[Hashable, Hashable], Costs] = {}
        self._looks: Counter[Hashable] = Counter()
        self._requests: dict[str, Warming] = {}
        self._samples_work: dict[str, bool] = {}
        self._without_samples: set[Candidate] = set()
        self._harmed: set[Candidate] = set()
        self._loaded, self._missed = _Loaded(), False
        self._warning: Note | None = None

    async def prepare(self, point: Point) -> None:
        """Has the server serve its config, warm for its load."""
        candidate = point.candidate
        try:
            await self._load(candidate, self._quicker_in_triton(point, self._cold(point, {})))
            if self._quicker_in_triton(point, cold := self._cold(point, self._loaded.warm), self._loaded.seconds):
                await self._load(candidate, self._samples(candidate, self._cold(point, {})), again=True)
                cold = self._cold(point, self._loaded.warm)
            await self._send_sizes(candidate, cold)
            await self._fill_the_cache(point)
        except _Harmed:
            self._leave_alone(candidate)
            await self.prepare(point)

    async def serve(self, candidate: Candidate) -> None:
        """Has the server serve it, for work that gives no figures."""
        await self.prepare(Point(candidate, ()))

    async def warm(self, candidate: Candidate) -> None:
        """The same for one that the server has just loaded."""
        self._loaded = _Loaded(seconds=self._session.load_seconds)
        try:
            await self._first_answers(candidate)
        except _Harmed:
            self._leave_alone(candidate)
            await self.serve(candidate)

    def batch_times(self, candidate: Candidate) -> Mapping[str, Mapping[int, float]]:
        """By model and batch size, the seconds of one warm batch on an idle server, as far as they were seen."""
        seen = {name: self._costs.get(_variant(each)) for name, each in self._models(candidate).items()}
        return {name: costs.batch_times for name, costs in seen.items() if costs and costs.batch_times}

    def costs(self, candidate: Candidate) -> dict[str, Costs]:
        """By model. What pays for each size under one backend option is taken to pay under all."""
        found = {}
        for name, settings in self._models(candidate).items():
            device, options = _variant(settings)
            paying = (costs for (other, _), costs in self._costs.items() if other == device and costs.each_size)
            own = self._costs.get((device, options), Costs())
            found[name] = own if own.each_size else next(paying, own)
        return found

    async def costs_once_seen(self, candidate: Candidate) -> dict[str, Costs]:
        """Loads it if it was measured by an earlier process, and nothing like it since."""
        if not all(self._looks[each] for each in self._unknown(candidate)):
            self._session.retire()
            await self.serve(candidate)
        return self.costs(candidate)

    def to_warm(self, point: Point) -> Sizes:
        """What a new replica has to run before its load, at any level, meets no first-time cost."""
        return self._costly(point, [math.inf] * len(point.load))

    def samples(self, candidate: Candidate, sizes: Sizes) -> dict[str, list[warmup.Sample]]:
        """For the sizes that the user's own leave out. A model is absent if Triton cannot make up its inputs."""
        tuned, found = self._workload.configs(candidate), {}
        for name, own in sizes.items():
            config, shapes = tuned[name], self._shapes(name)
            found[name] = warmup.samples(config, own - warmup.own_sizes(config, shapes), shapes)
        return {name: own for name, own in found.items() if own}

    async def look_again(self, candidate: Candidate) -> dict[str, Costs]:
        """The costs as a new server that has just loaded it shows them. Unknown ones if it cannot be asked."""
        try:
            return await self._look_at_sizes(candidate, await self._look_at_first(candidate))
        except _Harmed:
            return dict.fromkeys(self._models(candidate), Costs())

    async def still_cold(self, candidate: Candidate, samples: Samples) -> set[str]:
        """The models that these samples, just loaded, have not warmed. Zeros may take a shorter way through one."""
        sizes = {name: {sample.batch_size for sample in own[:_CHECKED_SIZES]} for name, own in samples.items()}
        try:
            times = _by_model(await self._probe("look", "Checking Triton's warm-up", candidate, sizes))
        except _Harmed:
            self._session.retire()
            return set(samples)
        costs = self.costs(candidate)
        return {name for name in samples if not times[name] or costs[name].are_in(times[name])}

    async def tell(self, costs: Mapping[str, Costs], remedy: str = "") -> None:
        """The job has one such warning, which the latest replaces."""
        missed = "Some batch sizes could not be warmed." if self._missed else "The figures are those once warm."
        said = [*(own.in_words(name) for name, own in costs.items()), missed, remedy]
        note = Note(reason=Reason.COLD_START, message=" ".join(filter(None, said)))
        if costs and note != self._warning:
            await self._session.warn(note, in_place_of=self._warning)
            self._warning = note

    async def _load(self, candidate: Candidate, samples: Samples, *, again: bool = False, look: bool = True) -> None:
        workload, began = self._workload, clock()
        texts, folders, fresh = (
            workload.texts(candidate),
            workload.folders(candidate),
            workload.problem.needs_fresh_servers,
        )
        try:
            if not await self._session.serve(texts, folders, fresh=fresh, samples=samples, again=again):
                return
        except StepFailure as failure:
            if not samples or failure.step is not Step.LOADING:
                raise
            self._without_samples.add(candidate)
            await self._load(candidate, {})
            # It loads without them, so zeros will not do, unless they have before and only a batch was too large.
            self._samples_work = dict.fromkeys(samples, False) | self._samples_work
            return
        self._loaded = _Loaded(seconds=clock() - began)
        if untried := {name: own for name, own in samples.items() if name not in self._samples_work}:
            cold = await self.still_cold(candidate, untried)
            self._samples_work |= {name: name not in cold for name in untried}
            if cold:
                await self._load(
                    candidate, {name: own for name, own in samples.items() if name not in cold}, again=True
                )
                return
        for name, own in samples.items():
            self._loaded.warm[name] |= {sample.batch_size for sample in own}
        await self._first_answers(candidate, look=look)

    async def _first_answers(self, candidate: Candidate, *, look: bool = True) -> None:
        """The probe goes first where the costs are not known. The load generator tells best what is wrong."""
        unknown = self._unknown(candidate) if look else []
        if unknown:
            self._looks.update(unknown)
            self._learn(candidate, first := await self._look_at_first(candidate))
        await self._send(Point(candidate, tuple(self._first_load(candidate))))
        if unknown and any(len(sizes) > 1 for sizes in self._every_size(candidate).values()):
            self._learn(candidate, await self._look_at_sizes(candidate, first))
            if self._workload.problem.needs_fresh_servers:
                # A backend keeps the memory of batches that this config may never form.
                await self._load(candidate, {}, again=True, look=False)
        await self.tell({name: own for name, own in self.costs(candidate).items() if own.is_notable})

    def _unknown(self, candidate: Candidate) -> list[Hashable]:
        """The models that another look may tell something of."""
        costs, every = self.costs(candidate), self._every_size(candidate)
        return [
            _variant(settings)
            for name, settings in self._models(candidate).items()
            if costs[name].each_size is None and (costs[name].first_request is None or len(every[name]) > 1)
            if self._looks[_variant(settings)] < MOST_LOOKS and self._may_probe(candidate)
        ]

    def _first_load(self, candidate: Candidate) -> Iterable[Traffic]:
        """A request for each instance. If nothing is known of one's first, enough that none can be passed over."""
        workload, costs = self._workload, self.costs(candidate)
        for target in workload.problem.targets:
            needs = [1]
            for name, settings in self._models(candidate, target.name).items():
                instances = batch_sizes.instances(workload, settings)
                each = max(settings.batch_limit, 1) if costs[name].first_request is None else 1
                needs.append(2 * settings.instance_count if workload.engine else each * (instances - 1) + 1)
            concurrency = min(max(needs), MOST_FIRST_REQUESTS)
            yield Traffic(name=target.name, concurrency=concurrency, mean_rows=target.mean_rows)

    async def _look_at_first(self, candidate: Candidate) -> dict[str, Costs]:
        models, began = self._models(candidate), clock()
        try:
            reports = await self._probe("look", "Sending the first requests", candidate, {name: {1} for name in models})
        except _Harmed as harm:
            if harm.missed_deadline:  # any client would have sent such a request
                raise await self._session.timed_out("The first answer", harm.missed_deadline, Step.WARMING) from harm
            raise
        if any(report.times for report in reports):
            self._session.deadlines.answered(clock() - began)
        times = _by_model(reports)
        return {name: Costs().with_first(times[name]) for name in models}

    async def _look_at_sizes(self, candidate: Candidate, known: Mapping[str, Costs]) -> dict[str, Costs]:
        times = _by_model(await self._probe("look", "Timing some batch sizes", candidate, self._every_size(candidate)))
        return {name: costs.with_later(times[name]) for name, costs in known.items()}

    def _learn(self, candidate: Candidate, found: Mapping[str, Costs]) -> None:
        for name, settings in self._models(candidate).items():
            if not self._costs.get(_variant(settings), Costs()).each_size:
                self._costs[_variant(settings)] = found[name]

    def _every_size(self, candidate: Candidate) -> Sizes:
        """Those that requests of any rows can form."""
        found = {}
        for target in self._workload.clients:
            rows = batch_sizes.request_rows(self._workload, candidate, target)
            for name, settings in self._models(candidate, target).items():
                found[name] = set(range(rows, settings.max_batch_size + 1, rows)) or {1}
        return found

    def _cold(self, point: Point, warm: Sizes) -> Sizes:
        # Memory is to be that of a replica that has met every size.
        if self._workload.problem.needs_fresh_servers:
            costly = self.to_warm(point)
        else:
            costly = self._costly(point, [self._in_flight(point.candidate, traffic) for traffic in point.load])
        return {name: cold for name, sizes in costly.items() if (cold := sizes - warm.get(name, set()))}

    def _costly(self, point: Point, in_flight: Sequence[float]) -> Sizes:
        met, costs = (
            batch_sizes.met(self._workload, point.candidate, point.load, in_flight),
            self.costs(point.candidate),
        )
        return {name: own if costs[name].each_size else {min(own)} for name, own in met.items() if costs[name].most}

    def _in_flight(self, candidate: Candidate, traffic: Traffic) -> float:
        """At a steady rate, what arrives during a stall or three of the longest batches, with room for chance."""
        if not traffic.request_rate:
            return traffic.concurrency
        if traffic.arrivals not in ("Constant", "Poisson"):
            return math.inf
        costs, models = self.costs(candidate), self._models(candidate, traffic.name).items()
        longest = sum(
            costs[name].batch_time(s.batch_limit) + s.max_queue_delay_microseconds / 1e6 for name, s in models
        )
        arriving = traffic.request_rate * max(0.5, 3 * longest)
        return arriving + 4 * math.sqrt(arriving) + 2

    def _quicker_in_triton(self, point: Point, cold: Sizes, reload: float = 0) -> Samples:
        """The samples that take less time than sending their batches, if together they also save a `reload`."""
        candidate, saved = point.candidate, dict[str, float]()
        models, costs = self._models(candidate), self.costs(candidate)
        for name, sizes in cold.items():
            instances = batch_sizes.instances(self._workload, models[name])
            row_bytes = max((self._requests[target].row_bytes for target in self._callers(name)), default=0)
            # The probe sends each size a second time, to see that every instance has paid.
            sending = sum(sizes) * instances * row_bytes / PROBE_BYTES_A_SECOND * min(instances, 2)
            in_turn = 0 if warmup.warms_instances_at_once(self._workload.bases[name]) else instances - 1
            saved[name] = sending - in_turn * len(sizes) * costs[name].most
        samples = self._samples(candidate, {name: cold[name] for name in cold if saved[name] >= 0})
        return samples if sum(saved[name] for name in samples) >= reload else {}

    def _samples(self, candidate: Candidate, sizes: Sizes) -> Samples:
        """Those that are worth loading. A first request alone is as quickly sent."""
        costs = self.costs(candidate)
        worth = {
            name: own for name, own in sizes.items() if costs[name].each_size and self._samples_work.get(name, True)
        }
        return {} if candidate in self._without_samples or not worth else self.samples(candidate, worth)

    def _shapes(self, name: str) -> warmup.Shapes | None:
        if name in self._requests:
            return self._requests[name].shapes
        bases = self._workload.bases
        handed = (warmup.member_shapes(bases[each], self._requests[each].shapes, name) for each in self._callers(name))
        return next(filter(None, handed), None)

    def _callers(self, name: str) -> list[str]:
        return [target for target in self._requests if name in (target, *self._workload.clients[target].members)]

    async def _send_sizes(self, candidate: Candidate, cold: Sizes) -> None:
        models, costs, tuned = self._models(candidate), self.costs(candidate), self._workload.configs(candidate)
        sizes = {
            name: own - warmup.own_sizes(tuned[name], self._shapes(name)) if self._samples_work.get(name) else own
            for name, own in cold.items()
            if costs[name].each_size or batch_sizes.instances(self._workload, models[name]) > 1
        }
        seconds = sum(costs[name].most + 2 * costs[name].batch_time(n) for name, own in sizes.items() for n in own)
        what = f"Warming {sum(map(len, sizes.values()))} batch sizes"
        if any(report.missed for report in await self._probe("warm", what, candidate, sizes, seconds=seconds)):
            self._missed = True
            await self.tell({name: costs[name] for name in sizes})
        for name, own in cold.items():
            self._loaded.warm[name] |= own

    async def _fill_the_cache(self, point: Point) -> None:
        """The inputs repeat, so a figure would otherwise depend on how far the cache had filled."""
        tuned = self._workload.configs(point.candidate)
        for traffic in point.load:
            path, key = (
                (traffic.name, *self._workload.clients[traffic.name].members),
                (traffic.name, traffic.client_batch_size),
            )
            if key not in self._loaded.cached and any(tuned[name].response_cache.enable for name in path):
                self._loaded.cached.add(key)
                if server_flags.may_cache((await self._session.server()).facts.args):
                    rows = {traffic.name: {traffic.client_batch_size}}
                    await self._probe("fill", "Filling the response cache", point.candidate, rows, most=LONGEST_FILL)

    async def _probe(
        self, purpose: Purpose, what: str, candidate: Candidate, sizes: Sizes, *, seconds: float = 0, most: float = 0
    ) -> list[Warming]:
        """The report for each target that reaches these models, or none if the probe cannot run. Raises _Harmed."""
        if not (any(sizes.values()) and self._may_probe(candidate)):
            return []
        workload, server, left, tasks = self._workload, await self._session.server(), dict(sizes), []
        instances = {name: batch_sizes.instances(workload, each) for name, each in self._models(candidate).items()}
        counted = {name: sorted(own)[: _CHECKED_SIZES if purpose == "look" else None] for name, own in sizes.items()}
        rows = sum(instances.get(name, 1) * sum(own) for name, own in counted.items())
        deadline = most + self._session.deadlines.answers(rows, sum(map(len, counted.values())))
        costs = {name: own.each_size or own.most for name, own in self.costs(candidate).items()}
        for target in workload.problem.targets:
            path = (target.name, *workload.clients[target.name].members)
            if own := {name: sorted(left.pop(name)) for name in path if left.get(name)}:
                task = task_for(purpose, server, workload, candidate, target)
                tasks.append(replace(task, sizes=own, costs=costs, warming_seconds=most or deadline / 2))
        try:
            with doing(what, seconds=seconds, deadline=deadline):
                reports = await run_probe(server, workload, tasks, decode_warming, deadline=deadline)
        except ProbeTimedOut as error:
            raise _Harmed(deadline) from error
        except ProbeError:
            return []
        self._requests |= {task.model: report for task, report in zip(tasks, reports, strict=True)}
        if any(report.broke for report in reports):
            raise _Harmed
        for time in (time for report in reports for time in report.times if instances[time.model] == 1):
            self._loaded.warm[time.model].add(time.size)
        return reports

    def _may_probe(self, candidate: Candidate) -> bool:
        return not self._workload.engine and candidate not in self._harmed

    def _leave_alone(self, candidate: Candidate) -> None:
        """Its measurements will show what is wrong with it."""
        self._harmed.add(candidate)
        self._session.retire()

    def _models(self, candidate: Candidate, *targets: str) -> dict[str, Settings]:
        return batch_sizes.executing(self._workload, candidate, *targets)


def _variant(settings: Settings) -> tuple[Hashable, Hashable]:
    """The model on its device, and its backend's options. Batchers and instance counts change no cost."""
    return (settings.name, settings.instance_kind), (settings.max_batch_size > 0, settings.fields)


def _by_model(reports: Iterable[Warming]) -> dict[str, list[BatchTime]]:
    times = defaultdict(list)
    for time in (time for report in reports for time in report.times):
        times[time.model].append(time)
    return times
