"""Makes the values that no file gives."""

from collections.abc import Iterator
from itertools import cycle, islice, repeat
from math import ceil, prod

import numpy as np

from tritune.api.inputs import Input
from tritune.triton.inputs import lengths, shapes, values
from tritune.triton.inputs.plan import Tensor
from tritune.triton.inputs.values import Shape, Value

FEWEST_REQUESTS = 2
# Valid as a token id, a mask, a segment id, a class and a pixel.
_DEFAULT_SPAN = (0, 1)
_DEFAULT_STRING_LENGTH = 32
# Mostly letters, with enough spaces that a tokenizer sees words.
_ALPHABET = np.frombuffer(b"abcdefghijklmnopqrstuvwxyz     ", np.uint8)


def shape_of(tensor: Tensor, entry: Input, length: int | None = None) -> Shape:
    """If its length varies, by default the longest."""
    shape = tensor.dims if entry.shape is None else entry.shape
    if entry.length is None or tensor.datatype == "BYTES":
        return shapes.smallest(shape)
    return tuple(length or entry.length.ends[1] if size == -1 else size for size in shape)


def span(entry: Input) -> tuple[float, float]:
    if entry.constant is not None:
        return entry.constant, entry.constant
    return _DEFAULT_SPAN if entry.range is None else (entry.range.min, entry.range.max)


def is_random(entry: Input) -> bool:
    return entry.length is not None or (entry.constant is None and entry.text is None)


def size(tensor: Tensor, entry: Input) -> int:
    """Bytes in one request: on average for text, and at most for a length that varies."""
    count = prod(shape_of(tensor, entry))
    if entry.text is not None:
        return count * len(values.framed(map(values.utf8, entry.text))) // len(entry.text)
    if tensor.datatype == "BYTES":
        return count * (len(values.framed([b""])) + (entry.length.ends[1] if entry.length else _DEFAULT_STRING_LENGTH))
    return count * values.NUMERIC_TYPES[tensor.datatype].itemsize


def requests_needed(tensor: Tensor, entry: Input) -> int:
    """How many requests it takes to send every string."""
    return ceil(len(entry.text) / max(1, prod(shape_of(tensor, entry)))) if entry.text else 1


def generate(tensor: Tensor, entry: Input, seed: int, requests: int = lengths.REQUESTS) -> Iterator[Value]:
    """An endless row of values, which no other input has any effect on. Its lengths repeat after `requests`."""
    random = np.random.default_rng([seed, *values.utf8(tensor.name)])
    strings = cycle([values.framed([values.utf8(text)]) for text in entry.text or ()])
    for length in cycle(lengths.in_order(entry.length, requests, seed)) if entry.length else repeat(None):
        count = prod(shape := shape_of(tensor, entry, length))
        if entry.text is not None:
            yield Value(shape, b"".join(islice(strings, count)))
        elif tensor.datatype == "BYTES":
            yield Value(shape, _strings(random, count, length or _DEFAULT_STRING_LENGTH))
        else:
            yield Value(shape, _numbers(random, count, tensor.datatype, *span(entry)))


def _strings(random: np.random.Generator, count: int, characters: int) -> bytes:
    return values.framed(row.tobytes() for row in random.choice(_ALPHABET, (count, characters)))


def _numbers(random: np.random.Generator, count: int, datatype: str, low: float, high: float) -> bytes:
    if not values.is_float(datatype):
        dtype = values.NUMERIC_TYPES[datatype]
        return values.packed(random.integers(int(low), int(high), count, dtype, endpoint=True), datatype)
    if low == high:
        return values.packed(np.array([float(low)]), datatype) * count
    # Not uniform(), in which high - low can overflow.
    share = random.random(count)
    low, high = float(low), float(high)
    return values.packed(np.clip(low * (1 - share) + high * share, low, high), datatype)
