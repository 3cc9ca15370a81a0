"""Whether a shape is one that the model takes, and if not, why."""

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


def smallest(dims: Shape) -> Shape:
    return tuple(1 if dim == -1 else dim for dim in dims)
