"""Cutting a request along its first dimension and joining it again, for a config that takes that otherwise."""

import struct
from collections.abc import Iterator, Sequence
from itertools import pairwise

from tritune.api.reasons import Failure, Reason
from tritune.triton.inputs.plan import InputPlan
from tritune.triton.inputs.values import Request, Value


def steps_of(plan: InputPlan, request: Request) -> list[Request]:
    """What perf_analyzer stacks into this request again."""
    if (rows := plan.rows) is None:
        return [request]
    if other := {value.shape[0] for value in request.values()} - {rows}:
        raise Failure(
            Reason.INVALID_INPUT,
            f"{plan.field}.inputs gives a request {rows} rows, and the files have one of {min(other)}. To tune the "
            f"batch dimension, give all requests the same number of rows. Or remove {plan.field}.space.maxBatchSize.",
        )
    strings = {tensor.name for tensor in plan.tensors if tensor.datatype == "BYTES"}
    cut = {name: _rows(value, rows, is_text=name in strings) for name, value in request.items()}
    return [{name: own[row] for name, own in cut.items()} for row in range(rows)]


def joined(rows: Sequence[Request], added: Request) -> Request:
    """One request of these rows, each with the added inputs."""
    wholes = [row | added for row in rows]
    return {
        name: Value((len(rows), *value.shape), b"".join(row[name].data for row in wholes))
        for name, value in wholes[0].items()
    }


def _rows(value: Value, rows: int, *, is_text: bool) -> list[Value]:
    if not value.data:
        return [Value(value.shape[1:], b"")] * rows
    starts = list(_string_starts(value.data)) if is_text else range(len(value.data))
    edges = (*starts[:: len(starts) // rows], len(value.data))
    return [Value(value.shape[1:], value.data[start:end]) for start, end in pairwise(edges)]


def _string_starts(data: bytes) -> Iterator[int]:
    start = 0
    while start < len(data):
        yield start
        start += 4 + struct.unpack_from("<I", data, start)[0]
