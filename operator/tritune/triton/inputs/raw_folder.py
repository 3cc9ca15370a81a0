"""perf_analyzer's folder of raw inputs: one request, with a file named after each input."""

import os
from pathlib import Path

from tritune.triton.inputs import files, shapes, values
from tritune.triton.inputs.plan import InputPlan, Tensor
from tritune.triton.inputs.problems import InputError
from tritune.triton.inputs.values import Shape, Value


def inputs_in(root: Path | None, folder: str, plan: InputPlan) -> list[str]:
    """Those that have a file there. Any other file may be an output, which perf_analyzer would compare."""
    names = (tensor.name for tensor in plan.tensors)
    # Path.is_file raises for a name that is too long.
    return [name for name in names if root and os.path.isfile(f"{root}/{folder}/{name}")]  # noqa: PTH113


def read(root: Path | None, folder: str, tensor: Tensor, shape: Shape | None, *, batched: bool) -> Value:
    """Numbers are in the input's own type, and each line of a BYTES input is one string."""
    ((label, path),) = files.find(root, f"{folder}/{tensor.name}").items()
    with files.reading(label):
        data = path.read_bytes()
    if tensor.datatype == "BYTES":
        end = b"\r\n" if data.count(b"\r\n") == data.count(b"\n") else b"\n"
        strings = data.removeprefix(b"\xef\xbb\xbf").removesuffix(end).split(end) if data else []
        data, count = values.framed(strings), len(strings)
    else:
        count, rest = divmod(len(data), values.NUMERIC_TYPES[tensor.datatype].itemsize)
        if rest:
            raise InputError(
                f"its {len(data)} bytes are no whole number of {tensor.datatype}. Save the bare values in that type."
            )
    if not count:
        raise InputError("the file is empty. Put the input's values in it.")
    return Value(shapes.settled(shape, count, tensor, batched=batched), data)
