# shellcheck shell=bash
# Keeps the node from changing the machine. This is tidiness, not a security boundary:
# a hostPath outside /run, /var/lib and /var/log is the machine's real folder.

isolate() {
  mount -t proc proc /proc
  shield_kernel_settings
  mount_own_cgroups
  mount -t tmpfs tmpfs /run
  mount --bind lib /var/lib
  mount --bind log /var/log
  mount --make-rshared /
  hostname "$NODE"
  create_pod_network
}

# The kubelet writes these machine-wide settings, so it gets plain files in their place.
shield_kernel_settings() {
  local key
  mount --bind /proc/sys /proc/sys
  mount --bind /proc/sys/net /proc/sys/net
  mount -o remount,bind,ro /proc/sys
  for key in vm/{overcommit_memory,panic_on_oom} kernel/{panic,panic_on_oops,keys/root_max{keys,bytes}}; do
    cat "/proc/sys/$key" >"sysctl/${key##*/}"
    mount --bind "sysctl/${key##*/}" "/proc/sys/$key"
  done
}

# Mounted afresh inside the cgroup namespace, each hierarchy shows only the node's subtree.
mount_own_cgroups() {
  local controllers folder
  umount -R /sys
  mount -t sysfs -o ro sysfs /sys
  mount -t tmpfs tmpfs /sys/fs/cgroup
  while IFS=: read -r _ controllers _; do
    folder=/sys/fs/cgroup/${controllers#name=}
    case $controllers in
    '') mkdir "${folder}unified" && mount -t cgroup2 cgroup2 "${folder}unified" ;;
    name=*) mkdir "$folder" && mount -t cgroup -o "none,$controllers" cgroup "$folder" ;;
    *) mkdir "$folder" && mount -t cgroup -o "$controllers" cgroup "$folder" ;;
    esac
  done </proc/self/cgroup
}

create_pod_network() {
  ip link set lo up
  # Without an address of its own, a bridge changes its MAC as pods come and go.
  ip link add cni0 address 02:00:00:00:00:01 type bridge
  ip address add "$NODE_IP/24" dev cni0
  ip link set cni0 up
  ip route add "$SERVICE_NET" dev cni0
  echo 1 >/proc/sys/net/ipv4/ip_forward
  echo 1 >/proc/sys/net/bridge/bridge-nf-call-iptables
}
