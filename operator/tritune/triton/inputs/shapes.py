"""Whether a shape is one that the model takes, and if not, why."""

from math import prod

from tritune.triton.inputs.plan import Tensor
from tritune.triton.inputs.problems import InputError
from tritune.triton.inputs.values import Shape


def fits(shape: Shape, dims: Shape) -> bool:
    return len(shape) == len(dims) and all(dim in (-1, size) for size, dim in zip(shape, dims, strict=True))


def has_batch_dimension(shape: Shape, tensor: Tensor, *, batched: bool) -> bool:
    return batched and not tensor.is_shape_tensor and len(shape) == len(tensor.dims) + 1


def require_shape(shape: Shape, tensor: Tensor, *, batched: bool) -> None:
    if fits(shape, tensor.dims):
        return
    given, taken = list(shape), list(tensor.dims)
    if has_batch_dimension(shape, tensor, batched=batched) and fits(shape[1:], tensor.dims):
        raise InputError(f"the shape {given} includes the batch dimension, which tritune adds. Use {given[1:]}.")
    cause = f"the shape {given} does not fit the model's {taken}"
    if len(shape) != len(tensor.dims):
        cause = f"the shape {given} has rank {len(shape)}, but the model's {taken} has rank {len(taken)}"
    if tensor.datatype == "BYTES":
        fix = "A BYTES shape counts strings, not bytes: make it fit."
    elif not batched and fits(shape, tensor.dims[1:]):
        fix = "This model has max_batch_size 0, so give every dimension, the first too."
    else:
        fix = "Make it fit, without the batch dimension." if batched else "Make it fit."
    raise InputError(f"{cause}. {fix}")


def settled(shape: Shape | None, count: int, tensor: Tensor, *, batched: bool) -> Shape:
    """The shape of so many elements. If none is given, the model's may leave only one way."""
    if shape is None:
        if tensor.dims.count(-1) > 1:
            raise InputError(
                f"it has no shape, and the model's is {list(tensor.dims)}. Set shape in the file or in inputs."
            )
        shape = tuple(count // max(prod(smallest(tensor.dims)), 1) if dim == -1 else dim for dim in tensor.dims)
    require_shape(shape, tensor, batched=batched)
    require_count(count, shape, tensor)
    return shape


def require_count(count: int, shape: Shape, tensor: Tensor) -> None:
    if count != prod(shape):
        fix = "A BYTES shape counts strings, not bytes." if tensor.datatype == "BYTES" else "Correct one of them."
        raise InputError(f"the shape {list(shape)} needs {prod(shape)} elements, and the data has {count}. {fix}")


def smallest(dims: Shape) -> Shape:
    return tuple(1 if dim == -1 else dim for dim in dims)
