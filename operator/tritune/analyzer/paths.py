"""Paths in the file. Model Analyzer reads them from the folder that it is run in, and a ProfileJob from its own."""

import os
from pathlib import Path

from tritune.analyzer.node import Node


def beside(home: Path, text: str) -> Path:
    return home / os.path.expanduser(text)  # noqa: PTH111 - Path's raises for an unknown user


def existing(node: Node, home: Path, text: str) -> Path:
    """What is beside the file, or else in the current folder."""
    own, current = real(beside(home, text)), real(beside(Path(), text))
    if own == current or not exists(current):
        return beside(home, text)
    if exists(own):
        node.warn(f"{text!r} is both beside the file and in the current folder. The one beside the file is used")
        return beside(home, text)
    return current


def written(path: Path, home: Path) -> str:
    """For a job in `home`: relative if it is near, so that a project's folder can be moved."""
    path, home = real(path), real(home)
    near = path.is_relative_to(home) or (path.is_relative_to(home.parent) and home.parent != home.parent.parent)
    return os.path.relpath(path, home) if near else str(path)


def real(path: Path) -> Path:
    # Path.resolve raises for a loop of links.
    return Path(os.path.realpath(path))


def exists(path: Path) -> bool:
    return os.path.exists(path)  # noqa: PTH110 - Path's raises for a name that is too long
