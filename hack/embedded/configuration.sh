# shellcheck shell=bash
# Writes the node's certificates and config files into the current folder.

configure() {
  write_credentials
  write_containerd_config
  write_kubelet_config
  write_dns_config
}

write_credentials() {
  cat >etc/kubeadm.yaml <<END
apiVersion: kubeadm.k8s.io/v1beta4
kind: InitConfiguration
localAPIEndpoint: {advertiseAddress: $NODE_IP}
nodeRegistration: {name: $NODE, criSocket: "unix:///run/containerd/containerd.sock"}
---
apiVersion: kubeadm.k8s.io/v1beta4
kind: ClusterConfiguration
kubernetesVersion: $(kubeadm version -o short | grep -oE 'v[0-9]+\.[0-9]+\.[0-9]+')
certificatesDir: $STATE/pki
encryptionAlgorithm: ECDSA-P256
networking: {serviceSubnet: $SERVICE_NET}
apiServer: {certSANs: [127.0.0.1]}
END
  kubeadm init phase certs all --config etc/kubeadm.yaml
  kubeadm init phase kubeconfig all --config etc/kubeadm.yaml --kubeconfig-dir etc
  sed "s|https://$NODE_IP:6443|https://127.0.0.1:$API_PORT|" etc/super-admin.conf >kubeconfig
}

write_containerd_config() {
  # restrict_oom_score_adj lets it run without CAP_SYS_RESOURCE. The opt plugin would write to the machine's /opt.
  cat >etc/containerd.toml <<END
version = 2
disabled_plugins = ["io.containerd.internal.v1.opt"]
[plugins."io.containerd.grpc.v1.cri"]
  sandbox_image = "$(image_of pause)"
  restrict_oom_score_adj = true
  disable_apparmor = true
  cni = {bin_dir = "/usr/lib/cni", conf_dir = "$STATE/cni"}
END
  cat >cni/pods.conflist <<END
{"cniVersion": "1.0.0", "name": "pods", "plugins": [{
  "type": "bridge", "bridge": "cni0", "isDefaultGateway": true, "hairpinMode": true,
  "ipam": {"type": "host-local", "subnet": "$POD_NET"}}]}
END
}

write_kubelet_config() {
  # Images cannot be pulled again, so a full disk must neither collect them nor evict pods.
  cat >etc/kubelet.yaml <<END
apiVersion: kubelet.config.k8s.io/v1beta1
kind: KubeletConfiguration
authentication: {x509: {clientCAFile: $STATE/pki/ca.crt}}
cgroupDriver: cgroupfs
oomScoreAdj: 0
failSwapOn: false
volumePluginDir: /var/lib/kubelet/volume-plugins
resolvConf: ""
clusterDNS: [$NODE_IP]
clusterDomain: cluster.local
imageGCHighThresholdPercent: 100
evictionHard: {memory.available: 100Mi}
END
}

write_dns_config() {
  cat >etc/Corefile <<END
.:53 {
  bind $NODE_IP
  kubernetes cluster.local in-addr.arpa {
    kubeconfig $STATE/etc/super-admin.conf kubernetes-super-admin@kubernetes
    pods insecure
  }
}
END
}
