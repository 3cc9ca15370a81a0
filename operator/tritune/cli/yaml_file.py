"""The documents of a YAML or JSON file, and the line of each field."""

import io
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from tritune.cli.exits import Stop

# Above what the API server stores.
MAX_BYTES = 4 * 2**20
# Counted with aliases expanded, which a short file can make endless.
MAX_VALUES = 200_000
_FIELD = re.compile(r"[\w/-]+(?:\.[\w/-]+|\[\d+\])*")
_SLIPS = {
    r" *\t": "is indented with a tab: use spaces",
    r"[ -]*(?:[\w./-]+:)?[\xa0\u2000-\u200b\u202f\u3000]": "has a no-break or other special space: type a plain one",
    "```": "is a Markdown fence: delete it",
}


class JobFileError(Stop):
    """The file is no usable job."""


@dataclass(frozen=True)
class Document:
    path: Path
    data: Any
    nodes: dict[str, yaml.Node]
    """By field, such as spec.models[0].name: its key, or the item itself in a list."""

    def located(self, message: str) -> str:
        """Each line led by FILE:LINE of the first field that it names, or of the nearest that the file has."""
        return "\n".join(f"{self.path}{self._place(line)}: {line.removeprefix('- ')}" for line in message.split("\n"))

    def _place(self, line: str) -> str:
        fields = _FIELD.findall(line)
        for field in (*fields[:1], *(field for field in fields if "." in field)):
            while field and field not in self.nodes:
                field = field[: max(0, field.rfind("."), field.rfind("["))]
            if field:
                return f":{self.nodes[field].start_mark.line + 1}"
        return ""


class _Loader(yaml.SafeLoader):
    pass


# As for kubectl, `revision: 2026-01-31` is text.
_Loader.add_constructor("tag:yaml.org,2002:timestamp", lambda _, node: node.value)


def read_documents(path: Path) -> list[Document]:
    try:
        with path.open("rb") as file:
            content = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise JobFileError(f"Cannot read {path}: {error.strerror}.") from error
    if len(content) > MAX_BYTES:
        raise JobFileError(f"{path} is over {MAX_BYTES // 2**20} MiB. Put large inputs in files of their own.")
    try:
        loader, documents = _Loader(io.BytesIO(content)), []
        while loader.check_node() and (root := loader.get_node()):
            nodes = _nodes(root)
            documents.append(Document(path, loader.construct_document(root), nodes))
        return documents
    except yaml.reader.ReaderError as error:
        if error.encoding == "unicode":
            cause = f"has the control character U+{error.character:04X} at position {error.position}. Remove it."
            raise JobFileError(f"{path} {cause}") from error
        raise JobFileError(f"{path} is not UTF-8 text (at position {error.position}). Save it as UTF-8.") from error
    except yaml.MarkedYAMLError as error:
        mark = error.problem_mark or error.context_mark
        began = f" on line {error.context_mark.line + 1}" if error.context_mark else ""
        context = f" ({error.context}{began})" if error.context else ""
        line = mark.line + 1 if mark else 1
        raise JobFileError(f"{path}:{line}: not valid YAML: {error.problem}{context}{_slip(content, line)}") from error
    except RecursionError as error:
        raise JobFileError(f"{path} is nested too deeply, or has an alias inside its own anchor.") from error
    # A value that does not fit its tag, such as `!!bool maybe`.
    except (ValueError, LookupError) as error:
        raise JobFileError(f"{path} is not valid YAML: a value cannot be read ({error}). Quote it.") from error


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
