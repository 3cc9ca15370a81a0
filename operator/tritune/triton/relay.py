"""An ensemble of one step, through which one perf_analyzer can send requests with different numbers of rows.

perf_analyzer gives all requests to a model that batches the same number of rows. The relay does not batch, so its
first dimension is free, and Triton hands each request on to the model's own batcher as it is.
"""

from tritune.api.job import digest
from tritune.triton.config import ModelConfig


def name_for(model: str) -> str:
    return f"tritune-relay-{digest(model)[:8]}"


def config_for(model: ModelConfig, version: int) -> ModelConfig:
    relay = ModelConfig(name=name_for(model.name), platform="ensemble")
    step = relay.ensemble_scheduling.step.add(model_name=model.name, model_version=version)
    for tensor in model.input:
        relay.input.add(name=tensor.name, data_type=tensor.data_type, dims=[-1, *tensor.dims], optional=tensor.optional)
        step.input_map[tensor.name] = tensor.name
    for place, tensor in enumerate(model.output):
        # An output may have the name of an input, which a tensor of an ensemble may not.
        name = f"tritune_output_{place}"
        relay.output.add(name=name, data_type=tensor.data_type, dims=[-1, *tensor.dims])
        step.output_map[tensor.name] = name
    return relay
