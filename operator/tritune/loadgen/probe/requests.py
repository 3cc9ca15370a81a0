"""Reading the rendered inputs, and choosing among them."""

import base64
import json
import random
from collections import defaultdict
from itertools import zip_longest
from pathlib import Path
from typing import Any, NamedTuple

# So that one endless sequence does not hold up the run.
MOST_STEPS = 64
_RUN_OF_ONE_SHAPE = 8


class Value(NamedTuple):
    name: str
    shape: tuple[int, ...]
    data: bytes


Request = tuple[tuple[Value, ...], ...]
"""The steps of a sequence, or else one step."""


def shape_of(request: Request) -> object:
    """Triton batches only requests that agree in this, unless the model takes ragged batches."""
    return tuple((value.name, value.shape) for value in request[0])


def read(path: Path, most: int) -> list[Request]:
    """Distinct requests from all over the file, in an order whose every beginning has some that can share a batch."""
    entries = json.loads(path.read_bytes())["data"]
    random.Random(0).shuffle(entries)
    by_shape = defaultdict(list)
    for request in dict.fromkeys(map(_request, entries)):
        by_shape[shape_of(request)].append(request)
    runs = (
        [group[start : start + _RUN_OF_ONE_SHAPE] for start in range(0, len(group), _RUN_OF_ONE_SHAPE)]
        for group in sorted(by_shape.values(), key=len, reverse=True)
    )
    return [request for turn in zip_longest(*runs) for run in turn for request in run or ()][:most]


def _request(entry: Any) -> Request:
    steps = entry if isinstance(entry, list) else [entry]
    return tuple(
        tuple(
            Value(name, tuple(given["shape"]), base64.b64decode(given.get("b64", ""))) for name, given in step.items()
        )
        for step in steps[:MOST_STEPS]
    )
