"""What Triton adds to a config when it loads the model."""

from typing import Any

from tritune.triton.config import ModelConfig, copy_of

ENVIRONMENT = "EXECUTION_ENV_PATH"
_DEFAULT_FILES = ("model.py", "model.onnx", "model.plan", "model.pt", "model.savedmodel", "model.graphdef", "model.xml")


def without_fill_ins(served: ModelConfig, *, written: ModelConfig | None, gpus: int) -> ModelConfig:
    """The served config less what Triton adds on loading, which would be wrong for another batch size or machine.

    A value that equals the fill-in is kept only if `written`, the user's own file, has it.
    """
    config, written = copy_of(served), written or ModelConfig()
    for batcher, own in zip(_batchers(config), _batchers(written), strict=True):
        if list(batcher.preferred_batch_size) == [config.max_batch_size] and not own.preferred_batch_size:
            del batcher.preferred_batch_size[:]
    for index, group in enumerate(config.instance_group):
        own = written.instance_group[index] if index < len(written.instance_group) else type(group)()
        if group.name in (config.name, f"{config.name}_{index}"):
            group.name = own.name
        if list(group.gpus) == list(range(max(gpus, len(group.gpus)))) and not own.gpus:
            del group.gpus[:]
    if config.version_policy.latest.num_versions == 1 and not written.HasField("version_policy"):
        config.ClearField("version_policy")
    if config.default_model_filename in _DEFAULT_FILES:
        config.default_model_filename = written.default_model_filename
    for option in ("input_pinned_memory", "output_pinned_memory"):
        if getattr(config.optimization, option).enable and not written.optimization.HasField(option):
            config.optimization.ClearField(option)
    for name in ("optimization", "model_transaction_policy"):
        if not getattr(config, name).ListFields():
            config.ClearField(name)
    return config


def as_written(config: ModelConfig, written: ModelConfig) -> ModelConfig:
    """With the user's own parameters. Triton turns the place of a Python environment into a path of its machine."""
    config = copy_of(config)
    config.parameters.pop(ENVIRONMENT, None)
    for key, parameter in written.parameters.items():
        config.parameters[key].CopyFrom(parameter)
    return config


def serve_alike(one: ModelConfig, other: ModelConfig, *, gpus: int) -> bool:
    """Whether they differ only in what Triton fills in on any model."""
    return bool(without_fill_ins(one, written=None, gpus=gpus) == without_fill_ins(other, written=None, gpus=gpus))


def _batchers(config: ModelConfig) -> tuple[Any, Any]:
    return config.dynamic_batching, config.sequence_batching.oldest
