"""A config as the user wrote it, and the same text with a candidate's changes."""

from dataclasses import dataclass
from functools import cached_property

from tritune.triton import config as configs
from tritune.triton import config_paths
from tritune.triton.changes import with_changes
from tritune.triton.config import ModelConfig
from tritune.triton.pbtxt.editing import edited


@dataclass(frozen=True)
class ConfigFile:
    text: str
    path: str = config_paths.DEFAULT
    """Inside the model's folder."""

    @cached_property
    def config(self) -> ModelConfig:
        """Raises ParseError."""
        return configs.parse(self.text)

    def changed(self, base: ModelConfig, tuned: ModelConfig) -> str | None:
        """With only what differs between the two changed. It leaves to Triton what the user did."""
        if base == tuned:
            return self.text.removeprefix(configs.BYTE_ORDER_MARK)
        return edited(self.text, with_changes(self.config, base, tuned))

    def completed(self, tuned: ModelConfig) -> str | None:
        """With every field of `tuned` spelled out."""
        wanted = configs.copy_of(tuned)
        wanted.name = self.config.name
        return edited(self.text, wanted)

    def is_source_of(self, served: ModelConfig) -> bool:
        """A Triton that runs elsewhere may have read another file."""
        own = self.config
        counts = zip(own.instance_group, served.instance_group, strict=False)
        return (
            own.max_batch_size in (0, served.max_batch_size)
            and own.WhichOneof("scheduling_choice") in (None, served.WhichOneof("scheduling_choice"))
            and len(own.instance_group) in (0, len(served.instance_group))
            and all(mine.count in (0, theirs.count) for mine, theirs in counts)
        )
