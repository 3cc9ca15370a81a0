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
cd -- "$1" || exit 0
shift
set -f
IFS='
' seen=/
show() {
  case $seen in *"/$1/"*) return ;; esac
  seen=$seen$1/
  [ -r "./$1/config.pbtxt" ] || return
  printf '%s\\n' "/$1"; sed 's/^/ /' <"./$1/config.pbtxt"; echo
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


def read_printed(log: str) -> dict[str, str]:
    """By model. The last section is the closing mark, or a file that was cut short."""
    sections = [section.split("\n") for section in f"\n{log}".split("\n/")[1:-1]]
    return {model: "\n".join(line[1:] for line in lines) for model, *lines in sections}
