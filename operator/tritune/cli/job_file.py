"""Reading a ProfileJob from a file."""

from pathlib import Path
from typing import Any

import yaml
from pydantic import ValidationError

from tritune.api import API_VERSION
from tritune.api.job import ProfileJob, describe

# Above what the API server stores.
MAX_BYTES = 4 * 2**20


class JobFileError(Exception):
    """The file is no usable job. The message names the cause and the fix."""


class _Loader(yaml.SafeLoader):
    """Refuses a key that is given twice, of which YAML readers silently keep the last."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key in (key for key, _ in node.value if isinstance(key, yaml.ScalarNode)):
            if key.value in seen:
                raise yaml.MarkedYAMLError(problem=f"{key.value} is given twice: keep one", problem_mark=key.start_mark)
            seen.add(key.value)
        return super().construct_mapping(node, deep)


# As for kubectl, `revision: 2026-01-31` is text.
_Loader.add_constructor("tag:yaml.org,2002:timestamp", lambda _, node: node.value)


def read_job(path: Path) -> ProfileJob:
    """The one ProfileJob in the file. Other resources beside it, and its status, are passed over."""
    try:
        if path.stat().st_size > MAX_BYTES:
            raise JobFileError(f"{path} is over {MAX_BYTES // 2**20} MiB. Put large inputs in files of their own.")
        with path.open("rb") as file:
            documents = list(yaml.load_all(file, _Loader))
    except OSError as error:
        raise JobFileError(f"Cannot read {path}: {error.strerror}.") from error
    except yaml.reader.ReaderError as error:
        raise JobFileError(f"{path} is not UTF-8 text (at position {error.position}). Save it as UTF-8.") from error
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise JobFileError(f"{path} is not valid YAML: {error}") from error
    jobs = [document for document in documents if isinstance(document, dict) and document.get("kind") == "ProfileJob"]
    if len(jobs) != 1:
        fix = "Put each in its own file." if jobs else f"It needs `apiVersion: {API_VERSION}` and `kind: ProfileJob`."
        raise JobFileError(f"{path} holds {len(jobs)} ProfileJobs, not one. {fix}")
    try:
        return ProfileJob.model_validate(_without_nulls(jobs[0] | {"status": None}))
    except ValidationError as error:
        raise JobFileError(f"{path} is not a valid ProfileJob:\n{describe(error)}") from error
    except RecursionError as error:
        raise JobFileError(f"{path} has an alias inside its own anchor. Write that part out.") from error


def _without_nulls(node: Any) -> Any:
    """A key with nothing after it counts as absent, as it does for the API server."""
    if isinstance(node, dict):
        return {key: _without_nulls(value) for key, value in node.items() if value is not None}
    return [_without_nulls(item) for item in node] if isinstance(node, list) else node
