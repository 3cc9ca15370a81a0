# shellcheck shell=bash
# Where the embedded node keeps its data, its addresses, and the way in.
STATE=$CACHE/clusters/$CLUSTER_NAME
# These exist only inside the node's network namespace, which has no route out.
NODE=node NODE_IP=10.244.0.1 POD_NET=10.244.0.0/24 SERVICE_NET=10.96.0.0/16

# Prints the pid of the node's init. Fails if it is gone, or if another process has the pid now.
init_pid() {
  local pid started stat
  [[ -f $STATE/pid ]] && read -r pid started <"$STATE/pid" && read -ra stat 2>/dev/null <"/proc/$pid/stat" &&
    [[ ${stat[21]} == "$started" && ${stat[2]} != Z ]] && echo "$pid"
}

# enter COMMAND...: runs the command on the node.
enter() {
  local pid
  pid=$(init_pid) || die "the embedded cluster is not running: make cluster-up"
  nsenter --target "$pid" --mount --net --pid --uts --ipc --cgroup -- "$@"
}
