"""The repository's config.pbtxt files as the user wrote them, which Triton's API does not give.

An init container prints them, so that the operator needs neither the volume nor the right to exec.
"""

import re
from collections.abc import Sequence

from tritune.api.spec import Member, Model

CONTAINER = "configs"
MAX_LOG_BYTES = 8 * 2**20

_STEP = re.compile(r"""model_name *: *["']([^"'/.][^"'/]*)""")
_SCRIPT = """\
echo //
cd -- "$1" 2>/dev/null || { echo /; exit 0; }
shift
set -f
IFS='
' seen=/
show() {
  case $seen in *"/$1/"*) return ;; esac
  seen=$seen$1/
  [ -r "./$1/config.pbtxt" ] || return
  printf '%s\\n' "/$1"; sed 's/^/ /' <"./$1/config.pbtxt" || exit; echo
  for step in $(grep -ao "model_name *: *[\\"'][^\\"'/.][^\\"'/]*" "./$1/config.pbtxt" | sed "s/^[^\\"']*.//"); do
    show "$step"
  done
}
for model; do show "$model"; done
echo /
"""


def printing_command(repository: str, models: Sequence[Model]) -> list[str]:
    """For these models and those that they call. The repository's other configs are none of the job's business."""
    entries: list[Model | Member] = [*models, *(member for model in models for member in model.members or ())]
    steps = [step for entry in entries for step in _STEP.findall(entry.base_config or "")]
    return ["sh", "-c", _SCRIPT, "sh", repository, *(entry.name for entry in entries), *steps]


def read_printed(log: str) -> dict[str, str] | None:
    """By model. None unless both marks are there: a limit cuts a log's end, and rotation its beginning."""
    _, opened, rest = f"\n{log}".partition("\n//\n")
    body, closed, _ = f"\n{rest}".rpartition("\n/\n")
    if not (opened and closed):
        return None
    sections = [section.split("\n") for section in body.split("\n/")[1:]]
    return {model: "\n".join(line[1:] for line in lines) for model, *lines in sections}
