"""Finding whether a model pays for each new batch size, and paying for all of them if it does.

Times are Triton's own, for each model and batch size, so neither a queue nor a slow client is in them.
"""

from collections import defaultdict
from statistics import median

from tritune.loadgen.probe.client import Client, Executions, Statistics, since
from tritune.loadgen.probe.report import Warming
from tritune.loadgen.probe.requests import Request
from tritune.loadgen.probe.task import Task

LEAST_COST = 0.025
"""Less is lost in the scheduler's noise."""
LEAST_SHARE = 0.5
"""Of a batch's usual time."""
# Small, so quick, and each past another power of two, since some backends plan for a range of sizes.
_TELLING_SIZES = (3, 5, 9, 2, 17)
_LOOKING_SECONDS = 1.0
# Long enough for an idle instance to take one request before the next could join it.
_GAP = 0.004


def warm(client: Client, task: Task, request: Request) -> Warming:
    # The start of a sequence meets the same batch sizes as the whole.
    run = _Run(client, task, request[:3])
    cost, usual, first_request = task.size_cost, 0.0, 0.0
    if cost is None:
        first_request = run.first_request()
        cost, usual = run.size_cost()
    warmed, missed = run.every_size(cost) if cost else (0, 0)
    broke = run.refused and all(client.send([run.request])[0].error for _ in range(2))
    return Warming(first_request, cost, usual, warmed, missed, broke)


class _Run:
    def __init__(self, client: Client, task: Task, request: Request) -> None:
        self._client, self._task, self.request = client, task, request
        self._before = self._latest = client.statistics()
        self._times: dict[tuple[str, int], list[float]] = defaultdict(list)
        self._most_rows, self._leaders = task.most_rows, 0 if task.queue_delay or task.sequence else task.most_instances
        self.refused = False

    def first_request(self) -> float:
        """From what Triton counted before the probe began, less what as many requests take now."""
        self._send(1)
        excess = 0.0
        for name, instances in self._task.instances.items():
            paid, times = self._before.get((name, 1), Executions()), self._times[name, 1]
            if paid.batches and times:
                own = (paid.seconds - paid.batches * min(times)) / min(paid.batches, instances)
                excess += own if own > 2 * min(times) else 0
        return excess

    def size_cost(self) -> tuple[float | None, float]:
        """What a new size costs, and what its batch takes later. One slow batch may be chance, so it takes two."""
        unseen = {size for name, own in self._task.sizes.items() for size in own if (name, size) not in self._latest}
        order = [*(size for size in _TELLING_SIZES if size in unseen), *sorted(unseen - {1, *_TELLING_SIZES})]
        began, found = self._client.now(), {}
        for size in order[: len(_TELLING_SIZES)]:
            # Each instance may pay once, and one more batch then shows the usual time.
            for _ in range(self._task.most_instances + 1):
                self._form(size, copies=1)
            if any(self._costly(size)):
                self._form(size, copies=1)
            if any(len(self._times[name, size]) > 1 for name in self._task.sizes):
                found[size] = self._costly(size)
            costly = [pair for pair in found.values() if pair[0]]
            if len(costly) >= 2:
                return median(cost for cost, _ in costly), median(usual for _, usual in costly)
            if not costly and len(found) >= (2 if self._client.now() - began > _LOOKING_SECONDS else 3):
                break
        if len(found) == 1:
            ((cost, usual),) = found.values()
            return (cost, usual) if cost > 4 * max(LEAST_COST, LEAST_SHARE * usual) else (None, 0)
        return 0 if found else None, 0

    def every_size(self, cost: float) -> tuple[int, int]:
        """Returns how many sizes ran, and how many did not."""
        task, end = self._task, self._client.now() + self._task.warming_seconds
        sizes = sorted({size for own in task.sizes.values() for size in own})
        for size in sizes:
            for _ in range(2 * task.most_instances + 3):
                if self._client.now() > end or self._is_warm(size, cost):
                    break
                if not self._form(size, copies=task.most_instances):
                    break
        missed = sum(any((name, size) not in self._latest for name in self._meeting(size)) for size in sizes)
        return len(sizes) - missed, missed

    def _meeting(self, size: int) -> list[str]:
        return [name for name, own in self._task.sizes.items() if size in own]

    def _is_warm(self, size: int, cost: float) -> bool:
        """Triton does not say which instance ran a batch, so several are warm once a further round finds none slow."""
        for name in self._meeting(size):
            instances, times = self._task.instances[name], self._times[name, size]
            if instances == 1:
                if (name, size) not in self._latest:
                    return False
            elif len(times) < 2 * instances or max(times[-instances:]) > min(times) + cost / 2 / instances:
                return False
        return True

    def _costly(self, size: int) -> tuple[float, float]:
        """The cost and the usual time at the model that pays most, or zeros."""
        found = [(0.0, 0.0)]
        for name, instances in self._task.instances.items():
            times = self._times[name, size]
            if (name, size) not in self._before and (later := times[instances:] or times[1:]):
                usual = median(later)
                if times[0] - usual > max(LEAST_COST, LEAST_SHARE * usual):
                    found.append((times[0] - usual, usual))
        return max(found)

    def _form(self, size: int, *, copies: int) -> bool:
        """Tries for batches of this size. Returns whether another try is of any use."""
        task = self._task
        if size <= self._most_rows:
            if self._send(copies, rows=size, gap=task.queue_delay + _GAP) is not None:
                return True
            # Some models take only one row of each request, though they batch.
            self._most_rows = size - 1 if size > 3 else 1
        if size > task.batch_limit or (ran := self._send(size + self._leaders)) is None:
            return False
        largest = max((each for _, each in ran), default=0)
        if all((name, size) not in ran for name in self._meeting(size)):
            # Fewer or more of the burst went ahead than was thought.
            self._leaders = min(max(self._leaders + (1 if largest < size else -1), 0), 2 * task.most_instances)
        return True

    def _send(self, count: int, *, rows: int = 1, gap: float = 0) -> Statistics | None:
        """What ran, or None if a request was refused."""
        replies = self._client.send([self.request] * count, rows=rows, gap=gap)
        before, self._latest = self._latest, self._client.statistics()
        ran = since(before, self._latest)
        if any(reply.error for reply in replies):
            self.refused = True
            return None
        for key, each in ran.items():
            self._times[key] += [each.seconds / each.batches] * each.batches
        return ran
