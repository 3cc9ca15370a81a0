"""Reducing an output to a few numbers from which its distance to another can still be told."""

import hashlib
import struct
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

WIDTH = 128
"""A distance is then off by 6 % of itself, as one standard error. It is exact for an output no longer than this."""
MOST_LABELS = 16
"""An output of more whole numbers than this is a mask, an image or a text, of which a part may change."""
PRECISION = {"BF16": 2.0**-7, "FP16": 2.0**-10, "FP32": 2.0**-23, "FP64": 2.0**-52}
# Masks use the largest float for infinity, and it would hide every other element.
_AS_GOOD_AS_INFINITE = 1e30

Vector = NDArray[np.float32]
_EMPTY: Vector = np.zeros(0, np.float32)


@dataclass(frozen=True, eq=False)
class Summary:
    """One output of one request."""

    digest: str
    datatype: str
    shape: str
    size: int
    whole: bool
    """Whether it holds only strings or whole numbers."""
    norm: float
    nans: int
    infinities: int
    direction: Vector
    """The sketch of the finite elements, over their norm."""
    marks: Vector
    """For a long whole output, a sketch whose squared distance to another counts the elements that differ."""

    def narrowed(self, width: int) -> Self:
        return replace(self, direction=fold(self.direction, width), marks=fold(self.marks, width))


def fold(sketch: Vector, width: int) -> Vector:
    """Adding buckets together gives the sketch that fewer buckets would have given."""
    if len(sketch) <= width:
        return sketch
    folded: Vector = np.pad(sketch, (0, -len(sketch) % width)).reshape(-1, width).sum(axis=0)
    return folded


def summarise(datatype: str, shapes: Sequence[Sequence[int]], data: bytes, seed: int) -> Summary:
    """`data` is in Triton's wire format. A stream or a sequence has several `shapes`, with their data joined."""
    key, shape = seed.to_bytes(8, "little"), repr([list(each) for each in shapes]).encode()
    digest = hashlib.blake2b(datatype.encode() + shape + data, digest_size=8, key=key).hexdigest()
    numbers = _numbers(datatype, data)
    finite = np.abs(numbers) < _AS_GOOD_AS_INFINITE
    nans, kept = int(np.isnan(numbers).sum()), np.where(finite, numbers, 0)
    # Past 1 / precision a float is whole whatever it means.
    whole = datatype not in PRECISION or bool(((kept == np.rint(kept)) & (abs(kept) < 1 / PRECISION[datatype])).all())
    norm = 0.0 if datatype == "BYTES" else float(np.linalg.norm(kept))
    return Summary(
        digest=digest,
        datatype=datatype,
        shape=hashlib.blake2b(shape, digest_size=4, key=key).hexdigest(),
        size=len(kept),
        whole=whole,
        norm=norm,
        nans=nans,
        infinities=len(kept) - int(finite.sum()) - nans,
        direction=_EMPTY if datatype == "BYTES" else _sketch(kept / (norm or 1), seed),
        marks=_sketch(_marks(kept), seed) if whole and len(kept) > MOST_LABELS else _EMPTY,
    )


def _numbers(datatype: str, data: bytes) -> NDArray[np.float64]:
    if datatype == "BYTES":
        return np.array([zlib.crc32(string) for string in _strings(data)], np.float64)
    if datatype == "BF16":
        return np.asarray((np.frombuffer(data, "<u2").astype("<u4") << 16).view("<f4"), np.float64)
    return np.asarray(np.frombuffer(data, np.dtype(datatype.lower().replace("fp", "float"))), np.float64)


def _strings(data: bytes) -> Iterator[bytes]:
    end = 0
    while end < len(data):
        start = end + 4
        end = start + struct.unpack_from("<I", data, end)[0]
        yield data[start:end]


def _marks(numbers: NDArray[np.float64]) -> NDArray[np.float64]:
    """A hash of each element and its place, scaled so that two hashes differ by 1 in the mean square."""
    mixed = (numbers + 0.0).view(np.uint64) + np.arange(len(numbers), dtype=np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):  # SplitMix64
        mixed = (mixed ^ (mixed >> np.uint64(shift))) * np.uint64(factor)
    return (mixed.astype(np.float64) / 2.0**64 - 0.5) * 6**0.5


def _sketch(numbers: NDArray[np.float64], seed: int) -> Vector:
    """A CountSketch, or a random rotation of what is short already."""
    if len(numbers) <= WIDTH:
        return np.asarray(_rotation(len(numbers), seed) @ numbers, np.float32)
    buckets, signs = _hashes(len(numbers), seed)
    return np.bincount(buckets, signs * numbers, WIDTH).astype(np.float32)


@lru_cache(maxsize=WIDTH)
def _rotation(size: int, seed: int) -> NDArray[Any]:
    q, r = np.linalg.qr(np.random.default_rng(seed).normal(size=(size, size)))
    return np.asarray(q * np.sign(np.diag(r)))


@lru_cache(maxsize=8)
def _hashes(size: int, seed: int) -> tuple[NDArray[Any], NDArray[Any]]:
    drawn = np.random.default_rng(seed).integers(0, 2 * WIDTH, size, np.int16)
    return drawn >> 1, (drawn & 1) * 2 - 1
