#!/usr/bin/env bash
# usage: API_PORT=PORT hack/embedded/boot.sh cgroups
# Boots the embedded node in three stages, each of which replaces itself with the next. `make cluster-up` runs it.
source "$(dirname "$0")/../environment.sh"
source "$ROOT/hack/embedded/state.sh"
source "$ROOT/hack/embedded/isolation.sh"
source "$ROOT/hack/embedded/configuration.sh"
source "$ROOT/hack/embedded/services.sh"
SELF=$ROOT/hack/embedded/boot.sh
cd "$STATE"

# A child of the caller's cgroup becomes the node's root in each hierarchy, so the caller's limits still apply.
cgroups() {
  local controllers path parent cgroup
  while IFS=: read -r _ controllers path; do
    controllers=${controllers#name=}
    parent=/sys/fs/cgroup/${controllers:-unified}${path%/}
    [[ -d $parent ]] || continue
    cgroup=$parent/$CLUSTER_NAME-$$
    mkdir "$cgroup"
    echo "$cgroup" >>cgroups
    if [[ $controllers == cpuset ]]; then
      cat "$parent/cpuset.cpus" >"$cgroup/cpuset.cpus"
      cat "$parent/cpuset.mems" >"$cgroup/cpuset.mems"
    fi
    echo $$ >"$cgroup/cgroup.procs"
  done <<<"$(</proc/self/cgroup)"
  exec unshare --cgroup --mount --pid --uts --ipc --fork --kill-child "$SELF" relay
}

# Pid 1, still on the machine's network, where it offers the API server on loopback and nothing else.
relay() {
  local stat
  # This is still the machine's /proc, so it holds the pid as seen from outside.
  read -ra stat </proc/self/stat
  echo "${stat[0]} ${stat[21]}" >pid
  socat "TCP-LISTEN:$API_PORT,bind=127.0.0.1,reuseaddr,fork,nodelay,backlog=128" UNIX-CONNECT:api.sock &
  exec unshare --net "$SELF" init
}

# Pid 1 on the node's own network.
init() {
  export KUBECONFIG=$STATE/etc/super-admin.conf KUBECACHEDIR=$STATE/kubectl-cache
  isolate
  configure
  touch configured
  start_services
  wait
}

case ${1:-} in
cgroups | relay | init) "$1" ;;
*) usage ;;
esac
