"""Reading perf_analyzer's export file."""

import json
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tritune.api.llm import MOST_TOKENS


class Stream(NamedTuple):
    """The answer to one request. Times are in seconds, from any one moment."""

    sent: float
    times: NDArray[np.float64]
    """Of each response that held a token."""
    tokens: NDArray[np.int64]
    input_tokens: int | None


def streams(text: str, *, counts_input: bool, counts_output: bool) -> list[Stream]:
    """In the order of sending. A count that was not asked for is exported as garbage, so it is not read."""

    def reduced(entry: dict[str, Any]) -> Any:
        """As it is parsed, since a million responses would take a gigabyte as dicts."""
        if "response_timestamps" in entry:
            return _stream(entry)
        if not entry.keys() & {"text_output", "num_output_tokens"}:
            return entry
        tokens = entry.get("num_output_tokens") if counts_output else None
        tokens = tokens if _is_a_count(tokens) else int(not counts_output or bool(entry.get("text_output")))
        read = entry.get("num_input_tokens") if counts_input else None
        return tokens, read if _is_a_count(read) else None

    (experiment,) = json.loads(text, object_hook=reduced, strict=False)["experiments"]
    return sorted((each for each in experiment["requests"] if len(each.times)), key=lambda each: each.sent)


def _is_a_count(value: object) -> bool:
    return isinstance(value, int) and 0 <= value <= 2 * MOST_TOKENS


def _stream(entry: dict[str, Any]) -> Stream:
    # The response that only ends a stream has no outputs.
    outputs = [each if isinstance(each, tuple) else (0, None) for each in entry["response_outputs"]]
    counts = [tokens for tokens, _ in outputs]
    given = list(filter(None, counts))
    if len(given) > 3 and all(earlier < later for earlier, later in pairwise(given)):  # the tokens so far
        counts = np.diff(np.maximum.accumulate(counts), prepend=0).tolist()
    kept = [(time, tokens) for time, tokens in zip(entry["response_timestamps"], counts, strict=False) if tokens]
    return Stream(
        entry["timestamp"] / 1e9,
        np.array([time for time, _ in kept], np.float64) / 1e9,
        np.array([tokens for _, tokens in kept], np.int64),
        next((read for _, read in outputs if read), None),
    )
