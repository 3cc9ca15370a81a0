#!/usr/bin/env bash
# usage: hack/cluster.sh COMMAND
#   up        start the test cluster, or update a running one, with the chart installed
#   earlier SOURCE
#             on a running cluster, install the operator and chart of another source tree; `up` goes back
#   down      delete it
#   running   pass if it runs
#   possible  pass if this machine can run one; otherwise print why not
#   engine    print which it is: kind where a Docker engine runs, otherwise embedded
source "$(dirname "$0")/environment.sh"
source "$ROOT/hack/steps.sh"
source "$ROOT/hack/images.sh"
source "$ROOT/hack/release.sh"

engine() {
  if [[ -f $CLUSTER/engine ]]; then
    cat "$CLUSTER/engine"
  elif docker info >/dev/null 2>&1; then
    echo kind
  else
    echo embedded
  fi
}

possible() {
  local obstacle
  if [[ $(uname -sm) == "Linux x86_64" ]]; then
    obstacle=$(engine_obstacle)
  else
    obstacle="the test cluster's Triton is NVIDIA's PyPI build, which needs x86-64 Linux"
  fi
  [[ -n $obstacle ]] || return 0
  echo "$obstacle"
  return 1
}

running() { engine_running; }

prepare_python() {
  "$ROOT/hack/python.sh"
  triton_wheels
}

up() {
  local obstacle image
  local -A stale=()
  obstacle=$(possible) || die "no cluster can start here: $obstacle"
  mkdir -p "$CLUSTER"
  rm -f "$CLUSTER/unavailable"
  echo "$ENGINE" >"$CLUSTER/engine"

  engine_running || say "Setting up the tools; the first time takes a few minutes (logs: $CLUSTER/logs)"
  step engine engine_prepare
  step programs "$ROOT/hack/programs.sh" client prometheus "$ENGINE"
  step python prepare_python
  finish_steps

  if ! engine_running; then
    say "Starting the $ENGINE cluster"
    rm -rf "$CLUSTER/images"
    step start engine_start
  fi
  for image in "${IMAGES[@]}"; do
    stale[$image]=$(image_fingerprint "$image")
    if [[ ${stale[$image]} == "$(loaded_fingerprint "$image")" ]]; then
      unset "stale[$image]"
    else
      say "Building $(image_of "$image")"
      step "build-$image" build_image "$image"
    fi
  done
  finish_steps
  for image in "${!stale[@]}"; do step "load-$image" load_image "$image" "${stale[$image]}"; done
  finish_steps

  say "Installing the chart"
  install_release "$ROOT"
  say "Ready after $SECONDS s: export KUBECONFIG=$KUBECONFIG PATH=$ROOT/.tools/bin:\$PATH"
}

earlier() {
  local image
  engine_running || die "no cluster runs: run 'make cluster-up'"
  engine_build earlier "$1/Dockerfile" "$1"
  engine_load earlier
  image=$(image_of earlier)
  install_release "$1" --set "image.repository=${image%:*}"
}

down() {
  engine_stop
  rm -rf "$KUBECONFIG" "$KUBECACHEDIR" "$CLUSTER"/{engine,images}
}

ENGINE=$(engine)
source "$ROOT/hack/$ENGINE/engine.sh"

case ${1:-} in
# Checkouts share the image store and its tags.
up | down) locked cluster "$1" ;;
earlier) if [[ -d ${2:-} ]]; then locked cluster earlier "$2"; else usage; fi ;;
running | possible | engine) "$1" ;;
*) usage ;;
esac
