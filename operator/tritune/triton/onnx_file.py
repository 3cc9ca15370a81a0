"""The inputs and outputs of an ONNX file, as Triton's ONNX Runtime backend would complete a config with them."""

from pathlib import Path
from typing import Any

import onnx

from tritune.triton.config import ModelConfig, copy_of

DEFAULT_MAX_BATCH_SIZE = 4
_TYPES = {"FLOAT": "FP32", "FLOAT16": "FP16", "DOUBLE": "FP64", "BFLOAT16": "BF16"}


def completed(config: ModelConfig, file: Path) -> ModelConfig:
    """Raises DecodeError for a file that is not ONNX, and ValueError for a type that Triton lacks."""
    graph = onnx.load(file, format="protobuf", load_external_data=False).graph
    # Old exporters list the weights among the inputs.
    weights = {each.name for each in graph.initializer}
    inputs = [each for each in graph.input if each.name not in weights]
    batches = all(_dims(each)[:1] == [-1] for each in (*inputs, *graph.output))
    whole = copy_of(config)
    whole.backend = config.backend or "onnxruntime"
    whole.max_batch_size = config.max_batch_size or DEFAULT_MAX_BATCH_SIZE * batches
    for declared, found in ((whole.input, inputs), (whole.output, graph.output)):
        for each in () if declared else found:
            name = onnx.TensorProto.DataType.Name(each.type.tensor_type.elem_type)
            declared.add(name=each.name, data_type=f"TYPE_{_TYPES.get(name, name)}", dims=_dims(each)[batches:] or [1])
    return whole


def _dims(value: Any) -> list[int]:
    return [dim.dim_value if dim.dim_value > 0 else -1 for dim in value.type.tensor_type.shape.dim]
