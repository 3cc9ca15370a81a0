#!/usr/bin/env bash
# usage: hack/test.sh [PYTEST ARGUMENT...]
# Runs pytest once for all tiers, with a cluster if this machine can run one.
source "$(dirname "$0")/environment.sh"
cd "$ROOT"

hack/python.sh
hack/programs.sh browser
mkdir -p "$CLUSTER"
if obstacle=$(hack/cluster.sh possible); then
  hack/cluster.sh running || trap 'hack/cluster.sh down' EXIT
  hack/cluster.sh up
else
  say "The cluster tests will be skipped: $obstacle"
  echo "$obstacle" >"$CLUSTER/unavailable"
fi
.venv/bin/pytest "$@"
