"""Tensors in Triton's wire format."""

import struct
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tritune.triton.inputs.problems import InputError

Shape = tuple[int, ...]

# NumPy has no bfloat16, so its bits are held as integers.
NUMERIC_TYPES: dict[str, np.dtype[Any]] = {
    "BOOL": np.dtype("?"),
    **{f"UINT{8 * size}": np.dtype(f"<u{size}") for size in (1, 2, 4, 8)},
    **{f"INT{8 * size}": np.dtype(f"<i{size}") for size in (1, 2, 4, 8)},
    **{f"FP{8 * size}": np.dtype(f"<f{size}") for size in (2, 4, 8)},
    "BF16": np.dtype("<u2"),
}
_LARGEST_BF16 = float.fromhex("0x1.fep127")
_LENGTH = struct.Struct("<I")


@dataclass(frozen=True)
class Value:
    """One input of one request, without the batch dimension."""

    shape: Shape
    data: bytes


Request = dict[str, Value]


def is_float(datatype: str) -> bool:
    return datatype.startswith(("FP", "BF"))


def bounds(datatype: str) -> tuple[float, float]:
    if datatype == "BOOL":
        return 0, 1
    if is_float(datatype):
        largest = _LARGEST_BF16 if datatype == "BF16" else float(np.finfo(NUMERIC_TYPES[datatype]).max)
        return -largest, largest
    limits = np.iinfo(NUMERIC_TYPES[datatype])
    return limits.min, limits.max


def require_fit(datatype: str, lowest: float, highest: float, *, whole: bool) -> None:
    low, high = bounds(datatype)
    if not (whole or is_float(datatype)):
        raise InputError(f"the input is {datatype}, which holds only whole numbers. Give whole numbers.")
    if lowest < low or highest > high:
        span = f"{low:.5g} to {high:.5g}" if is_float(datatype) else f"{low} to {high}"
        raise InputError(f"the input is {datatype}, which holds only {span}. Give values in that range.")


def converted(array: NDArray[Any], datatype: str) -> bytes:
    """The user's numbers in the input's type. They may be rounded to a shorter float, and never change otherwise."""
    if array.dtype.kind not in "biuf":
        raise InputError(f"the input is {datatype}, but the values are not real numbers. Give numbers.")
    fractional = array.dtype.kind == "f"
    # A float input takes infinity and NaN, as masks and missing values use them.
    checked = array[np.isfinite(array)] if fractional and is_float(datatype) else array
    if checked.size:
        whole = not fractional or bool((checked == np.floor(checked)).all())
        require_fit(datatype, checked.min().item(), checked.max().item(), whole=whole)
    return packed(array, datatype)


def packed(array: NDArray[Any], datatype: str) -> bytes:
    """Numbers that are known to fit."""
    if datatype != "BF16":
        return array.astype(NUMERIC_TYPES[datatype], copy=False).tobytes()
    singles = array.astype("<f4").ravel()
    bits = singles.view("<u4")
    nearest_even = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16
    return np.where(np.isnan(singles), 0x7FC0, nearest_even).astype("<u2").tobytes()


def framed(strings: Iterable[bytes]) -> bytes:
    return b"".join(part for string in strings for part in (_LENGTH.pack(len(string)), string))


def count_frames(data: bytes) -> int | None:
    """How many BYTES elements the data is, or None if it is not a row of them."""
    count = offset = 0
    while offset + _LENGTH.size <= len(data):
        offset += _LENGTH.size + _LENGTH.unpack_from(data, offset)[0]
        count += 1
    return count if offset == len(data) else None


def utf8(text: str) -> bytes:
    try:
        return text.encode()
    except UnicodeEncodeError:
        raise InputError("a string holds half of a surrogate pair. Write the character itself.") from None
