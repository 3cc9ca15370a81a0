"""Simulated servers whose best config is known. They share no formula with the search's own serving model."""

import math
import random
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache

from tritune.api.metrics import Metric, Readings
from tritune.api.reasons import Reason
from tritune.api.results import Settings, Traffic
from tritune.search.driver import next_step
from tritune.search.problem import Candidate, Point, Problem
from tritune.search.steps import Confirm, Observation, Verdict

TAIL_NOISE = 0.04
THREADS = "parameters.intra_op_thread_count"


@dataclass(frozen=True)
class Model:
    """A batch takes `fixed_ms` + `item_ms` x batch while nothing else runs."""

    fixed_ms: float
    item_ms: float
    cores: float = math.inf
    """Instances past this many take turns."""
    device_share: float = 0
    """The share of the time for items that is spent on a device which the instances cannot share."""
    switching: float = 0
    """What each further busy instance adds to every batch, as a share."""
    cliff: tuple[int, float] = (1, 1)
    """Batches above this size take this many times as long."""
    roughness: float = 0
    """Each config is off the formula by a fixed random factor with this deviation."""
    effects: Mapping[tuple[str, str], float] = field(default_factory=dict)
    """A factor on the time, by a field's path and value."""
    threads: int = 1
    """Of each instance, unless the field THREADS is set. Each takes a core, and idle ones spin."""
    parallel_share: float = 0
    """The share of the work that threads divide."""
    lanes: int = 1
    """Requests that one instance runs at once, unknown to its config."""
    engine_limit: float = math.inf
    memory_mib: tuple[float, float] = (1000, 10)
    """For each instance, and for each item of its max batch."""
    speed: float = 1

    def memory(self, settings: Settings) -> float:
        return settings.instance_count * (self.memory_mib[0] + self.memory_mib[1] * settings.max_batch_size)

    def batch_ms(self, settings: Settings, batch: float, busy: float) -> float:
        alone = (self.fixed_ms + self.item_ms * batch) * (self.cliff[1] if batch > self.cliff[0] else 1)
        threads = next((int(each.value) for each in settings.fields if each.path == THREADS), self.threads)
        alone *= 1 - self.parallel_share + self.parallel_share / threads
        together = max(alone * max(1, busy * threads / self.cores), busy * self.device_share * self.item_ms * batch)
        for each in settings.fields:
            together *= self.effects.get((each.path, each.value), 1)
        together /= self.speed
        return together * (1 + self.switching * (busy - 1)) * self._quirk(batch, settings.instance_count)

    def _quirk(self, batch: float, instances: int) -> float:
        if not self.roughness:
            return 1
        level, between = divmod(math.log2(batch), 1)
        low, high = (_fixed_normal(self.fixed_ms, level + up, instances) for up in (0, 1))
        return math.exp(self.roughness * (low + between * (high - low)))


@cache
def _fixed_normal(*key: float) -> float:
    return random.Random(hash(key)).gauss(0, 1)


