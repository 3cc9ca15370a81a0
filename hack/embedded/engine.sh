# shellcheck shell=bash
# The test cluster without Docker: one real node (kubelet, containerd, runc) in namespaces of its own.
source "$ROOT/hack/embedded/state.sh"
source "$ROOT/hack/embedded/builder.sh"

DEBIAN_PACKAGES=(
  containerd runc containernetworking-plugins iproute2 iptables conntrack socat catatonit
  buildah skopeo mmdebstrap debian-archive-keyring
)

engine_obstacle() {
  local need
  if ((EUID != 0)); then
    need="root"
  elif [[ ! -d /sys/fs/cgroup/memory ]]; then
    need="cgroup v1"
  elif ! has apt-get; then
    need="Debian or Ubuntu"
  elif ! unshare --cgroup --mount --pid --net --fork true 2>/dev/null; then
    need="the right to create namespaces"
  else
    return 0
  fi
  echo "no Docker engine answers, and the embedded cluster needs $need"
}

engine_prepare() {
  # Docker's own packages bring these two programs under another name, and Debian's would replace them.
  local package missing=()
  for package in "${DEBIAN_PACKAGES[@]}"; do
    if [[ $package == containerd || $package == runc ]] && has "$package"; then continue; fi
    [[ $(dpkg-query -Wf '${db:Status-Status}' "$package" 2>&1) == installed ]] || missing+=("$package")
  done
  if ((${#missing[@]})); then
    # An unrelated source that is out of reach fails the update, and need not stop the install.
    apt-get update --quiet || true
    DEBIAN_FRONTEND=noninteractive apt-get install --quiet --yes --no-install-recommends "${missing[@]}"
  fi
  build_base
}

engine_running() { [[ -f $KUBECONFIG && -f $STATE/ready ]] && init_pid >/dev/null; }

engine_start() {
  local folder
  for folder in "$ROOT" "$CACHE"; do
    [[ ! $folder =~ ^/(run|var/lib|var/log)/ ]] || die "the node's own mounts would hide $folder: move it"
  done
  engine_stop
  mkdir -p "${STATE%/*}"
  mkdir -m 700 "$STATE" "$STATE"/{logs,etc,cni,lib,log,sysctl}
  ln -sfn "$STATE/logs" "$CLUSTER/logs/node"
  API_PORT=$(free_port) setsid --fork "$ROOT/hack/embedded/boot.sh" cgroups </dev/null >"$STATE/logs/boot.log" 2>&1
  build_around_program pause catatonit

  (await 60 test -f "$STATE/configured") || die "the node did not boot: $(tail -n 5 "$STATE/logs/boot.log")"
  install -m 600 "$STATE/kubeconfig" "$KUBECONFIG"
  await 60 enter ctr version
  engine_load pause
  await 180 kubectl wait --for=condition=Ready "node/$NODE" --timeout=5s
  # Until the controllers have made these two, no pod can start.
  await 60 kubectl get serviceaccount/default configmap/kube-root-ca.crt
  touch "$STATE/ready"
}

engine_stop() {
  local pid cgroup
  # Every process of the cluster dies with its init.
  if pid=$(init_pid); then
    kill -KILL "$pid"
    await 60 init_is_gone
  fi
  if [[ -f $STATE/cgroups ]]; then
    while read -r cgroup; do
      [[ ! -d $cgroup ]] || await 60 find "$cgroup" -depth -type d -delete
    done <"$STATE/cgroups"
  fi
  if [[ -d $STATE/logs && -d $CLUSTER/logs ]]; then
    rm -rf "$CLUSTER"/logs/{node,last-node}
    mv "$STATE/logs" "$CLUSTER/logs/last-node"
  fi
  rm -rf --one-file-system "$STATE"
}

# Sends containerd only the layers that it lacks, so that a source edit costs kilobytes.
engine_load() {
  local layout=$LAYOUTS/$1 present
  present=$(enter ctr --namespace k8s.io content ls --quiet | sed 's|^sha256:|blobs/sha256/|')
  tar --create --directory "$layout" --exclude-from <(echo "$present") oci-layout index.json blobs |
    enter ctr --namespace k8s.io images import -
}

init_is_gone() { ! init_pid; }

free_port() {
  "$ROOT/.venv/bin/python" -c 'import socket; print(socket.create_server(("127.0.0.1", 0)).getsockname()[1])'
}
