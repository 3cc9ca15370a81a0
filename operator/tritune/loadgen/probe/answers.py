"""Collecting a model's answers: to each request alone, and in bursts that share batches."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import cycle, islice

from tritune.loadgen.probe.client import Client, since
from tritune.loadgen.probe.report import Answer, Answers
from tritune.loadgen.probe.requests import Request, shape_of
from tritune.loadgen.probe.task import Task

ALONE_SECONDS = 1.0
"""For one pass over the requests: 32 of them for a 30 ms model."""
BURST_SECONDS = 2.5
# A slow model gets this many requests all the same, unless even they take longer than _PATIENCE.
_FEWEST_REQUESTS = 8
_PATIENCE = 4.0
# With fewer repeats, a random label could agree with itself by chance.
_FEWEST_REPEATS = 12
_LARGEST_BURST = 1024
_FULL_BURSTS = 2
_TRIES_AT_A_FULL_BATCH = 8
# The user's queue policy at work, which says nothing about answers.
_SHED = re.compile("Exceeds maximum queue size|Request timeout expired")


def collect(client: Client, task: Task, requests: Sequence[Request]) -> Answers:
    run, began = _Run(client, task, requests), client.now()
    used = run.alone(range(len(requests)), fewest=max(_FEWEST_REQUESTS, 2 * task.most_instances))
    seconds_each = (client.now() - began) / used
    if task.purpose == "reference":
        for number in range(used):
            run.send([number])
        repeats = _FEWEST_REPEATS - used
    else:
        # Triton gives idle instances a request in turn.
        used, repeats = len(requests), 2 * task.most_instances - used
    run.alone(list(islice(cycle(range(used)), max(repeats, 0))), fewest=0)
    by_shape = defaultdict(list)
    for number, request in enumerate(requests[:used]):
        by_shape[shape_of(request)].append(number)
    groups = sorted(by_shape.values(), key=len, reverse=True)
    if run.answers:
        run.together(groups)
    error = run.errors[0][-2000:] if run.errors else None
    return Answers(run.answers, used, len(groups[0]) > 1, sorted(run.sizes), len(run.errors), error, seconds_each)


def growing_sizes(limit: int) -> Iterator[int]:
    """Below the limit: each up to 8, and then 12, 16, 24, 32 and so on."""
    size = 2
    while size < limit:
        yield size
        size += 1 if size < 8 else 2 ** (size.bit_length() - 2)


class _Run:
    def __init__(self, client: Client, task: Task, requests: Sequence[Request]) -> None:
        self._client, self._task, self._requests = client, task, requests
        self.answers: list[Answer] = []
        self.errors: list[str] = []
        self.sizes: set[int] = set()

    def alone(self, numbers: Sequence[int], *, fewest: int) -> int:
        """Returns how many there was time for."""
        began = self._client.now()
        for done, number in enumerate(numbers):
            if done >= 2 and self._client.now() - began > (_PATIENCE if done < fewest else ALONE_SECONDS):
                return done
            self.send([number])
        return len(numbers)

    def together(self, groups: list[list[int]]) -> None:
        """`groups` are the requests by shape, the largest first."""
        limit, instances, client = self._task.batch_limit, self._task.most_instances, self._client
        every = sorted(number for group in groups for number in group)
        turns = [cycle(group) for group in groups if len(group) > 1] or [cycle(group) for group in groups]
        # Idle instances each take one request at once, and only the rest wait to be batched.
        full, began = min(instances * (limit + 1), _LARGEST_BURST), client.now()

        def has_time(share: float) -> bool:
            return client.now() - began < share * BURST_SECONDS

        for place, (size, turn) in enumerate(zip(growing_sizes(limit), cycle(turns))):
            if place == 0 or has_time(0.6):
                self.send(list(islice(turn, size + (0 if self._task.queue_delay else instances))))
        for tries in range(_TRIES_AT_A_FULL_BATCH if limit > 1 else 1):
            if tries and (not has_time(1) or (tries >= _FULL_BURSTS and limit in self.sizes)):
                break
            # A fast model needs a longer burst before a queue stands.
            self.send(list(islice(turns[0], min(full * max(tries, 1), _LARGEST_BURST))))
        # All shapes at once, which a model with ragged batches puts together.
        left = set(every) - {answer.request for answer in self.answers if answer.batch}
        waiting = every if len(groups) > 1 else sorted(left)
        for start in range(0, len(waiting) if limit > 1 else 0, full):
            if has_time(1.2) or (start == 0 and len(groups) > 1):
                self.send(list(islice(cycle(waiting), start, start + full)))

    def send(self, numbers: list[int]) -> None:
        before = self._client.statistics() if len(numbers) > 1 else None
        replies, batch = self._client.send([self._requests[number] for number in numbers]), 0
        if before is not None:
            sizes = {size for _, size in since(before, self._client.statistics())}
            self.sizes |= sizes
            batch = max(sizes, default=min(len(numbers), self._task.batch_limit))
        for number, reply in zip(numbers, replies, strict=True):
            if reply.error is None:
                self.answers.append(Answer(number, batch, reply.outputs))
            elif not (batch and _SHED.search(reply.error)):
                self.errors.append(reply.error)
