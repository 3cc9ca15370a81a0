"""Reading a job from a file: a ProfileJob, or a Model Analyzer config."""

import difflib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from tritune.analyzer.convert import Conversion, Refusal, convert, is_analyzer_config
from tritune.api import API_VERSION
from tritune.api.job import ProfileJob, describe
from tritune.cli.yaml_file import Document, JobFileError, read_documents

BLANK = "FILL_IN"
"""What `tritune init` writes for a size that only the user knows."""


@dataclass(frozen=True)
class JobFile:
    job: ProfileJob
    document: Document
    conversion: Conversion | None = None
    """If the file is a Model Analyzer config."""

    @property
    def home(self) -> Path:
        return self.document.path.parent

    @property
    def warnings(self) -> list[str]:
        return [self.document.located(line) for line in self.conversion.warnings] if self.conversion else []

    def checkpoint(self, given: Path | None) -> Path:
        own = self.conversion.checkpoint_dir if self.conversion else None
        return given or own or self.home / ".tritune" / self.job.metadata.name


def read_job_file(path: Path) -> JobFile:
    """The one job in the file. Other resources beside it, and its status, are passed over."""
    maps = [document for document in read_documents(path) if isinstance(document.data, dict)]
    if len(maps) == 1 and is_analyzer_config(maps[0].data):
        return _converted(maps[0])
    jobs = [document for document in maps if document.data.get("kind") == "ProfileJob"]
    if len(jobs) > 1:
        raise JobFileError(f"{path} holds {len(jobs)} ProfileJobs, not one. Put each in its own file.")
    if not jobs:
        raise JobFileError(
            f"{path} holds 0 ProfileJobs, not one. It needs `apiVersion: {API_VERSION}` and `kind: ProfileJob`, "
            "or to be a Model Analyzer config. `tritune init` writes one."
        )
    try:
        return JobFile(ProfileJob.model_validate(_without_nulls(jobs[0].data | {"status": None})), jobs[0])
    except ValidationError as error:
        raise JobFileError(jobs[0].located(_explained(error, jobs[0]))) from error


def _converted(document: Document) -> JobFile:
    try:
        conversion = convert(document.data, home=document.path.parent, name=document.path.stem)
        return JobFile(ProfileJob.model_validate(conversion.manifest), document, conversion)
    except Refusal as refusal:
        raise JobFileError(document.located(str(refusal))) from refusal
    except ValidationError as error:
        raise JobFileError(f"{document.path} converts to a ProfileJob that is not valid:\n{describe(error)}") from error


def _explained(error: ValidationError, document: Document) -> str:
    def explain(line: str) -> str:
        field, _, message = line.partition(": ")
        if field in document.nodes and document.nodes[field].value == BLANK:
            return f"{field}: replace {BLANK} with the size that your clients send"
        if message == "unknown field":
            nearest = difflib.get_close_matches(field.rpartition(".")[2], _siblings(field), n=1)
            return f"{line}. Did you mean {nearest[0]}?" if nearest else line
        return line

    return "\n".join(map(explain, describe(error).split("\n")))


def _siblings(field: str) -> list[str]:
    """The fields that the API allows in this one's place."""
    schema = ProfileJob.model_json_schema()

    def properties(node: dict[str, Any]) -> dict[str, Any]:
        if "$ref" in node:
            return properties(schema["$defs"][node["$ref"].rpartition("/")[2]])
        inner = node.get("items") or next(iter(node.get("anyOf", ())), None)
        return properties(inner) if inner else dict(node.get("properties", {}))

    node = schema
    for step in field.split(".")[:-1]:
        node = properties(node).get(step.partition("[")[0], {})
    return list(properties(node))


def _without_nulls(node: Any) -> Any:
    """A key with nothing after it counts as absent, as it does for the API server."""
    if isinstance(node, dict):
        return {key: _without_nulls(value) for key, value in node.items() if value is not None}
    return [_without_nulls(item) for item in node] if isinstance(node, list) else node
