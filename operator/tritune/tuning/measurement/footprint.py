"""How many requests one run of perf_analyzer may send to a model, and stay within its memory.

It keeps a copy of every request's tensors, and has more of each request in flight:

    memory = its inputs + cost * (requests + 2 * requests in flight)

The cost is about a request's size in release 24.10, and twice that in later ones. So it is taken as twice the size of
the inputs, until a run has held enough to show it. That also finds large answers.
"""

import math
from dataclasses import dataclass, field

from tritune.api.metrics import MEBIBYTE
from tritune.api.pods import Resources
from tritune.api.results import Traffic
from tritune.loadgen.generator import AGENT_MEMORY, GENERATOR_MEMORY, InputSize, LoadCall, LoadOutput

PLANNED_SHARE = 0.8
"""Of what the limit leaves for requests."""
_BARE = 48 * MEBIBYTE
_RECORD_BYTES = 1024
_THREAD_BYTES = 256 * 1024
_IN_FLIGHT = 2


@dataclass
class Footprint:
    limit: int = GENERATOR_MEMORY
    _inputs: InputSize = field(default=InputSize(), init=False)
    _assumed: float = field(default=_RECORD_BYTES, init=False)
    _guessed: float = field(default=0, init=False)
    _seen: float = field(default=0, init=False)
    """The cost of one row: from the inputs, from a small or a killed run, and from runs that showed it."""

    @classmethod
    def within(cls, resources: Resources | None, models: int) -> "Footprint":
        """For one of that many models whose loads run together."""
        if given := resources and (resources.limits or {}).get("memory"):
            return cls(round(max(0.95 * _bytes(given) - AGENT_MEMORY, 0.4 * _bytes(given)) / models))
        asked = resources and (resources.requests or {}).get("memory")
        return cls(max(GENERATOR_MEMORY, round(_bytes(asked or 0) / models)))

    @property
    def is_known(self) -> bool:
        return bool(self._seen)

    def settle(self) -> None:
        """A run that was to show the cost has been made. If it could not, the assumed one stands."""
        self._seen = self._cost

    def most_requests(self, traffic: Traffic, in_flight: float) -> int:
        """At worst, all of them are in flight."""
        room = self._room(traffic)
        return math.floor(max(room - _IN_FLIGHT * in_flight, room / (1 + _IN_FLIGHT)))

    def most_concurrency(self, traffic: Traffic, rounds: int) -> int:
        return math.floor(self._room(traffic) / (rounds + _IN_FLIGHT))

    def note_inputs(self, call: LoadCall, output: LoadOutput) -> None:
        self._inputs = max(self._inputs, output.inputs)
        if not (call.shared_memory or call.module):
            row = 0.75 * output.inputs.bytes / output.inputs.steps  # of base64
            self._assumed = max(self._assumed, 2 * row + _RECORD_BYTES)

    def learn(self, peak: int | None, traffic: Traffic, requests: float, in_flight: float, *, is_exact: bool) -> None:
        """From a run that held about so many at its peak. Only an exact count may lower the cost."""
        held, rows = (
            (peak or 0) - _BARE - self._inputs.bytes,
            (requests + _IN_FLIGHT * in_flight) * traffic.client_batch_size,
        )
        # Reading the inputs takes twice their size for a moment.
        doubt = self._inputs.bytes + _BARE + _THREAD_BYTES * in_flight
        if held > doubt + self._free / 4:
            self._seen = max(held / rows, self._seen if is_exact else self._cost)
        elif held > doubt:
            self._guessed = max(held / rows, 0 if is_exact else self._guessed)
        elif peak and is_exact:
            self._guessed = min(self._guessed, doubt / rows)

    def outgrew(self, traffic: Traffic, requests: float, in_flight: float) -> None:
        """A run was killed after about so many, so the next may hold half as many at most."""
        cost = self._free / (requests + _IN_FLIGHT * min(in_flight, requests)) / traffic.client_batch_size
        self._guessed, self._seen = 2 * max(PLANNED_SHARE * cost, self._cost), 0

    @property
    def _cost(self) -> float:
        return self._seen or max(self._assumed, self._guessed)

    @property
    def _free(self) -> int:
        return max(self.limit - _BARE - self._inputs.bytes, 0)

    def _room(self, traffic: Traffic) -> float:
        """In requests that are held."""
        return PLANNED_SHARE * self._free / self._cost / traffic.client_batch_size


def _bytes(quantity: int | str) -> float:
    if not quantity:
        return 0
    from kubernetes.utils import parse_quantity

    return float(parse_quantity(quantity))  # type: ignore[no-untyped-call]
