"""Reads a text file of JSON documents: one, or one after another, with or without comments."""

import json
import re
from typing import Any

from tritune.triton.inputs.problems import InputError, quoted

_STRING_OR_COMMENT = re.compile(r'("(?:[^"\\\n]++|\\.)*+"?)|(?://|#)[^\n]*|/\*(?s:.*?)(?:\*/|\Z)')
_NOT_SPACE = re.compile(r"\S")


def parse(text: str) -> list[tuple[int, Any]]:
    """Each document with the line that it starts on."""
    text = _STRING_OR_COMMENT.sub(lambda match: match[1] or " " + "\n" * match[0].count("\n"), text)
    decoder = json.JSONDecoder(object_pairs_hook=_without_repeats)
    documents = []
    line, counted, end = 1, 0, 0
    while start := _NOT_SPACE.search(text, end):
        line += text.count("\n", counted, start.start())
        counted = start.start()
        try:
            document, end = decoder.raw_decode(text, counted)
        except json.JSONDecodeError as error:
            raise InputError(
                f"line {error.lineno}, column {error.colno} is not JSON: {error.msg}. Correct it."
            ) from None
        except (RecursionError, ValueError):
            raise InputError(f"line {line} starts JSON with too deep a nesting or too long a number.") from None
        documents.append((line, document))
    return documents


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for key, value in pairs:
        if key in found:
            raise InputError(f"an object has the key {quoted(key)} twice. Keep one.")
        found[key] = value
    return found
