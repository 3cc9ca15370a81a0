"""A batch dimension that a config does not declare: max_batch_size is 0, and every tensor starts with -1."""

from typing import Any


def is_undeclared(config: Any) -> bool:
    """Whether declaring it would leave the shapes of requests and answers as they are."""
    tensors = [*config.input, *config.output]
    return bool(
        config.max_batch_size == 0
        and config.input
        and config.output
        and all(map(_starts_with_rows, tensors))
        # These give the first dimension a meaning of their own.
        and not any(output.label_filename for output in config.output)
        and not (config.batch_input or config.batch_output or config.optimization.cuda.graph_spec)
        and not (config.HasField("sequence_batching") or config.model_transaction_policy.decoupled)
        and all(_rows_of(sample) for sample in config.model_warmup)
    )


def declare(config: Any) -> None:
    """Takes the first dimension off every shape, since Triton adds it back for a model that batches."""
    for tensor in (*config.input, *config.output):
        del tensor.dims[0]
    for sample in config.model_warmup:
        sample.batch_size = _rows_of(sample)
        for given in sample.inputs.values():
            del given.dims[0]


def warm_up_rows(config: Any) -> int:
    """The most rows in one warm-up sample."""
    return max(map(_rows_of, config.model_warmup), default=1)


def _starts_with_rows(tensor: Any) -> bool:
    # A batch of scalars is declared as dims [1], which clients would have to send too.
    return len(tensor.dims) > 1 and tensor.dims[0] == -1 and not (tensor.HasField("reshape") or tensor.is_shape_tensor)


def _rows_of(sample: Any) -> int:
    """0 unless its inputs agree. A file's data would have to be cut to one row."""
    rows = {given.dims[0] if given.dims else 0 for given in sample.inputs.values()}
    from_a_file = any(given.input_data_file for given in sample.inputs.values())
    return 0 if len(rows) != 1 or (from_a_file and rows != {1}) else int(rows.pop())
