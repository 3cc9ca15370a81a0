"""Whether the server's user can read the repository. Triton would only say that a model or a version is missing."""

import re
from collections.abc import Sequence

FIELD = "spec.server.securityContext"

# Only what Triton is sure to open: a folder may well hold a private file that no model needs.
_SCRIPT = """\
refuse() { echo "unreadable $(id -u) $(ls -dnL -- "$1" | tr -s ' ' | cut -d ' ' -f 1,3,4) $1"; exit 1; }
need() {
  [ -e "$1" ] || return 0
  [ -r "$1" ] && { [ ! -d "$1" ] || [ -x "$1" ]; } || refuse "$1"
}
repository=$1 above=$1
shift
while [ ! -e "$above" ]; do above=$(dirname -- "$above"); done
[ -x "$above" ] || refuse "$above"
need "$repository"
while [ "$1" != / ]; do
  need "$repository/$1"
  need "$repository/$1/config.pbtxt"
  newest=$(ls -- "$repository/$1" 2>/dev/null | grep -x '[0-9][0-9]*' | sort -n | tail -n 1)
  for path in "$repository/$1/${newest:-1}" "$repository/$1/${newest:-1}"/model.*; do need "$path"; done
  shift
done
shift
exec "$@"
"""
_REFUSAL = re.compile(r"^unreadable (\d+) (\S{10})\S* (\d+) (\d+) (.*)", re.MULTILINE)


def checked(repository: str, models: Sequence[str], command: Sequence[str]) -> list[str]:
    """Runs the command if these models can be read."""
    return ["sh", "-c", _SCRIPT, "sh", repository, *models, "/", *command]


def refusal_in(log: str) -> str | None:
    if not (match := _REFUSAL.search(log)):
        return None
    user, mode, owner, group, path = match.groups()
    rights = "r.[xs]" if mode.startswith("d") else "r"
    if owner != user and re.match(rights, mode[4:]):
        fix = f"Set {FIELD}.supplementalGroups to [{group}]."
    elif owner not in (user, "0") and re.match(rights, mode[1:]):
        fix = f"Set {FIELD}.runAsUser to {owner}."
    else:
        fix = f"A server never runs as root. Let a group read the files, and name it in {FIELD}.supplementalGroups."
    return f"The server runs as user {user}, who cannot read {path} ({mode}, user {owner}, group {group}). {fix}"
