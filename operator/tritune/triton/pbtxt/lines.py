"""What is around a place in a text, on its line."""

import re

_INDENT = re.compile(r"[ \t]*")
_REST = re.compile(r"[ \t]*(?:#[^\n]*?)?(?=\r?\n|\Z)")


def indent_at(text: str, place: int) -> str:
    match = _INDENT.match(text, text.rfind("\n", 0, place) + 1)
    return match[0] if match else ""


def starts_line(text: str, place: int) -> bool:
    return not text[text.rfind("\n", 0, place) + 1 : place].strip()


def line_end(text: str, place: int) -> int | None:
    """Where the line ends, if no more than a comment follows."""
    match = _REST.match(text, place)
    return match.end() if match else None
