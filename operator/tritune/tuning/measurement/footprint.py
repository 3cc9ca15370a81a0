"""How much memory and CPU perf_analyzer needs for one model.

It keeps a copy of each request's tensors until the request's window ends. What that comes to depends on its release
and on the answers, so it is learned from the runs so far.
"""

import math
from dataclasses import dataclass, field

from tritune.api.metrics import MEBIBYTE
from tritune.api.pods import Resources
from tritune.api.results import Traffic
from tritune.loadgen.generator import Needs, Windows
from tritune.tuning.measurement.windows import Timing

MOST_MEMORY = 16 * 1024 * MEBIBYTE
"""Unless the job gives a limit."""
PLANNED_SHARE = 0.6
"""Of what the limit leaves for requests. The next config may well be faster than was expected."""
_BARE = 48 * MEBIBYTE
_CPU_SECONDS_A_REQUEST, _CPU_SECONDS_A_BYTE = 1e-4, 0.5e-9
_LEAST = Needs()


@dataclass
class Footprint:
    limit: int = _LEAST.memory_limit
    is_fixed: bool = False
    """Whether the job gave the limit."""
    _base: int = field(default=_BARE, init=False)
    """With the inputs read, before any request."""
    _per_row: float = field(default=0, init=False)
    _most_rows: float = field(default=0, init=False)

    @classmethod
    def within(cls, resources: Resources | None, models: int) -> "Footprint":
        """For one of that many models whose loads run together."""
        if given := resources and (resources.limits or {}).get("memory"):
            return cls(round(0.9 * _bytes(given) / models), is_fixed=True)
        asked = resources and (resources.requests or {}).get("memory")
        return cls(max(_LEAST.memory_limit, round(_bytes(asked or 0) / models)))

    def needs(self, traffic: Traffic, timing: Timing, windows: Windows) -> Needs:
        rate, memory = _rate(traffic, timing), self._expected(traffic, timing, windows)
        cpus = rate * (_CPU_SECONDS_A_REQUEST + _CPU_SECONDS_A_BYTE * self._per_row * traffic.client_batch_size)
        wanted = round(self._base + (memory - self._base) / PLANNED_SHARE)
        limit = self.limit if self.is_fixed else max(self.limit, min(wanted, MOST_MEMORY))
        return Needs(max(_LEAST.cpus, cpus), min(max(_LEAST.memory, round(1.25 * memory)), limit), limit)

    def longest_window(self, traffic: Traffic, timing: Timing) -> float:
        """In seconds. It may be negative."""
        if not (self._per_row and (rate := _rate(traffic, timing))):
            return math.inf
        requests = PLANNED_SHARE * (self.limit - self._base) / self._per_row / traffic.client_batch_size
        return (requests - _in_flight(traffic, timing)) / rate

    def learn_base(self, peak: int | None) -> None:
        """From a run of a few requests, before any longer one."""
        if peak and not self._most_rows:
            self._base = peak
            if not self.is_fixed:  # large inputs must leave room for requests
                self.limit = max(self.limit, min(2 * peak, MOST_MEMORY))

    def learn(self, peak: int | None, traffic: Traffic, timing: Timing, windows: Windows) -> None:
        """The run with the most rows says the most, since threads and buffers count for least in it."""
        rows = _rows(traffic, timing, windows)
        if peak and rows and (rows >= self._most_rows or peak > 1.25 * self._expected(traffic, timing, windows)):
            self._per_row, self._most_rows = max(0, peak - self._base) / rows, rows

    def outgrew(self, needs: Needs) -> bool:
        """Doubles the limit that a run was killed at. Returns whether it could."""
        if self.is_fixed or needs.memory_limit >= max(self.limit, MOST_MEMORY):
            return False
        self.limit = min(2 * needs.memory_limit, MOST_MEMORY)
        return True

    def _expected(self, traffic: Traffic, timing: Timing, windows: Windows) -> float:
        return self._base + self._per_row * _rows(traffic, timing, windows)


def _rate(traffic: Traffic, timing: Timing) -> float:
    """Requests a second, or 0 while that is not known."""
    return traffic.request_rate or (1 / timing.request_gap if timing.request_gap else 0)


def _in_flight(traffic: Traffic, timing: Timing) -> float:
    return traffic.concurrency or _rate(traffic, timing) * timing.latency


def _rows(traffic: Traffic, timing: Timing, windows: Windows) -> float:
    return traffic.client_batch_size * (_rate(traffic, timing) * windows.seconds_each + _in_flight(traffic, timing))


def _bytes(quantity: int | str) -> float:
    if not quantity:
        return 0
    from kubernetes.utils import parse_quantity

    return float(parse_quantity(quantity))  # type: ignore[no-untyped-call]
