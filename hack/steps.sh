# shellcheck shell=bash
# Runs slow steps side by side, each with a log of its own that is shown only if the step fails.
step_pids=() step_names=()

# step NAME COMMAND...
step() {
  local name=$1
  shift
  mkdir -p "$CLUSTER/logs"
  "$@" >"$CLUSTER/logs/$name.log" 2>&1 &
  step_pids+=($!) step_names+=("$name")
}

finish_steps() {
  local i failed=()
  for i in "${!step_pids[@]}"; do
    wait "${step_pids[i]}" && continue
    failed+=("${step_names[i]}")
    tail -n 25 "$CLUSTER/logs/${step_names[i]}.log" >&2
  done
  step_pids=() step_names=()
  ((${#failed[@]} == 0)) || die "failed: ${failed[*]} (logs are in $CLUSTER/logs)"
}
