"""A pydantic model's JSON schema in the structural form that a CRD takes."""

import inspect
from collections.abc import Mapping
from typing import Any

from pydantic import BaseModel

Schema = dict[str, Any]

_KEPT = (
    "type", "format", "enum", "pattern", "required", "minimum", "maximum",
    "minLength", "maxLength", "minItems", "maxItems", "maxProperties", "x-kubernetes-preserve-unknown-fields",
)  # fmt: skip


def structural(model: type[BaseModel], additions: Mapping[str, Schema]) -> Schema:
    """`additions` are merged in wherever their key, `Class` or `Class.field`, occurs.

    Defaults are left to pydantic: one in a CRD would be written into every user's spec.
    """
    root = model.model_json_schema()
    definitions = root["$defs"]

    def convert(node: Schema) -> Schema:
        node = _resolve(node, definitions)
        schema = {key: node[key] for key in _KEPT if key in node}
        if "description" in node:
            schema = {"description": " ".join(inspect.cleandoc(node["description"]).split())} | schema
        if "anyOf" in node:
            schema["x-kubernetes-int-or-string"] = True
        if "exclusiveMinimum" in node:
            schema |= {"minimum": node["exclusiveMinimum"], "exclusiveMinimum": True}
        if "items" in node:
            schema["items"] = convert(node["items"])
        if (values := node.get("additionalProperties")) is True:
            schema["x-kubernetes-preserve-unknown-fields"] = True
        elif values:
            schema["additionalProperties"] = convert(values)
        if "properties" in node:
            title = node.get("class")
            schema["properties"] = {
                name: convert(field) | additions.get(f"{title}.{name}", {})
                for name, field in node["properties"].items()
            }
            schema |= additions.get(str(title), {})
        return schema

    schema = convert(root | {"class": model.__name__})
    # The API server owns these three, and refuses a schema that says more about metadata.
    schema["properties"] |= {
        "apiVersion": {"description": "The API group and version.", "type": "string"},
        "kind": {"description": "The kind of resource.", "type": "string"},
        "metadata": {"type": "object"},
    }
    schema["required"] = [name for name in schema["required"] if name in ("spec", "status")]
    return schema


def _resolve(node: Schema, definitions: Mapping[str, Schema]) -> Schema:
    """Inline a reference and reduce a union. Only int-or-string keeps its `anyOf`."""
    if "$ref" in node:
        name: str = node["$ref"].rpartition("/")[2]
        return definitions[name] | node | {"class": name}
    if "const" in node:
        return node | {"enum": [node["const"]]}
    if "anyOf" not in node:
        return node
    rest = {key: value for key, value in node.items() if key != "anyOf"}
    branches = [branch for branch in node["anyOf"] if branch.get("type") != "null"]
    if len(branches) == 1:
        return _resolve(branches[0] | rest, definitions)
    by_type: dict[str | None, Schema] = {branch.get("type"): branch for branch in branches}
    if by_type.keys() == {"integer", "number"}:
        return by_type["number"] | rest
    if by_type.keys() == {"integer", "string"}:
        return {key: value for key, value in by_type["string"].items() if key != "type"} | node
    raise TypeError(f"the API server cannot validate a union of {', '.join(map(str, by_type))}")
