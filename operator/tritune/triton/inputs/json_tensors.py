"""One tensor as JSON gives it: a flat list, nested lists, or base64."""

import base64
from dataclasses import dataclass
from itertools import chain
from math import prod
from typing import Any

import numpy as np

from tritune.triton.inputs import shapes, values
from tritune.triton.inputs.plan import Tensor
from tritune.triton.inputs.problems import InputError, require_room
from tritune.triton.inputs.values import Shape, Value


@dataclass(frozen=True)
class Elements:
    """A tensor's elements in order. `nesting` is the shape that its lists had, if they were nested."""

    items: list[Any]
    nesting: Shape | None


def from_step(given: Any, tensor: Tensor, job_shape: Shape | None, *, batched: bool) -> Value:
    """A tensor of perf_analyzer's format, whose shape may be left to the job, the model or the count."""
    shape, content = job_shape, given
    if isinstance(given, dict):
        shape = _shape(given["shape"]) if "shape" in given else job_shape
        content = given if "b64" in given else given.get("content")
    if isinstance(content, dict) and isinstance(content.get("b64"), str):
        data, count = _from_base64(content["b64"], tensor.datatype)
    elif isinstance(content, list):
        elements = _flattened(content)
        shape = elements.nesting if shape is None else shape
        data, count = _encoded(elements.items, tensor.datatype), len(elements.items)
    else:
        raise InputError('the value has no list of elements. Write [...], {"content": [...]} or {"b64": "..."}.')
    return Value(shapes.settled(shape, count, tensor, batched=batched), data)


def from_body(given: dict[str, Any], tensor: Tensor, *, batched: bool) -> list[Value]:
    """A tensor of a KServe request: one value for each row of its batch."""
    if given.get("datatype", tensor.datatype) != tensor.datatype:
        raise InputError(f"its datatype is not the model's. Make it {tensor.datatype}.")
    if not isinstance(given.get("data"), list):
        raise InputError('it has no "data" list. Put the values there: binary data and shared memory are not read.')
    whole = _shape(given.get("shape"))
    rows, shape = (whole[0], whole[1:]) if shapes.has_batch_dimension(whole, tensor, batched=batched) else (1, whole)
    if not shapes.fits(shape, tensor.dims):
        taken = [-1, *tensor.dims] if batched and not tensor.is_shape_tensor else list(tensor.dims)
        raise InputError(f"the shape {list(whole)} does not fit the model's {taken}. Make it fit.")
    items = _flattened(given["data"]).items
    shapes.require_count(len(items), whole, tensor)
    if rows == 0:
        raise InputError("its batch dimension is 0, so it holds no request. Give it a row.")
    require_room(0, rows)
    step = prod(shape)
    return [Value(shape, _encoded(items[row * step : (row + 1) * step], tensor.datatype)) for row in range(rows)]


def _shape(given: Any) -> Shape:
    """Some JSON writers give every number a fraction, as in 3.0."""
    if not isinstance(given, list) or not all(type(n) in (int, float) and 0 <= n < 2**31 and n % 1 == 0 for n in given):
        raise InputError('its "shape" is not a list of sizes. Give whole numbers, and no -1.')
    return tuple(map(int, given))


def _flattened(items: list[Any]) -> Elements:
    nesting = [len(items)]
    while list in (kinds := set(map(type, items))):
        if len(kinds) > 1 or len(set(map(len, items))) > 1:
            raise InputError("its nested lists differ in length or depth. Make them even, or give one flat list.")
        nesting.append(len(items[0]))
        items = list(chain.from_iterable(items))
    return Elements(items, tuple(nesting) if len(nesting) > 1 else None)


def _encoded(items: list[Any], datatype: str) -> bytes:
    kinds = set(map(type, items))
    if datatype == "BYTES":
        if kinds - {str}:
            raise InputError("the input is BYTES, but not every element is a string. Put each in quotes.")
        return values.framed(map(values.utf8, items))
    if kinds - {int, float, bool}:
        raise InputError(f"the input is {datatype}, but not every element is a number. Give numbers, without quotes.")
    if not items:
        return b""
    if values.is_float(datatype):
        try:
            return values.converted(np.array(items, np.float64), datatype)
        except OverflowError:
            raise InputError(f"a number is too large for {datatype}. Give values that it can hold.") from None
    # Checked as Python's numbers, since NumPy would pass large integers through a float.
    whole = float not in kinds or all(item % 1 == 0 for item in items)
    values.require_fit(datatype, min(items), max(items), whole=whole)
    return np.array([int(item) for item in items], values.NUMERIC_TYPES[datatype]).tobytes()


def _from_base64(text: str, datatype: str) -> tuple[bytes, int]:
    try:
        data = base64.b64decode("".join(text.split()), validate=True)
    except ValueError:
        raise InputError('its "b64" is not base64. Encode it again, with padding and the standard alphabet.') from None
    if datatype == "BYTES":
        count = values.count_frames(data)
        # Without lengths in front, it can only be one whole element, such as a JPEG file.
        return (values.framed([data]), 1) if count is None else (data, count)
    count, rest = divmod(len(data), values.NUMERIC_TYPES[datatype].itemsize)
    if rest:
        raise InputError(
            f'its "b64" holds {len(data)} bytes, which is no whole number of {datatype}. Encode that type.'
        )
    return data, count
