"""Sending batches of chosen sizes: to time them, to warm every instance for them, and to fill a response cache.

Times are Triton's own, for each model and batch size, so neither a queue nor a slow client is in them.
"""

from collections import defaultdict
from collections.abc import Sequence
from itertools import cycle, islice
from math import gcd
from statistics import median

from tritune.loadgen.probe.client import Client, Executions, Statistics, since
from tritune.loadgen.probe.report import BatchTime, Warming
from tritune.loadgen.probe.requests import Request, shape_of, stacked
from tritune.loadgen.probe.task import Task

# A look goes on to larger sizes only while they come cheap.
_FEWEST_SIZES, _LOOKING_SECONDS, _LOOKING_BYTES = 3, 1.0, 64 * 2**20
# Long enough for an idle instance to take one request before the next could join it.
_GAP = 0.004
_TRIES_AT_A_SIZE = 4


def run(client: Client, task: Task, requests: Sequence[Request]) -> Warming:
    batches = _Batches(client, task, requests)
    {"look": batches.look, "warm": batches.warm, "fill": batches.fill}[task.purpose]()
    return batches.report()


class _Batches:
    def __init__(self, client: Client, task: Task, requests: Sequence[Request]) -> None:
        self._client, self._task, self._requests = client, task, requests
        # In turn, since a cache would answer a repeated one. A sequence's start meets the same sizes as the whole.
        self._alike = [request[:3] for request in requests if shape_of(request) == shape_of(requests[0])]
        self._turn, self._row_bytes = 0, sum(len(value.data) for value in requests[0][0])
        self._latest = client.statistics()
        self._end = client.now() + task.warming_seconds
        self._alone: dict[tuple[str, int], list[float]] = defaultdict(list)
        self._new: set[tuple[str, int]] = set()
        self._most_rows, self._leaders = task.most_rows, 0 if task.queue_delay or task.sequence else task.most_instances
        self._sizes = sorted({size for own in task.sizes.values() for size in own})
        self._missed, self._refused = 0, False

    def report(self) -> Warming:
        broke = self._refused and all(self._client.send(self._alike[:1])[0].error for _ in range(2))
        shapes = {value.name: list(value.shape) for value in self._alike[0][0]}
        return Warming(self._times(), shapes, self._row_bytes, self._missed, broke)

    def look(self) -> None:
        """Times the first and later batches of the 1st, 2nd, 4th, 8th size and so on."""
        began = self._client.now()
        for rung in range(len(self._sizes).bit_length()):
            size = self._sizes[2**rung - 1]
            is_dear = self._client.now() - began > _LOOKING_SECONDS or size * self._row_bytes > _LOOKING_BYTES
            if rung < _FEWEST_SIZES or not is_dear:
                self._look_at(size)
        # Only one that has not run before, as in the config's own warm-up, shows what a new one costs.
        ran = {size for _, size in self._latest}
        wanted = max(_FEWEST_SIZES - 1 - len({size for _, size in self._new if size in self._sizes}), 0)
        for size in [size for size in self._sizes if size not in ran][:wanted]:
            self._look_at(size)

    def warm(self) -> None:
        """Sends each size to all instances at once, and again until each has paid for it.

        Triton does not say which instance ran a batch, but the time tells how many paid. If fewer do, round after
        round, they share what they planned, and the next sizes are given up sooner.
        """
        patience = most = 2 * self._task.most_instances + 2
        for size in self._sizes:
            rounds: dict[str, list[Executions]] = {name: [] for name, own in self._task.sizes.items() if size in own}
            paid, idle, gap = dict.fromkeys(rounds, 0), 0, _GAP
            while idle < patience and any(paid[name] < self._task.instances[name] for name in rounds):
                copies, began = max(self._task.instances[name] for name in rounds), self._client.now()
                if (ran := self._form(size, copies=copies, gap=gap)) is None:
                    break
                for name, own in rounds.items():
                    own.extend(filter(None, [ran.get((name, size))]))
                earlier, paid = paid, {name: self._payers(name, own) for name, own in rounds.items()}
                idle = idle + 1 if paid == earlier else 0
                if idle > 1 and all(self._all_at_once(name, ran.get((name, size)), began) for name in rounds):
                    break
                # A warm instance may be free again before the next request comes, and take them all.
                gap = _GAP / 2 ** (idle % 4)
            patience = max(patience // 2, _TRIES_AT_A_SIZE) if idle >= patience else most
            self._missed += not all(rounds.values())

    def fill(self) -> None:
        """Sends each request that perf_analyzer makes of the inputs: the rows in their order, round and round."""
        (rows,), count, at_once = self._sizes, len(self._requests), self._task.batch_limit * self._task.most_instances
        starts = range(0, count, gcd(rows, count))
        for place in range(0, len(starts), at_once):
            if self._client.now() < self._end:
                burst = [self._stack(self._requests, start, rows) for start in starts[place : place + at_once]]
                self._refused |= any(reply.error for reply in self._client.send(burst, rows=rows))

    def _all_at_once(self, name: str, ran: Executions | None, began: float) -> bool:
        """Whether each instance ran one of a round's like batches: two in a row would have taken longer."""
        if ran is None or ran.batches < self._task.instances[name]:
            return False
        return self._client.now() - began < 1.5 * ran.seconds / ran.batches

    def _payers(self, name: str, rounds: list[Executions]) -> int:
        if self._task.instances[name] == 1 or not rounds:
            return len(rounds[:1])
        usual = min(each.seconds / each.batches for each in rounds)
        return sum(round((each.seconds - each.batches * usual) / self._task.costs[name]) for each in rounds)

    def _times(self) -> list[BatchTime]:
        return [
            BatchTime(name, size, first, median(later), min(first, *later), (name, size) in self._new)
            for (name, size), (first, *later) in self._alone.items()
            if later
        ]

    def _look_at(self, size: int) -> None:
        if self._time(size) and self._task.most_instances > 1:
            self._form(size, copies=self._task.most_instances)
            self._time(size)
        if self._time(size) and any(time.cost for time in self._times() if time.size == size):
            self._time(size)
            self._time(size)

    def _time(self, size: int) -> bool:
        """One batch, with nothing beside it. Returns whether the size could be sent."""
        for _ in range(_TRIES_AT_A_SIZE):
            before = self._latest
            if not (ran := self._form(size, copies=1)):
                return False
            self._new |= ran.keys() - before.keys()
            for key, each in ran.items():
                self._alone[key].append(each.seconds / each.batches)
            if size <= self._most_rows * self._task.request_rows or any(each == size for _, each in ran):
                break
        return True

    def _form(self, size: int, *, copies: int, gap: float = _GAP) -> Statistics | None:
        """Tries for batches of this size, and returns what ran. None if another try is of no use."""
        task, rows = self._task, max(size // self._task.request_rows, 1)
        if self._client.now() > self._end:
            return None
        if rows <= self._most_rows:
            if (ran := self._send(copies, rows=rows, gap=task.queue_delay + gap)) is not None or rows == 1:
                return ran
            # Some models take only one row of each request, though they batch.
            self._most_rows = rows - 1 if rows > 3 else 1
        if size > task.batch_limit or (ran := self._send(rows + self._leaders)) is None:
            return None
        if all(each != size for _, each in ran):
            # Fewer or more of the burst went ahead than was thought.
            change = 1 if max((each for _, each in ran), default=0) < size else -1
            self._leaders = min(max(self._leaders + change, 0), 2 * task.most_instances)
        return ran

    def _send(self, count: int, *, rows: int = 1, gap: float = 0) -> Statistics | None:
        """What ran, or None if a request was refused."""
        burst = [self._stack(self._alike, self._turn + place, rows) for place in range(count)]
        self._turn += count
        replies = self._client.send(burst, rows=rows, gap=gap)
        before, self._latest = self._latest, self._client.statistics()
        if any(reply.error for reply in replies):
            self._refused = True
            return None
        return since(before, self._latest)

    def _stack(self, requests: Sequence[Request], start: int, rows: int) -> Request:
        start %= len(requests)
        return stacked(list(islice(cycle(requests), start, start + rows)), self._task.batched)