@dataclass(frozen=True)
class Server:
    models: Mapping[str, Model]
    overhead_ms: float = 0.5
    waiting: float = 1
    """At 0 a batch fills when one more waits beside those that run; at 1 it takes one more for each instance."""
    tail: float = 1.2
    noise: float = 0.02
    reports_noise: bool = False
    reports_members: bool = True
    reports_batch_times: bool = True
    """Of the baseline, at the powers of 2 that it takes."""
    memory_limit_mib: float = math.inf

    def failure(self, candidate: Candidate) -> Reason | None:
        if any(each.max_batch_size > self.models[each.name].engine_limit for each in candidate):
            return Reason.ENGINE_BATCH_LIMIT
        return Reason.GPU_OUT_OF_MEMORY if self._memory(candidate) > self.memory_limit_mib else None

    def truth(self, problem: Problem, point: Point) -> Observation:
        if reason := self.failure(point.candidate):
            return Observation(point, failed="config", reason=reason)
        readings, members = [], dict[str, Readings]()
        for target, traffic in zip(problem.targets, point.load, strict=True):
            path = [each for each in point.candidate if each.name in target.path]
            whole, parts = self._flow(path, traffic, problem.gpus)
            readings.append({**whole, Metric.GPU_MEMORY: self._memory(point.candidate)})
            if self.reports_members and len(path) > 1:
                members |= parts
        return Observation(point, tuple(readings), members)

    def measure(self, problem: Problem, point: Point, rng: random.Random, *, confirming: bool = False) -> Observation:
        truth = self.truth(problem, point)
        speed = rng.lognormvariate(0, self.noise)
        factors = dict.fromkeys((Metric.LATENCY_MEAN, Metric.QUEUE_TIME, Metric.COMPUTE_TIME), 1 / speed)
        factors |= {Metric.THROUGHPUT: speed, Metric.LATENCY_P99: rng.lognormvariate(0, TAIL_NOISE) / speed}

        def noisy(readings: Readings) -> Readings:
            return {metric: value * factors.get(metric, 1) for metric, value in readings.items()}

        members = {name: noisy(readings) for name, readings in truth.members.items()}
        noise = self.noise if self.reports_noise else None
        is_timed = self.reports_batch_times and point.candidate == problem.baseline and not truth.failed
        times = {each.name: self._batch_times(each, problem.seed) for each in point.candidate if is_timed}
        readings = tuple(map(noisy, truth.readings))
        return replace(truth, readings=readings, members=members, batch_times=times, noise=noise, confirming=confirming)

    def _batch_times(self, settings: Settings, seed: int) -> dict[int, float]:
        """Each is from a few batches, so it is noisier than a measurement."""
        model, rng = self.models[settings.name], random.Random(f"{settings.name} {seed}")
        sizes = (1 << power for power in range(settings.max_batch_size.bit_length()))
        return {size: model.batch_ms(settings, size, 1) * rng.lognormvariate(0, 1.5 * self.noise) for size in sizes}

    def _memory(self, candidate: Candidate) -> float:
        return sum(self.models[each.name].memory(each) for each in candidate)

    def _flow(self, path: list[Settings], traffic: Traffic, gpus: int) -> tuple[Readings, dict[str, Readings]]:
        """Find the highest rate at which the requests in flight cover what every model holds."""
        size, items = traffic.client_batch_size, traffic.concurrency * traffic.client_batch_size
        ladders = [self._ladder(each, traffic, gpus) for each in path]

        def states(rate: float) -> list[tuple[float, float, float]]:
            return [_state_at(ladder, rate) for ladder in ladders]

        low, high = 0.0, min(max(rate for rate, *_ in ladder) for ladder in ladders)
        capacity = high
        for _ in range(16):
            rate = (low + high) / 2
            holds = rate * (self.overhead_ms + sum(time + wait for _, time, wait in states(rate)))
            low, high = (rate, high) if holds <= items else (low, rate)
        # Past a cliff, a queue that is long enough forces the large, slow batches.
        full = [ladder[-1] for ladder in ladders]
        slowest, _, time, wait = min(full)
        if slowest < capacity and items >= slowest * (time + wait):
            low = slowest
        latency, found = items / low, states(low)
        compute = sum(time for _, time, _ in found)
        parts: dict[str, Readings] = {
            each.name: {Metric.THROUGHPUT: 1000 * low, Metric.COMPUTE_TIME: time, Metric.MEAN_BATCH_SIZE: batch}
            for each, (batch, time, _) in zip(path, found, strict=True)
        }
        # Batches that are not full differ in size, which lengthens the tail.
        unfilled = max(
            1 - batch / each.batch_limit if batch > size else 0 for each, (batch, _, _) in zip(path, found, strict=True)
        )
        whole = {
            Metric.THROUGHPUT: 1000 * low,
            Metric.LATENCY_MEAN: latency,
            Metric.LATENCY_P99: latency * (1 + (self.tail - 1) * (1 + unfilled)),
            Metric.COMPUTE_TIME: compute,
            Metric.QUEUE_TIME: max(latency - compute - self.overhead_ms, 0),
            Metric.MEAN_BATCH_SIZE: max(batch for batch, _, _ in found),
        }
        return whole, parts

    def _ladder(self, settings: Settings, traffic: Traffic, gpus: int) -> list[tuple[float, float, float, float]]:
        """Rate, batch, time and wait, for batches from one request up to the largest."""
        model, batch = self.models[settings.name], float(traffic.client_batch_size)
        largest = max(settings.batch_limit, batch) if settings.dynamic_batching else batch
        instances = settings.instance_count * gpus * model.lanes
        busy = max(min(instances, traffic.concurrency) / gpus / model.lanes, 1)
        delay = settings.max_queue_delay_microseconds / 1000
        held = delay if traffic.concurrency * batch < largest else 0
        ladder: list[tuple[float, float, float, float]] = []
        while not ladder or ladder[-1][1] < largest:
            time = model.batch_ms(settings, batch, busy)
            wait = time * (self.waiting + (1 - self.waiting) / instances) * math.exp(-delay / time) if ladder else 0
            ladder.append((instances * batch / time, batch, time, wait + held))
            batch = min(batch * 2 ** (1 / 2), largest) if len(ladder) > 1 else min(batch * 1.01, largest)
        return ladder


def _state_at(ladder: list[tuple[float, float, float, float]], rate: float) -> tuple[float, float, float]:
    """The smallest batch that keeps up with the rate, with its time and wait."""
    below = ladder[0]
    for rung in ladder:
        if rung[0] >= rate:
            share = (rate - below[0]) / (rung[0] - below[0]) if rung is not below else 0
            batch, time, wait = (low + share * (high - low) for low, high in zip(below[1:], rung[1:], strict=True))
            return batch, time, wait
        below = rung
    return below[1:]


def run(
    problem: Problem,
    measure: Callable[[Point, bool], Observation],
    budget: int = 100,
    soak: Callable[[Point], Observation] | None = None,
    priors: Sequence[Observation] = (),
) -> tuple[Verdict, list[Observation]]:
    """Drive a search to its end."""
    problem, history = replace(problem, soaks=soak is not None), list[Observation]()
    while True:
        remaining = max(budget - sum(not each.confirming for each in history), 0)
        step = next_step(problem, history, remaining=remaining, priors=priors)
        if not isinstance(step, Verdict):
            history.append(measure(step.point, isinstance(step, Confirm)))
        elif soak and step.best and step.soak_lengths:
            history.append(replace(soak(step.best.point), confirming=True, soak=True))
        else:
            return step, history


def tune(
    problem: Problem, server: Server, budget: int = 100, priors: Sequence[Observation] = ()
) -> tuple[Verdict, list[Observation]]:
    rng = random.Random(problem.seed)
    return run(
        problem,
        lambda point, confirming: server.measure(problem, point, rng, confirming=confirming),
        budget,
        priors=priors,
    )
