"""Keeping a job's credentials and input data out of its status, trials and events."""

import json
import re
from collections.abc import Iterable

from tritune.api.spec import Spec
from tritune.triton.log_lines import HIDDEN, without_credentials

# A shorter text is as likely to be a word of the error itself.
SHORTEST = 8
_SECRET_NAME = re.compile("key|secret|token|pass|credential", re.I)


class Redactor:
    """Hides what the job itself holds, which a model may repeat in an error."""

    def __init__(self, spec: Spec) -> None:
        texts = [text for model in spec.models for entry in model.inputs or () for text in entry.text or ()]
        texts += [entry.value or "" for entry in spec.server.env or () if _SECRET_NAME.search(entry.name)]
        forms = {form for text in texts if len(text) >= SHORTEST for form in _forms(text)}
        self._private = sorted(forms, key=len, reverse=True)

    def hide(self, log: str) -> str:
        for text in self._private:
            log = log.replace(text, HIDDEN)
        return log


def printable(argv: Iterable[str]) -> tuple[str, ...]:
    return tuple(map(without_credentials, argv))


def _forms(text: str) -> set[str]:
    """As it is and as Python prints it, each also as Triton's log escapes it."""
    printed = {text, repr(text)[1:-1], repr(text.encode(errors="replace"))[2:-1]}
    return printed | {json.dumps(form, ensure_ascii=False)[1:-1] for form in printed}
