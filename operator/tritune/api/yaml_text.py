"""Reads the YAML or JSON that a user typed, in a file or an annotation."""

import io
import re
from typing import Any

import yaml

# Counted with aliases expanded, which a short file can make endless.
MAX_VALUES = 200_000
_SLIPS = {
    r" *\t": "is indented with a tab: use spaces",
    r"[ -]*(?:[\w./-]+:)?[\xa0\u2000-\u200b\u202f\u3000]": "has a no-break or other special space: type a plain one",
    "```": "is a Markdown fence: delete it",
}


class YamlError(Exception):
    def __init__(self, words: str, line: int | None = None) -> None:
        super().__init__(words)
        self.line = line


class _Loader(yaml.SafeLoader):
    pass


# As for kubectl, `revision: 2026-01-31` is text.
_Loader.add_constructor("tag:yaml.org,2002:timestamp", lambda _, node: node.value)


def parse(content: bytes) -> list[tuple[Any, dict[str, yaml.Node]]]:
    """Each document's data, and its nodes by field. Raises YamlError."""
    try:
        loader, documents = _Loader(io.BytesIO(content)), []
        while loader.check_node() and (root := loader.get_node()):
            nodes = _nodes(root)
            documents.append((loader.construct_document(root), nodes))
        return documents
    except yaml.reader.ReaderError as error:
        if error.encoding == "unicode":
            cause = f"has the control character U+{error.character:04X} at position {error.position}. Remove it."
            raise YamlError(cause) from error
        raise YamlError(f"is not UTF-8 text (at position {error.position}). Save it as UTF-8.") from error
    except yaml.MarkedYAMLError as error:
        mark = error.problem_mark or error.context_mark
        began = f" on line {error.context_mark.line + 1}" if error.context_mark else ""
        context = f" ({error.context}{began})" if error.context else ""
        line = mark.line + 1 if mark else 1
        raise YamlError(f"not valid YAML: {error.problem}{context}{_slip(content, line)}", line) from error
    except RecursionError as error:
        raise YamlError("is nested too deeply, or has an alias inside its own anchor.") from error
    # A value that does not fit its tag, such as `!!bool maybe`.
    except (ValueError, LookupError) as error:
        raise YamlError(f"is not valid YAML: a value cannot be read ({error}). Quote it.") from error


def _slip(content: bytes, line: int) -> str:
    """The parser often stumbles only on a line after the slip."""
    for number, text in enumerate(content.decode(errors="replace").split("\n")[:line], 1):
        for pattern, cause in _SLIPS.items():
            if re.match(pattern, text):
                return f". Line {number} {cause}."
    return ""


def _nodes(root: yaml.Node) -> dict[str, yaml.Node]:
    found: dict[str, yaml.Node] = {}
    count = 0

    def walk(node: yaml.Node, field: str, mark: yaml.Node) -> None:
        nonlocal count
        if (count := count + 1) > MAX_VALUES:
            problem = f"it has over {MAX_VALUES:,} values, counting each use of an alias"
            raise yaml.MarkedYAMLError(problem=problem, problem_mark=root.start_mark)
        found[field] = mark
        if isinstance(node, yaml.SequenceNode):
            for index, item in enumerate(node.value):
                walk(item, f"{field}[{index}]", item)
        elif isinstance(node, yaml.MappingNode):
            seen = set()
            for key, value in node.value:
                name = key.value if isinstance(key, yaml.ScalarNode) else "?"
                # YAML readers silently keep the last.
                if name in seen:
                    raise yaml.MarkedYAMLError(problem=f"{name} is given twice: keep one", problem_mark=key.start_mark)
                seen.add(name)
                walk(value, f"{field}.{name[:100]}" if field else name[:100], key)

    walk(root, "", root)
    return found
