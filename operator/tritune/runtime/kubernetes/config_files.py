"""The repository's config.pbtxt files as the user wrote them, which Triton's API does not give.

An init container prints them, so that the operator needs neither the volume nor the right to exec.
"""

CONTAINER = "configs"
MAX_LOG_BYTES = 8 * 2**20

_SCRIPT = """\
cd "$1" || exit 0
for file in */config.pbtxt; do
  if [ -r "$file" ]; then printf '%s\\n' "/${file%/*}"; sed 's/^/ /' <"$file"; echo; fi
done
echo /
"""


def printing_command(repository: str) -> list[str]:
    return ["sh", "-c", _SCRIPT, "sh", repository]


def read_printed(log: str) -> dict[str, str]:
    """By model. The last section is the closing mark, or a file that was cut short."""
    sections = [section.split("\n") for section in f"\n{log}".split("\n/")[1:-1]]
    return {model: "\n".join(line[1:] for line in lines) for model, *lines in sections}
