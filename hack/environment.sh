# shellcheck shell=bash
# Sourced by every script here: strict mode, the folders, and ways to speak and wait.
set -euo pipefail

ROOT=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd -P)
# Whatever is slow to make lives outside the checkout, so that a second clone reuses it.
CACHE=${XDG_CACHE_HOME:-$HOME/.cache}/tritune
CLUSTER=$ROOT/.cluster
# Each checkout has a cluster of its own.
CLUSTER_NAME=tritune-$(printf %s "$ROOT" | cksum | cut -d' ' -f1)

export PATH=$ROOT/.tools/bin:$PATH
export KUBECONFIG=$CLUSTER/kubeconfig KUBECACHEDIR=$CLUSTER/kubectl-cache

say() { echo "==> $*" >&2; }

die() {
  echo "error: $*" >&2
  exit 1
}

has() { command -v "$1" >/dev/null; }

# Prints the comment at the top of the running script, and fails.
usage() {
  sed -n '2,/^[^#]/s/^# \{0,1\}//p' "$0" >&2
  exit 2
}

image_of() { echo "localhost/tritune-$1:test"; }

# fingerprint PATH...: a hash of the files at and under the paths, which are relative to the checkout.
fingerprint() {
  (cd "$ROOT" && find -L "$@" -type f -not -path '*/__pycache__/*' -print0 | sort -z | xargs -0 cksum) |
    sha256sum | cut -c1-16
}

# await SECONDS COMMAND...: retries until the command passes.
await() {
  local end=$((SECONDS + $1)) output
  shift
  until output=$("$@" 2>&1); do
    ((SECONDS < end)) || die "timed out on '$*': $output"
    sleep 0.3
  done
}

# locked NAME COMMAND...: runs the command while no other checkout runs one under that name.
locked() {
  local name=$1
  shift
  mkdir -p "$CACHE/locks"
  (
    if has flock; then flock 9; fi
    "$@" 9>&-
  ) 9>"$CACHE/locks/$name"
}
