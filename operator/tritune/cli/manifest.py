"""A resource from a document of a file, with each mistake on its line."""

import difflib
import re
from collections.abc import Iterable, Iterator
from typing import Any, TypeVar

from pydantic import ValidationError

from tritune.api.job import describe
from tritune.api.part import Part
from tritune.cli.yaml_file import MAX_LINES, Document, JobFileError

BLANK = "FILL_IN"
"""What `tritune init` writes for a size that only the user knows."""
_NUMBER = re.compile(r"-?(?:0|[1-9]\d{0,18})(\.\d{1,20})?", re.ASCII)
_NUMERIC = {"integer", "number"}

Resource = TypeVar("Resource", bound=Part)
Schema = dict[str, Any]


def of_kind(kind: type[Part], documents: Iterable[Document]) -> list[Document]:
    """With those that miswrite it, which `read` then refuses on their line."""

    def is_meant(data: Any) -> bool:
        given = data.get("kind") if isinstance(data, dict) else None
        return isinstance(given, str) and re.sub(r"[\W_]", "", given).lower() == kind.__name__.lower()

    return [document for document in documents if is_meant(document.data)]


def read(kind: type[Resource], document: Document) -> tuple[Resource, list[str]]:
    """The resource without its status, and warnings. Raises JobFileError."""
    document.require_distinct_keys()
    reader = _Reader(kind.model_json_schema())
    try:
        resource = kind.model_validate(reader.tidied(document.data | {"status": None}, reader.schema, ""))
    except ValidationError as error:
        lines = describe(error).split("\n")
        explained = [reader.explained(line, document) for line in lines[:MAX_LINES]]
        raise JobFileError(document.located("\n".join(explained + lines[MAX_LINES:]))) from error
    said = "\n".join(f"{field}: remove the quotes, or a cluster will refuse this number." for field in reader.quoted)
    return resource, document.located(said).split("\n") if said else []


class _Reader:
    def __init__(self, schema: Schema) -> None:
        self.schema = schema
        self.quoted: list[str] = []

    def tidied(self, value: Any, schema: Schema, field: str) -> Any:
        """As for the API server, a key with nothing after it is absent, and 3.0 is whole. A number may be quoted."""
        if isinstance(value, dict):
            return {
                key: self.tidied(item, self._child(schema, key), f"{field}.{key}".lstrip("."))
                for key, item in value.items()
                if item is not None
            }
        if isinstance(value, list):
            items = self._items(schema)
            return [self.tidied(item, items, f"{field}[{index}]") for index, item in enumerate(value)]
        types = {branch.get("type") for branch in self._branches(schema)} - {"null"}
        if isinstance(value, str) and types and types <= _NUMERIC and (number := _NUMBER.fullmatch(value)):
            self.quoted.append(field)
            value = float(value) if number[1] else int(value)
        is_whole = isinstance(value, float) and value.is_integer()
        return int(value) if is_whole and types == {"integer"} else value

    def explained(self, line: str, document: Document) -> str:
        field, _, message = line.partition(": ")
        if field in document.nodes and document.nodes[field].value == BLANK:
            return f"{field}: replace {BLANK} with the size that your clients send"
        if message == "unknown field":
            nearest = difflib.get_close_matches(field.rpartition(".")[2][:100], self._siblings(field), n=1)
            return f"{line}. Did you mean {nearest[0]}?" if nearest else line
        return line

    def _siblings(self, field: str) -> list[str]:
        """The fields that the API allows in this one's place."""
        schema = self.schema
        for step in field.split(".")[:-1]:
            schema = self._child(schema, step.partition("[")[0])
            schema = self._items(schema) or schema
        return [name for branch in self._branches(schema) for name in branch.get("properties", ())]

    def _child(self, schema: Schema, key: Any) -> Schema:
        found = (b.get("properties", {}).get(key) or b.get("additionalProperties") for b in self._branches(schema))
        return next((child for child in found if isinstance(child, dict)), {})

    def _items(self, schema: Schema) -> Schema:
        return next((branch["items"] for branch in self._branches(schema) if "items" in branch), {})

    def _branches(self, schema: Schema) -> Iterator[Schema]:
        if "$ref" in schema:
            yield from self._branches(self.schema["$defs"][schema["$ref"].rpartition("/")[2]])
        elif "anyOf" in schema:
            for branch in schema["anyOf"]:
                yield from self._branches(branch)
        else:
            yield schema
