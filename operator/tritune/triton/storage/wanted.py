"""Which parts of a repository a job needs, and the command that downloads them."""

import posixpath
import re
from collections.abc import Iterator

from tritune.api.reasons import Reason
from tritune.api.results import Note
from tritune.api.spec import Member, Model, Spec
from tritune.triton.log_lines import without_credentials

MODULE = "tritune.triton.storage"
_STEP = re.compile(r"""model_name *: *["']([^"'/.][^"'/]*)""")
_BESIDE = re.compile(r"""\$\$TRITON_MODEL_DIRECTORY(/[^"']*)""")


def arguments(spec: Spec, folder: str) -> list[str]:
    """For `python -m MODULE`."""
    entries: list[Model | Member] = [*spec.models, *(member for model in spec.models for member in model.members or ())]
    paths = [path for entry in entries for path in (entry.name, *named_in_config(entry.name, entry.base_config or ""))]
    return [spec.repository.uri or "", folder, str(spec.server.load_timeout_seconds), *dict.fromkeys(paths)]


def named_in_config(model: str, text: str) -> Iterator[str]:
    """The steps of an ensemble, and files outside the model's folder such as a shared Python environment."""
    yield from _STEP.findall(text)
    for rest in _BESIDE.findall(text):
        if (path := posixpath.normpath(model + rest)).partition("/")[0] != model:
            yield path


def not_downloaded(log: str) -> Note:
    cause = without_credentials((log.strip().splitlines() or ["the download was killed"])[-1])[:400].rstrip(".")
    message = f"Triton downloads the model again for each candidate, since tritune could not copy it once: {cause}."
    return Note(reason=Reason.STORAGE_ACCESS, message=message)
