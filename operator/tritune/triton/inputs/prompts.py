"""An LLM's prompts: the user's own from a file, or made-up ones. No prompt is ever sent twice."""

import random
import re
import string
from collections.abc import Iterator, Sequence
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from tritune.api.llm import DEFAULT_INPUT, DEFAULT_OUTPUT, MOST_TOKENS, Llm
from tritune.triton.inputs import documents, files, lengths, order, values
from tritune.triton.inputs.problems import InputError, quoted, require_room

_TEXT_KEYS = ("prompt", "text_input", "text")
_LENGTH_KEYS = ("max_tokens", "output_length")
_TAG_LETTERS = 5
_STARTS = 10_000
# After a space, each is one token in the usual vocabularies, so no tokenizer is needed.
_TEXT = (
    "time year people way day man thing woman life child world school state family student group country problem hand "
    "part place case week company system program question work night point home water room mother area money story "
    "fact month lot right study book eye job word business issue side kind head house service friend father power hour "
    "game line end member law car city name team minute idea body back parent face level office door health person art "
    "war history party result change morning reason girl moment air teacher force the of and to in is for with on as"
)
_WORDS = _TEXT.split()


class Prompt(NamedTuple):
    text: str
    output_tokens: int | None = None


def read(root: Path | None, name: str) -> list[Prompt]:
    """From a file, or a folder of them. Raises InputError."""
    prompts: list[Prompt] = []
    for label, path in files.find(root, name).items():
        try:
            with files.reading(label):
                text = path.read_text(encoding="utf-8-sig")
        except UnicodeDecodeError:
            raise InputError(f"{quoted(label)} is not UTF-8 text. Save it as UTF-8.") from None
        if "\0" in text:
            raise InputError(f"{quoted(label)} holds NUL characters, as UTF-16 does. Save it as UTF-8.")
        if path.suffix.lower() == ".txt":
            prompts += (Prompt(line.strip()) for line in text.split("\n") if line.strip())
            continue
        try:
            for line, document in documents.parse(text):
                entries = document if isinstance(document, list) else [document]
                prompts += (_prompt(entry, f"line {line}") for entry in entries)
        except InputError as problem:
            raise InputError(f"{quoted(label)}: {problem} For a prompt on each line, name the file *.txt.") from None
    if not prompts:
        raise InputError(f"{quoted(name)} holds no prompt. Add some.")
    require_room(0, len(prompts))
    return prompts


def _prompt(entry: Any, place: str) -> Prompt:
    fields = entry if isinstance(entry, dict) else {"prompt": entry}
    text = next((fields[key] for key in _TEXT_KEYS if key in fields), None)
    length = next((fields[key] for key in _LENGTH_KEYS if fields.get(key) is not None), None)
    if not isinstance(text, str) or not text.strip():
        raise InputError(f'{place} has an entry with no prompt. Write {{"prompt": "..."}}, with its chat template.')
    if length is not None and not (type(length) in (int, float) and length % 1 == 0 and 1 <= length <= MOST_TOKENS):
        raise InputError(f"{place} has a max_tokens that is no whole number from 1 to {MOST_TOKENS:,}. Correct it.")
    values.utf8(text)
    return Prompt(text, length and int(length))


def drawn(llm: Llm, own: Sequence[Prompt], count: int, seed: int) -> list[tuple[str, int]]:
    """Prompts with the lengths of their answers. Even a few cover the range of both."""
    rng = random.Random(seed)
    outputs = lengths.in_order(llm.output_tokens or DEFAULT_OUTPUT, count, rng.getrandbits(32))
    if own:
        ranked = sorted(own, key=lambda prompt: (len(prompt.text), prompt.output_tokens or 0))
        chosen = [ranked[int((place + rng.random()) * len(own) / count)] for place in range(count)]
        chosen = [chosen[place] for place in order.representative(range(count), seed)]
    else:
        sizes = lengths.in_order(llm.input_tokens or DEFAULT_INPUT, count, rng.getrandbits(32))
        chosen = [Prompt(_made_up(llm, size, rng)) for size in sizes]
    return [
        (_tagged(prompt.text, tag, llm.shared_prefix_tokens or 0), prompt.output_tokens or length)
        for prompt, length, tag in zip(chosen, outputs, _tags(rng), strict=False)
    ]


def longest(llm: Llm, own: Sequence[Prompt], seed: int) -> str:
    rng, size = random.Random(seed), (llm.input_tokens or DEFAULT_INPUT).ends[1]
    text = max((prompt.text for prompt in own), key=len) if own else _made_up(llm, size, rng)
    return _tagged(text, next(_tags(rng)), llm.shared_prefix_tokens or 0)


def _made_up(llm: Llm, size: int, rng: random.Random) -> str:
    """One word short, for the tag."""
    shared, start = llm.shared_prefix_tokens or 0, rng.randrange(_STARTS)
    words = _endless_text((llm.input_tokens or DEFAULT_INPUT).ends[1] + _STARTS)
    return " ".join(words[:shared] + words[start : start + size - shared - 1])


@cache
def _endless_text(words: int) -> list[str]:
    """Prompts are stretches of it. After their tags, no cache knows them again."""
    return random.Random(0).choices(_WORDS, k=words)


def _tags(rng: random.Random) -> Iterator[str]:
    """Words that count up from a random one, the first letter fastest."""
    number = rng.randrange(26**_TAG_LETTERS)
    while True:
        number += 1
        yield "".join(string.ascii_lowercase[number // 26**place % 26] for place in range(_TAG_LETTERS))


def _tagged(text: str, tag: str, after_words: int) -> str:
    """A prefix cache serves a prompt only up to its first new word."""
    end = max((word.end() for _, word in zip(range(after_words), re.finditer(r"\S+", text), strict=False)), default=0)
    return f"{text[:end]} {tag}{text[end:]}" if end else f"{tag} {text}".rstrip()
