#!/usr/bin/env bash
# usage: hack/embedded/enter.sh COMMAND...
# Runs a command on the embedded node, where pod and Service addresses can be reached.
source "$(dirname "$0")/../environment.sh"
source "$ROOT/hack/embedded/state.sh"

(($#)) || usage
enter "$@"
