"""A model that sleeps, behind Triton's dynamic batcher, request by request."""

import heapq
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from tritune.api.results import Settings
from tritune.triton.config import ModelConfig

# A request's way to the server and back, and the client's time to send one.
ROUND_TRIP = 0.0008
SENDING = 0.0001


@dataclass(frozen=True)
class Model:
    config: str
    """Its config.pbtxt."""
    call_ms: float = 30
    item_ms: float = 1
    cores: float = math.inf
    """Instances past this many take turns."""
    load_error: Callable[[Settings], str | None] = lambda settings: None
    batch_error: Callable[[int], str | None] = lambda items: None
    """Asked for each batch."""
    pause: tuple[float, float] = (math.inf, 0)
    """After every so many seconds of work, an instance stops for so many."""
    leak_mib: Callable[[int], float] = lambda items: 0
    """What a batch leaves behind."""
    aging: Callable[[int], float] = lambda items: 0
    """The share by which a batch slows every later one."""
    first_time_ms: float = 0
    """What an instance pays when it first sees a batch size."""
    warms_on_zeros: bool = True
    """Whether the samples of model_warmup take the way of real requests through it."""
    instance_mib: float = 100
    answer_drift: Callable[[int], float] = lambda items: 0
    """The share of its norm by which an answer moves in a batch of so many items."""
    variant: Callable[[ModelConfig], Mapping[str, Any]] = lambda config: {}
    """The fields of this class that differ under a config, as a backend's options make them."""


@dataclass
class _Instance:
    free_at: float = 0
    worked: float = 0
    sizes_seen: set[int] = field(default_factory=set)


class Batch(NamedTuple):
    sent: list[float]
    """When the client sent each of its requests."""
    began: float
    ended: float
    error: str | None


class Loaded:
    """A model under one config. `slowdown` gives what the machine does to a batch that begins at a moment."""

    def __init__(self, model: Model, settings: Settings, slowdown: Callable[[float], float]) -> None:
        self.model, self.settings, self._slowdown = model, settings, slowdown
        self.instances = [_Instance() for _ in range(settings.instance_count)]
        self.memory_mib, self._age = model.instance_mib * settings.instance_count, 1.0
        self.executions: dict[int, tuple[int, float]] = {}
        """The count and the seconds of the batches of each size."""

    def serve(self, sent: list[float], size: int, *, again_until: float = -math.inf) -> Iterator[Batch]:
        """`sent` is a heap of the requests' times. Until `again_until`, each answer brings a new request."""
        delay = self.settings.max_queue_delay_microseconds / 1e6
        most = max(self.settings.max_batch_size // size, 1) if self.settings.dynamic_batching else 1
        preferred = max(max(self.settings.preferred_batch_sizes, default=most * size) // size, 1)
        while sent:
            instance = min(self.instances, key=lambda each: each.free_at)
            taken = [heapq.heappop(sent)]
            began = max(instance.free_at, taken[0])
            while sent and len(taken) < min(preferred, most) and sent[0] <= max(began, taken[0] + delay):
                taken.append(heapq.heappop(sent))
            began = max(began, taken[-1] if len(taken) == min(preferred, most) else taken[0] + delay)
            # Once a queue delay has passed, Triton no longer stops at the preferred size.
            while delay and began >= taken[0] + delay and sent and len(taken) < most and sent[0] <= began:
                taken.append(heapq.heappop(sent))
            ended = self.execute(instance, len(taken) * size, began)
            for place in range(len(taken) if ended < again_until else 0):
                heapq.heappush(sent, ended + ROUND_TRIP + place * SENDING)
            yield Batch(taken, began, ended, self.model.batch_error(len(taken) * size))

    def execute(self, instance: _Instance, items: int, began: float) -> float:
        """Returns when the batch ends."""
        model = self.model
        busy = 1 + sum(other.free_at > began for other in self.instances if other is not instance)
        seconds = (model.call_ms + model.item_ms * items) / 1000 * max(1, busy / model.cores)
        seconds *= self._age * self._slowdown(began)
        instance.worked += seconds
        if instance.worked > model.pause[0]:
            instance.worked, seconds = 0, seconds + model.pause[1]
        if items not in instance.sizes_seen:
            instance.sizes_seen.add(items)
            seconds += model.first_time_ms / 1000
        self.memory_mib += model.leak_mib(items)
        self._age += model.aging(items)
        count, total = self.executions.get(items, (0, 0))
        self.executions[items] = count + 1, total + seconds
        instance.free_at = began + seconds
        return instance.free_at
