"""The models of a repository on this machine, as far as their files tell."""

from pathlib import Path

from google.protobuf.text_format import ParseError

from tritune.cli.exits import Stop
from tritune.triton import config as configs
from tritune.triton import config_paths
from tritune.triton.config import ModelConfig


def is_model(folder: Path) -> bool:
    if not folder.is_dir() or folder.name.startswith("."):
        return False
    has_config = (folder / config_paths.DEFAULT).is_file()
    return has_config or any(entry.name.isdecimal() and entry.is_dir() for entry in folder.iterdir())


def model_names(repository: Path) -> list[str]:
    # A volume's root has lost+found, which only root may list.
    return sorted(entry.name for entry in repository.iterdir() if entry.name != "lost+found" and is_model(entry))


def written_config(folder: Path, config_name: str | None = None) -> ModelConfig | None:
    if not (file := config_paths.config_file(folder, config_name)).is_file():
        return None
    try:
        return configs.parse(config_paths.text_of(file))
    except ParseError as error:
        raise Stop(f"{file} is not a valid config, at line {error}") from error
