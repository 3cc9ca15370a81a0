# shellcheck shell=bash
# Starts Kubernetes as plain processes, each with a file in logs/.

# The caller's proxy settings and credentials are of no use on a node with no route out.
spawn() { env -i PATH="$PATH" "$@" >>"logs/$1.log" 2>&1 & }

start_services() {
  spawn socat UNIX-LISTEN:api.sock,fork,backlog=128 TCP:127.0.0.1:6443,nodelay
  spawn containerd --config etc/containerd.toml
  spawn etcd --data-dir /var/lib/etcd --unsafe-no-fsync
  # OwnerReferencesPermissionEnforcement is stricter than the default, and OpenShift has it on.
  spawn kube-apiserver --etcd-servers http://127.0.0.1:2379 --advertise-address "$NODE_IP" \
    --service-cluster-ip-range "$SERVICE_NET" --authorization-mode Node,RBAC \
    --enable-admission-plugins NodeRestriction,OwnerReferencesPermissionEnforcement \
    --client-ca-file pki/ca.crt --tls-cert-file pki/apiserver.crt --tls-private-key-file pki/apiserver.key \
    --kubelet-client-certificate pki/apiserver-kubelet-client.crt \
    --kubelet-client-key pki/apiserver-kubelet-client.key --kubelet-preferred-address-types InternalIP \
    --service-account-issuer https://kubernetes.default.svc.cluster.local \
    --service-account-key-file pki/sa.pub --service-account-signing-key-file pki/sa.key
  NO_PROXY=$NODE_IP await 180 kubectl get --raw /readyz
  # Without this binding, `kubectl logs` and `kubectl exec` are Forbidden.
  NO_PROXY=$NODE_IP kubectl create clusterrolebinding kubelet-api --clusterrole system:kubelet-api-admin \
    --user kube-apiserver-kubelet-client
  spawn kube-controller-manager --kubeconfig etc/controller-manager.conf --leader-elect=false --secure-port 0 \
    --use-service-account-credentials --service-account-private-key-file pki/sa.key --root-ca-file pki/ca.crt \
    --flex-volume-plugin-dir /var/lib/kubelet/volume-plugins
  spawn kube-scheduler --kubeconfig etc/scheduler.conf --leader-elect=false --secure-port 0
  spawn kubelet --config etc/kubelet.yaml --kubeconfig etc/kubelet.conf --node-ip "$NODE_IP"
  # Any other conntrack limit would be set for the whole machine.
  spawn kube-proxy --kubeconfig etc/super-admin.conf --cluster-cidr "$POD_NET" --conntrack-max-per-core 0
  spawn coredns -conf etc/Corefile
}
