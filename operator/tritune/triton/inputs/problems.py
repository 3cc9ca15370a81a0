"""How a mistake in the inputs is reported. No message quotes a value: the data may be private."""

import difflib
import json
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from tritune.api.reasons import Failure, Reason
from tritune.triton.inputs.plan import InputPlan

# perf_analyzer holds the data about three times over while it starts, and a record of each request for each thread.
MAX_BYTES = 512 * 2**20
MAX_REQUESTS = 50_000
_LISTED_NAMES = 12


class InputError(Exception):
    """One mistake: its cause and its fix. Whoever catches it adds where it is."""


class InputErrors:
    """Collects mistakes, so that the user sees them all at once."""

    def __init__(self) -> None:
        self._lines: list[str] = []

    def __len__(self) -> int:
        return len(self._lines)

    def add(self, place: str, message: str) -> None:
        self._lines.append(f"{place}: {message}")

    @contextmanager
    def at(self, place: str) -> Iterator[None]:
        try:
            yield
        except InputError as problem:
            self.add(place, str(problem))

    def raise_any(self) -> None:
        if len(self._lines) == 1:
            raise Failure(Reason.INVALID_INPUT, self._lines[0])
        if self._lines:
            raise Failure(Reason.INVALID_INPUT, "\n- ".join([f"{len(self)} problems with the inputs:", *self._lines]))


def quoted(name: str) -> str:
    """A name as YAML takes it, safe to print whatever it holds."""
    return json.dumps(name[:200], ensure_ascii=False).encode(errors="backslashreplace").decode()


def place_of(plan: InputPlan, name: str, field: str = "") -> str:
    """The job's field for an input, which need not be listed yet."""
    for index, entry in enumerate(plan.inputs):
        if entry.name == name:
            return f"{plan.field}.inputs[{index}]{field and '.'}{field} (input {quoted(name)})"
    return f"{plan.field}.inputs (input {quoted(name)})"


def suggestion(name: str, known: Iterable[str]) -> str:
    by_lower = {candidate.lower(): candidate for candidate in known}
    nearest = difflib.get_close_matches(name.lower(), by_lower, n=1)
    return f" Did you mean {quoted(by_lower[nearest[0]])}?" if nearest else ""


def unknown_input(plan: InputPlan, name: str) -> str:
    names = [tensor.name for tensor in plan.tensors]
    listed = ", ".join(map(quoted, names[:_LISTED_NAMES])) + (", ..." if len(names) > _LISTED_NAMES else "")
    return f"model {quoted(plan.model)} has no such input.{suggestion(name, names)} Its inputs: {listed or 'none'}."


def require_room(size: int, requests: int = 1) -> None:
    if size > MAX_BYTES:
        raise InputError(f"the data is above the limit of {MAX_BYTES >> 20} MiB in all. Use fewer or smaller requests.")
    if requests > MAX_REQUESTS:
        raise InputError(f"there are more than {MAX_REQUESTS} requests, which is the limit. Use a sample of them.")
