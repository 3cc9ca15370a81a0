"""Reading the rendered inputs, and choosing among them."""

import base64
import json
import random
from collections import defaultdict
from collections.abc import Container, Sequence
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


def stacked(rows: Sequence[Request], batched: Container[str]) -> Request:
    """The first, with the data of them all in each input that is batched."""
    if len(rows) == 1:
        return rows[0]
    data = [{value.name: value.data for value in row[0]} for row in rows]
    joined = (
        value._replace(data=b"".join(row[value.name] for row in data)) if value.name in batched else value
        for value in rows[0][0]
    )
    return (tuple(joined),)


def read(path: Path) -> list[Request]:
    return list(map(_request, json.loads(path.read_bytes())["data"]))


def chosen(requests: Sequence[Request], most: int) -> list[Request]:
    """Distinct requests from all over the file, in an order whose every beginning has some that can share a batch."""
    entries = list(requests)
    random.Random(0).shuffle(entries)
    by_shape = defaultdict(list)
    for request in dict.fromkeys(entries):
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
